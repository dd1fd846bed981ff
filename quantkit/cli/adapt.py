"""quantkit adapt"""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Option

import quantkit
from quantkit.cli import display, options


def command(
    model: options.Model,
    reference: Annotated[str, Option(help="The original that it was made from.", show_default=False)],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: NAME-eoraRANK, here.")] = None,
    rank: Annotated[int | None, Option(help="1 to 512. Default: 32.")] = None,
    effort: Annotated[str | None, Option(help="balanced (default) also corrects drift; fast does not.")] = None,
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
    """Fit a LoRA adapter to the errors of a quantized model, which stays as it is."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    with display.resumable(), _Display() as progress:
        report = quantkit.adapt(**arguments, progress=progress)
    display.print_report(report, json, _facts)


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    return [("Mean error", errors(report["modules"])), ("Use with", "--adapter, or PEFT")]


def errors(modules: list[dict[str, Any]]) -> str:
    adapted = [module for module in modules if "error_with_adapter" in module]
    return " -> ".join(f"{fmean(module[key] for module in adapted):.2%}" for key in ("error", "error_with_adapter"))


class _Display(display.Bar):
    def planned(self, summary: dict[str, Any]) -> None:
        self._layers = summary["layers"]
        facts = [
            ("Model", f"{summary['model']}: {summary['linears']} Linears to correct"),
            ("Reference", summary["reference"] + ", rotated as the model is" * summary["rotated"]),
            ("Adapter", f"rank {summary['options']['rank']}, {display.size(summary['output_bytes'])}"),
            ("Data", display.data(summary["data"])),
            ("Output", summary["output"]),
        ]
        self.announce(facts, summary["notes"])

    def layer_finished(self, index: int, modules: list[dict[str, Any]]) -> None:
        if modules:
            display.say(f"Layer {index + 1:>{len(str(self._layers))}}/{self._layers}  mean error {errors(modules)}")
