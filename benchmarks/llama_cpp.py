"""GGUF files beside llama-quantize's: KL under llama-perplexity, size and time. llama.cpp must be on PATH."""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path

from launch import record
from transformers import AutoTokenizer

import quantkit

LENGTH, ROWS = 512, 32  # of what is scored
OURS = {"rtn": {"method": "rtn"}, **{effort: {"effort": effort} for effort in ("fast", "balanced", "best")}}
THEIRS = ("llama-quantize", "llama-quantize-imatrix")


def run(*command: object) -> tuple[str, float]:
    """What it prints, and its seconds."""
    began = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr, time.perf_counter() - began


def importance_matrix(options: argparse.Namespace) -> Path:
    """From the text of the calibration rows, and with the head."""
    matrix, text = options.work / "imatrix.gguf", options.work / "calibration.txt"
    if not matrix.exists():
        rows = [json.loads(line)["input_ids"] for line in options.rows.read_text().splitlines()]
        text.write_text("".join(AutoTokenizer.from_pretrained(options.model).batch_decode(rows)), encoding="utf-8")
        flags = ("-c", len(rows[0]), "--no-ppl", "--parse-special", "--process-output")
        _, seconds = run("llama-imatrix", "-m", options.converted, "-f", text, "-o", matrix, *flags)
        record(options.work, {"job": "llama-imatrix", "seconds": seconds})
    return matrix


def make(options: argparse.Namespace, job: str, scheme: str) -> tuple[Path, float]:
    output = options.work / f"{job}-{scheme}"
    if job in THEIRS:
        flags = ("--imatrix", importance_matrix(options)) if job.endswith("imatrix") else ()
        return output, run("llama-quantize", *flags, options.converted, output, scheme.upper())[1]
    data = {"dataset": options.rows, "samples": len(options.rows.read_text().splitlines())}
    report = quantkit.quantize(options.model, output, scheme=scheme, force=True, **data, **OURS[job])
    return next(output.glob("*.gguf")), report["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder for this model and data, which collects the results")
    parser.add_argument("converted", type=Path, help="the model from llama.cpp's converter, with --outtype f32")
    parser.add_argument("rows", type=Path, help="calibration rows: JSONL of input_ids")
    parser.add_argument("text", type=Path, help="the text to score on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--schemes", nargs="+", default=["q4_0", "q4_k_m", "q5_k_m"])
    parser.add_argument("--jobs", nargs="+", choices=[*OURS, *THEIRS], default=[*THEIRS, "rtn", "fast", "balanced"])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    logits = options.work / f"{options.text.stem}.logits"
    scoring = ("llama-perplexity", "-c", LENGTH, "--kl-divergence-base", logits)
    if not logits.exists():
        run(*scoring, "-m", options.converted, "-f", options.text, "--chunks", ROWS)
    for scheme in options.schemes:
        for job in options.jobs:
            file, seconds = make(options, job, scheme)
            kl = float(re.findall(r"Mean\s+KLD:\s+(\S+)", run(*scoring, "-m", file, "--kl-divergence")[0])[0])
            record(
                options.work, {"job": job, "scheme": scheme, "kl": kl, "bytes": file.stat().st_size, "seconds": seconds}
            )


if __name__ == "__main__":
    main()
