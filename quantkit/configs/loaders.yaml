vllm: {version: 0.36.0, loads: [], raises: [], wrong: [], lacks: []}
sglang: {version: 1.0.1, loads: [], raises: [], wrong: [], lacks: []}
