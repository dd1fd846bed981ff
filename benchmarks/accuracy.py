"""KL, size and time on a real model, scored on the first 32 x 512 tokens of texts. Integers have groups of 64."""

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
    parser.add_argument("--schemes", nargs="+", default=["w4a16", "w3a16"])
    parser.add_argument("--peer-dtype", default="auto", help="float32 is faster on a CPU without bfloat16")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    source = open_checkpoint(options.model)

    for scheme in options.schemes:
        for job in options.jobs:
            with tempfile.TemporaryDirectory(dir=options.work) as scratch:
                output = Path(scratch, "output")
                settings = ("--scheme", scheme, "--group-size", 64, "--peer-dtype", options.peer_dtype)
                result = launch(options, job, source.folder, output, options.rows, *settings)
                scored = next(output.rglob("config.json")).parent
                kl = {
                    text.stem: quantkit.evaluate(scored, source.folder, dataset=text, samples=32, seq_len=512)["kl"]
                    for text in options.texts
                }
            record(options.work, result | {"model": source.name, "scheme": scheme, "kl": kl})


if __name__ == "__main__":
    main()
