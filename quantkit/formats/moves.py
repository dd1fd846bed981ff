"""Whether codes can move to another format unchanged. A config does not tell all of that, so small tensors are read."""

from dataclasses import replace

import torch

from quantkit.errors import QuantkitError
from quantkit.formats.contents import Coded
from quantkit.formats.format import Format
from quantkit.grids import Grid


def narrowest_grids(linears: dict[str, Coded]) -> dict[str, Grid]:
    """Each Linear's grid, symmetric unless some zero point is off the middle, and shuffled only if some group is."""
    offset, shuffled = set(), set()
    for coded in linears.values():
        codec, entries = coded.codec, coded.entries
        if codec.grid not in offset and codec.is_offset(entries, coded.shape):
            offset.add(codec.grid)
        if codec.groups in entries and codec.is_shuffled(entries[codec.groups].read()):
            shuffled.add(codec.grid)
    grids = {module: coded.codec.grid for module, coded in linears.items()}
    return {
        module: replace(grid, symmetric=grid not in offset, shuffled=grid in shuffled) for module, grid in grids.items()
    }


def holds_scales(format: Format, coded: Coded) -> bool:
    """Every format but those with float16 scales holds any that it takes. The scale of a group of zeros may change."""
    if not format.half_scales:
        return True
    scales = coded.entries[coded.codec.scale].read()
    if torch.equal(scales.half().to(scales.dtype), scales):
        return True
    linear = coded.read()
    halved = replace(linear, weight=replace(linear.weight, scales=linear.weight.scales.half()))
    return torch.equal(halved.dequantize(), linear.dequantize())


def require_exact_scales(linears: dict[str, Coded], format: Format) -> None:
    for module, coded in linears.items():
        if not holds_scales(format, coded):
            raise QuantkitError(
                f"The format {format.name} has float16 scales, which would round those of {module}. "
                f"Quantize the original with --format {format.name}, or use --format compressed-tensors or dense."
            )
