transformers: {}
vllm: {}
sglang: {}
