# The default: 4-bit weights that transformers, vLLM and SGLang all load.
method: gptq
bits: 4
