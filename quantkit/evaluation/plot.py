"""The picture: KL against size, and the error by layer."""

import io
import os
import warnings
from itertools import cycle
from pathlib import Path
from typing import Any

from quantkit import extras
from quantkit.errors import QuantkitError

_SUFFIXES = (".png", ".svg", ".pdf")
_CREATOR = "quantkit eval"


def check_plot(path: Path, has_reference: bool) -> Path:
    extras.require("plot", "--plot")
    path = path.expanduser()
    if not has_reference:
        raise QuantkitError("--plot draws the distance from the original. Name that with --reference.")
    if path.suffix.lower() not in _SUFFIXES:
        raise QuantkitError(f"The name of the plot must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise QuantkitError(f"{path} cannot be written. Choose a folder that exists and that you may write to.")
    if path.exists() and (not path.is_file() or (path.stat().st_size and _CREATOR.encode() not in path.read_bytes())):
        raise QuantkitError(f"{path} exists and is not an earlier plot. Remove it, or choose another name.")
    return path


def save_plot(path: Path, result: dict[str, Any]) -> None:
    from matplotlib import rc_context

    content = io.BytesIO()
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(result).savefig(content, format=path.suffix[1:].lower(), dpi=150, metadata={"Creator": _CREATOR})
    path.write_bytes(content.getvalue())


def draw(result: dict[str, Any]) -> Any:
    """A figure of its own, so that no window opens and pyplot's state stays as it is."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    rows = result["models"]
    labels = [_printable(f"{row['model']}, {row['bits_per_weight']:.2f} bits") for row in rows]
    columns = 2 if max(map(len, labels)) < 55 else 1
    figure = Figure(figsize=(11, 4.4 + 0.22 * len(rows) / columns), layout="constrained")
    sizes, layers = figure.subplots(1, 2)
    unit, scale = ("GB", 1e9) if max(row["bytes"] for row in rows) >= 1e9 else ("MB", 1e6)
    points = []
    for number, (row, marker) in enumerate(zip(rows, cycle("os^Dv<P"), strict=False)):
        style: dict[str, Any] = {"color": f"C{number}", "marker": marker}
        points.append(sizes.errorbar(row["bytes"] / scale, row["kl"], row["kl_stderr"], ls="", capsize=3, **style))
        layers.plot(row["layer_errors"] or [], markersize=3, **style)
    sizes.set(title="KL against size", xlabel=f"Size ({unit})", ylabel="Mean KL (nats)")
    layers.set(title="Error by layer", xlabel="Layer", ylabel="Relative error of the hidden state", ylim=0)
    layers.xaxis.set_major_locator(MaxNLocator(integer=True))
    layers.yaxis.set_major_formatter(PercentFormatter(1))
    divergences = [row["kl"] for row in rows]
    if 0 < 10 * min(divergences) < max(divergences):
        sizes.set_yscale("log")
        sizes.yaxis.set_major_formatter("{x:g}")
        sizes.tick_params(which="minor", labelleft=False)
    else:
        sizes.set_ylim(0, 1.1 * max(row["kl"] + (row["kl_stderr"] or 0) for row in rows) or 1)
    for axes in (sizes, layers):
        axes.grid(alpha=0.3)
    figure.suptitle(_printable(f"Against {result['reference']['model']}"))
    figure.legend(points, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
