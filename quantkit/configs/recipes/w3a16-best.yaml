# At 3 bits the extra time of `best` and smaller groups pay most. transformers and vLLM load it, SGLang does not.
method: gptq
effort: best
bits: 3
group_size: 64
