"""How each command's time and memory grow with ten times the layers, the vocabulary or the tokens.

The models are random Llamas. Each command runs in a process of its own, once through the CLI and once, after a warm-up
on the small input, through the Python API.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

SIZES = {"small": (2, 4096, 8), "layers": (20, 4096, 8), "vocabulary": (2, 40960, 8), "tokens": (2, 4096, 80)}
FUNCTIONS = {"eval": "evaluate", "requantize embeddings": "requantize_embeddings"}


def commands(work: Path, size: str) -> dict[str, tuple[str, list[Any], dict[str, Any]]]:
    """By label: the command, its arguments and its options."""
    source, coded, rows = (work / size / name for name in ("source", "coded", "rows.jsonl"))
    out, data = {"output": work / "out"}, {"dataset": rows, "samples": SIZES[size][2]}
    return {
        "quantize": ("quantize", [source], out | data),
        "quantize-best": ("quantize", [source], out | data | {"effort": "best"}),
        "quantize-fp8": ("quantize", [source], out | {"method": "fp8"}),
        "eval": ("eval", [coded], data | {"reference": source}),
        "requantize": ("requantize embeddings", [coded], out | data),
        "adapt": ("adapt", [coded], out | data | {"reference": source}),
        "convert": ("convert", [coded], out | {"format": "dense"}),
        "inspect": ("inspect", [coded], {}),
        "generate": ("generate", [coded, "w w"], {"max_tokens": 4 * SIZES[size][2], "temperature": 0}),
    }


def prepare(work: Path, width: int) -> None:
    import torch
    from speed import make_model

    import quantkit

    for size, (layers, vocabulary, count) in SIZES.items():
        shapes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 8, "eos_token_id": None}
        source = make_model(work / size, "llama", layers, vocab_size=vocabulary, **shapes).rename(
            work / size / "source"
        )
        quantkit.quantize(source, work / size / "coded", method="rtn")
        ids = torch.randint(vocabulary, (count + 4, width), generator=torch.Generator().manual_seed(0)).tolist()
        (work / size / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids))


def through_api(work: Path, label: str, size: str) -> None:
    import torch

    import quantkit

    for each in ("small", size):
        command, arguments, options = commands(work, each)[label]
        shutil.rmtree(work / "out", ignore_errors=True)
        began = time.perf_counter()
        getattr(quantkit, FUNCTIONS.get(command, command))(*arguments, **options)
    result = {"api_seconds": time.perf_counter() - began}
    result["host_gib"] = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    print(json.dumps(result | {"gpu_gib": torch.cuda.max_memory_allocated() / 2**30}))


def through_cli(work: Path, label: str, size: str) -> float:
    command, arguments, options = commands(work, size)[label]
    flags = (f"--{key.replace('_', '-')}={value}" for key, value in options.items())
    shutil.rmtree(work / "out", ignore_errors=True)
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "quantkit", *command.split(), *arguments, *flags], check=True, capture_output=True
    )
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--width", type=int, default=256, help="of the models, and the length of a row")
    parser.add_argument("--commands", nargs="+", default=[*commands(Path(), "small")])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--api", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.api:
        through_api(options.work, options.commands[0], options.sizes[0])
        return
    if not options.work.exists():
        prepare(options.work, options.width)
    for label, size in ((label, size) for label in options.commands for size in options.sizes):
        again = [sys.executable, __file__, options.work, "--api", "--commands", label, "--sizes", size]
        result = json.loads(subprocess.run(again, check=True, stdout=subprocess.PIPE).stdout)
        result["cli_seconds"] = through_cli(options.work, label, size)
        print(json.dumps({"command": label, "size": size} | {k: round(v, 2) for k, v in result.items()}), flush=True)


if __name__ == "__main__":
    main()
