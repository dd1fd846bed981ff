"""KL, size and time on a real model: symmetric int in groups of 64, scored on the first 32 x 512 tokens of texts."""

import argparse
import tempfile
from pathlib import Path

from launch import add_common_arguments, launch, record

import quantkit
from quantkit.model.checkpoint import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("rows", type=Path, help="calibration rows: JSONL of input_ids")
    parser.add_argument("texts", type=Path, nargs="+", help="the texts to score on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    parser.add_argument("--peer-dtype", default="auto", help="float32 is faster on a CPU without bfloat16")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    source = open_checkpoint(options.model)

    for bits in options.bits:
        for job in options.jobs:
            with tempfile.TemporaryDirectory(dir=options.work) as scratch:
                output, dense = Path(scratch, "output"), Path(scratch, "dense")
                settings = ("--bits", bits, "--group-size", 64, "--peer-dtype", options.peer_dtype, "--dense", dense)
                result = launch(options, job, source.folder, output, options.rows, *settings)
                scored = dense if dense.exists() else output
                kl = {
                    text.stem: quantkit.evaluate(scored, source.folder, dataset=text, samples=32, seq_len=512)["kl"]
                    for text in options.texts
                }
            record(options.work, result | {"model": source.name, "bits": bits, "kl": kl})


if __name__ == "__main__":
    main()
