"""quantkit requantize"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import quantkit
from quantkit.cli import display, options
from quantkit.errors import grid_in_words

app = Typer(no_args_is_help=True, help="Quantize more of a model that is quantized already.")
_METHODS = {"rtn": "rounded", "copy": "same codes"}
_PARTS = {"input": "Table", "output": "Head", "both": "Tied table"}


@app.command()
def embeddings(
    model: options.Model,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: NAME-embeddings-int8, here.")] = None,
    part: Annotated[
        str | None, Option(help="input (the table of tokens), output (the head) or both (default).")
    ] = None,
    bits: Annotated[int | None, Option(help="2 to 8. Default: 8.")] = None,
    scheme: Annotated[str | None, Option(help="fp8, in place of integers.")] = None,
    group_size: Annotated[
        int | None, Option(help="Integers for each scale; -1 for a whole row. Default: 128, 64 or 32.")
    ] = None,
    method: Annotated[str | None, Option(help="gptq (default) calibrates the head; rtn needs no data.")] = None,
    engine: Annotated[str | None, Option(help=f"{options.ENGINE} The table is stored as it needs.")] = None,
    dataset: options.Dataset = None,
    dataset_config: options.DatasetConfig = None,
    split: options.Split = None,
    column: options.Column = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    seed: options.Seed = None,
    device: options.Device = None,
    max_memory: options.MaxMemory = None,
    max_kl: options.MaxKl = None,
    force: options.Force = False,
    sync: options.Sync = True,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Quantize the table of tokens, the head or both. Every other tensor is copied as it is."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    with display.resumable(), _Display() as progress:
        report = quantkit.requantize_embeddings(**arguments, progress=progress)
    display.print_report(report, json, _facts)


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    return [("Size", _sizes(report)), *table_facts(report["tables"]), *display.engines(report["engines"])]


def table_facts(tables: list[dict[str, Any]]) -> list[tuple[str, str]]:
    facts = []
    for table in tables:
        words = [table["name"], grid_in_words(table), display.size(table["bytes"])]
        words += [_METHODS.get(table["method"], "calibrated")] if "method" in table else []
        words += [f"error {table['error']:.2%}"] if table.get("error") else []
        facts.append((_PARTS[table["part"]], "; ".join(filter(None, [*words, table.get("fallback")]))))
    return facts


def _sizes(report: dict[str, Any]) -> str:
    before, after = report["source_bytes"], report["output_bytes"]
    return f"{display.size(before)} -> {display.size(after)} ({after / before - 1:+.0%})"


class _Display(display.Bar):
    def planned(self, summary: dict[str, Any]) -> None:
        facts = [
            ("Model", f"{summary['model']} ({summary['format']})"),
            *table_facts(summary["tables"]),
            ("Data", display.data(summary["data"]) if summary["data"] else "none needed"),
            ("Size", _sizes(summary)),
            ("Output", summary["output"]),
            *display.engines(summary["engines"]),
        ]
        self.announce(facts, summary["notes"])
