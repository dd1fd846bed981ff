"""Accuracy and time on a real model: symmetric int in groups of 64, KL on the first 32 x 512 tokens of a text."""

import argparse
import sys
import tempfile
from pathlib import Path

from launch import launch, show

import quantkit
from quantkit.model.checkpoint import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="calibration rows: JSONL of input_ids")
    parser.add_argument("text", type=Path, help="the text to score on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--peer-python", help="a Python that has llm-compressor; without it the peer is skipped")
    parser.add_argument("--peer-dtype", default="auto", help="float32 is faster on a CPU without bfloat16")
    options = parser.parse_args()
    model = open_checkpoint(options.model).folder
    grid = {"bits": options.bits, "group_size": 64}

    with tempfile.TemporaryDirectory() as work:

        def score(label: str, result: dict[str, float]) -> None:
            scores = quantkit.evaluate(Path(work, label), model, dataset=options.text, samples=32, seq_len=512)
            show(label, {key: (result | scores)[key] for key in ("seconds", "kl", "perplexity", "top1_agreement")})

        for tool, python in (("quantkit", sys.executable), ("llm-compressor", options.peer_python)):
            if python:
                settings = ("--bits", options.bits, "--group-size", 64, "--peer-dtype", options.peer_dtype)
                score(tool, launch(python, tool, model, Path(work, tool), options.rows, *settings))
        for label, settings in (
            ("quantkit, built-in corpus", {"samples": 64, "seq_len": 512}),
            ("quantkit, rtn", {"method": "rtn"}),
        ):
            score(label, quantkit.quantize(model, Path(work, label), **grid, **settings))


if __name__ == "__main__":
    main()
