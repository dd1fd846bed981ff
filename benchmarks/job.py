"""One timed GPTQ job in a process of its own: symmetric int, each tool otherwise at its defaults.

Prints a JSON line. The clock runs from the model's path to the finished folder.
"""

import argparse
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

Job = Callable[[Path, Path, Path], None]


def quantkit_job(options: argparse.Namespace) -> Job:
    from quantkit import quantize

    def run(model: Path, output: Path, rows: Path) -> None:
        samples = len(rows.read_text().splitlines())
        quantize(model, output, dataset=rows, samples=samples, bits=options.bits, group_size=options.group_size)

    return run


def llmcompressor_job(options: argparse.Namespace) -> Job:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def run(model: Path, output: Path, rows: Path) -> None:
        ids = [json.loads(line)["input_ids"] for line in rows.read_text().splitlines()]
        weights = {"num_bits": options.bits, "type": "int", "symmetric": True, "strategy": "group"}
        group = {"targets": ["Linear"], "weights": weights | {"group_size": options.group_size}}
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=options.peer_dtype)
        tokenizer = AutoTokenizer.from_pretrained(model)
        oneshot(
            model=loaded,
            processor=tokenizer,
            dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}),
            recipe=GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"]),
            num_calibration_samples=len(ids),
            max_seq_length=max(map(len, ids)),
        )
        loaded.save_pretrained(output, save_compressed=True)
        tokenizer.save_pretrained(output)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["quantkit", "llm-compressor"])
    for name in ("model", "output", "rows"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--peer-dtype", default="auto")
    parser.add_argument("--warm-up", type=Path, help="a small model to run first, so that kernels are compiled")
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that torch may take")
    options = parser.parse_args()

    began = time.perf_counter()
    run = (quantkit_job if options.tool == "quantkit" else llmcompressor_job)(options)
    import torch

    result = {"tool": options.tool, "import_seconds": time.perf_counter() - began}
    gpu = torch.cuda.is_available()
    if options.cap:
        torch.cuda.set_per_process_memory_fraction(options.cap * 2**30 / torch.cuda.mem_get_info()[1])
    if options.warm_up:
        began = time.perf_counter()
        run(options.warm_up, options.output, options.rows)
        result["warm_up_seconds"] = time.perf_counter() - began
        shutil.rmtree(options.output)
    if gpu:
        torch.cuda.empty_cache()
    os.sync()
    began = time.perf_counter()
    run(options.model, options.output, options.rows)
    result["seconds"] = time.perf_counter() - began
    # The peak resident set. getrusage would count the parent's too.
    result["host_gib"] = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    if gpu:
        result["gpu_gib"] = torch.cuda.max_memory_reserved() / 2**30
    print(json.dumps(result))


if __name__ == "__main__":
    main()
