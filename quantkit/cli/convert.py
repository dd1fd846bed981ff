"""quantkit convert"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import quantkit
from quantkit.cli import display, options


def command(
    model: options.Model,
    format: Annotated[str, Option(help=f"{options.FORMATS}, or dense.", show_default=False)],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: NAME-FORMAT, here.")] = None,
    engine: Annotated[str | None, Option(help=options.ENGINE)] = None,
    device: options.Device = None,
    max_memory: options.MaxMemory = None,
    force: options.Force = False,
    sync: options.Sync = True,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Move a quantized model to another format without rounding anything, or decode it to dense weights."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    with display.resumable(), _Display() as progress:
        report = quantkit.convert(**arguments, progress=progress)
    display.print_report(report, json)


class _Display(display.Bar):
    def planned(self, summary: dict[str, Any]) -> None:
        facts = [
            ("Model", f"{summary['model']}: {summary['linears']} Linears, {display.grids(summary['schemes'])}"),
            ("Format", f"{summary['source_format']} -> {summary['format']}"),
            ("Size", f"{display.size(summary['source_bytes'])} -> {display.size(summary['output_bytes'])}"),
            *display.engines(summary["engines"]),
        ]
        self.announce(facts, summary["notes"])
