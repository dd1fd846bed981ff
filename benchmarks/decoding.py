"""Greedy decoding of one sequence on a GPU: tokens each second, and peak memory from loading on. Prints JSON lines."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from speed import make_model

import quantkit
from quantkit.runtime.decoding import Decoder

MODES = ("generate", "graph", "compile")  # transformers' own loop; a CUDA graph; that after torch.compile


def tokens_per_second(tokens: Iterator[int]) -> float:
    """After the first token."""
    next(tokens)
    started = time.perf_counter()
    return sum(1 for _ in tokens) / (time.perf_counter() - started)


def measure(model: torch.nn.Module, mode: str, prompt: list[int], limit: int) -> Iterator[float]:
    ids = torch.tensor([prompt], device="cuda")
    decoder = None if mode == "generate" else Decoder(model, compile=mode == "compile")
    while decoder:
        yield tokens_per_second(decoder.tokens(prompt, limit, lambda _, logits: logits.argmax(-1)))
    while True:
        started = time.perf_counter()
        model.generate(ids, min_new_tokens=limit // 8, max_new_tokens=limit // 8, do_sample=False)
        yield limit // 8 / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--shapes", default="llama")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scheme", default="w4a16", help="or bf16")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--prompts", nargs="+", type=int, default=[128], help="their lengths")
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    folder = make_model(options.work, options.shapes, options.layers)
    if options.scheme != "bf16":
        source, folder = folder, folder.with_name(f"{folder.name}-{options.scheme}")
        if not folder.exists():
            quantkit.quantize(source, folder, method="rtn", scheme=options.scheme, sync=False)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    model = quantkit.load(folder)
    facts = {"scheme": options.scheme, "shapes": options.shapes, "load_seconds": time.perf_counter() - started}
    for mode, length in ((mode, length) for mode in options.modes for length in options.prompts):
        runs, started = measure(model, mode, [*range(1, length + 1)], options.tokens), time.perf_counter()
        next(runs)
        result = {"mode": mode, "prompt": length, "first_run_seconds": time.perf_counter() - started}
        result["tokens_per_second"] = sorted(next(runs) for _ in range(3))[1]
        print(json.dumps(facts | result | {"peak_gib": torch.cuda.max_memory_reserved() / 2**30}), flush=True)


if __name__ == "__main__":
    main()
