"""Schemes: the names of grids. From a recipe's settings to a grid, and from any grid back to settings."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from quantkit import ggml
from quantkit.errors import QuantkitError
from quantkit.grids import Grid

PER_CHANNEL = -1
TRELLIS = "exl3"  # the name of a scheme, and of its one method and its one format
PAROQUANT, ROUNDS = "paroquant", 8  # a method and its one format, and how often it rotates each channel
ENGINE_GROUPS = (128, 64, 32)  # of integers
_INT8, _FP8 = Grid(8, None), Grid(8, None, floating=True)
_MXFP8, _MXFP4 = (Grid(bits, 32, floating=True, scale_format="ue8m0") for bits in (8, 4))
_NVFP4 = Grid(4, 16, floating=True, scale_format="e4m3")
FP8_CACHE = replace(_FP8, block_rows=None, static=True)
_FP8_INPUTS = {"dynamic": _FP8, "static": FP8_CACHE, "none": None}

# The grid of each scheme's weights, and those that its inputs may have, the usual one first. Of the integer schemes
# with 16-bit inputs there is only the one entry. Its bits, and those of the trellis, are the recipe's.
SCHEMES: dict[str | None, tuple[Grid, dict[str, Grid | None]]] = {
    None: (Grid(4, None), {"none": None}),
    "w8a8": (_INT8, {"dynamic": _INT8}),
    "w4a8": (Grid(4, None), {"dynamic": _INT8}),
    "fp8": (_FP8, _FP8_INPUTS),
    "fp8-tensor": (replace(_FP8, block_rows=None), _FP8_INPUTS),
    "fp8-block": (
        replace(_FP8, group_size=128, block_rows=128),
        {"dynamic": replace(_FP8, group_size=128), "none": None},
    ),
    "mxfp8": (_MXFP8, {"dynamic": _MXFP8, "none": None}),
    "mxfp4": (_MXFP4, {"dynamic": _MXFP4, "none": None}),
    "nvfp4": (_NVFP4, {"static": replace(_NVFP4, static=True), "none": None}),
    TRELLIS: (Grid(4, None, dtype=torch.float16, codebook="mul1"), {"none": None}),
    "nf4": (Grid(4, 64, name="nf4"), {"none": None}),
    **{name: (ggml.TYPES[ggml.usual_type(name)], {"none": None}) for name in (*ggml.TYPES, *ggml.MIXES)},
}


def named(scheme: str, activations: str) -> Grid:
    weights, inputs = SCHEMES[scheme]
    return replace(weights, inputs=inputs[activations])


def chooses_group_size(scheme: str | None) -> bool:
    """Whether the default depends on the model's widths."""
    return scheme in (None, "w4a8")


def choices(given: dict[str, Any], dtype: torch.dtype) -> list[Grid]:
    """The grids that a Linear's settings leave open, the usual one first. Its scales are of the model's `dtype`."""
    (grid, inputs), name = SCHEMES[given["scheme"]], given["scheme"] or f"w{given['bits']}a16"
    size, activations, scale_format = given["group_size"], given["activations"], given["scale_format"]
    size = grid.group_size if size is None else None if size == PER_CHANNEL else size
    if given["method"] == "fp8" and not grid.is_fp8:
        raise QuantkitError(f"The method fp8 makes fp8, fp8-tensor, fp8-block or mxfp8. For {name}, use rtn.")
    if (given["method"] == TRELLIS) != (name == TRELLIS):
        raise QuantkitError(f"The method {given['method']} cannot make {name}. exl3 is a method and its own scheme.")
    if given["bits"] < 2 and not grid.codebook:
        raise QuantkitError("bits cannot be 1, but with --method exl3. Use 2 to 8.")
    if given["scheme"] and given["bits"] != grid.bits and not grid.codebook:
        raise QuantkitError(f"The scheme {name} contradicts bits {given['bits']}. Give only one of them.")
    if given["scheme"] and not given["symmetric"] and grid.symmetric:
        raise QuantkitError(f"The scheme {name} is always symmetric. Leave out --asymmetric.")
    if given["method"] == PAROQUANT and (name, given["symmetric"]) != ("w4a16", True):
        raise QuantkitError("The method paroquant makes only symmetric w4a16, which is all that its reader takes.")
    if (grid.floating or grid.codebook or grid.name) and size != grid.group_size:
        hint = "The scheme fp8-block has blocks of 128." if grid.is_fp8 and size == 128 else "Leave it out."
        raise QuantkitError(f"The scheme {name} cannot have the group size {given['group_size']}. {hint}")
    if activations not in (None, *inputs):
        hint = " The schemes w8a8 and w4a8 have 8-bit ones." * (not given["scheme"])
        raise QuantkitError(f"The activations of {name} are {' or '.join(inputs)}, not {activations}.{hint}")
    if scale_format not in (None, grid.scale_format) and not (grid.is_fp8 and grid.scale_format == "float"):
        raise QuantkitError(f"--scale-format is for fp8, fp8-tensor and fp8-block. The scheme {name} has its own.")
    if grid.codebook:
        return [replace(grid, bits=given["bits"], codebook=given["codebook"] or grid.codebook)]
    if grid.name in ggml.TYPES:
        return [replace(grid, signed_scales=grid.signed_scales and given["signed_scales"])]
    grid = replace(
        grid,
        rounds=ROUNDS * (given["method"] == PAROQUANT),
        bits=given["bits"],
        group_size=size,
        symmetric=given["symmetric"],
        signed_scales=given["signed_scales"] and not given["scheme"],  # kernels for 8-bit inputs drop the sign
        dtype=dtype if grid.scale_format == "float" else grid.dtype,
        scale_format=scale_format or grid.scale_format,
    )
    return [replace(grid, inputs=inputs[each]) for each in ([activations] if activations else inputs)]


def name_of(grid: Grid) -> str:
    if grid.codebook or grid.name:
        return grid.name or TRELLIS
    if not grid.floating:
        return f"w{grid.bits}a{grid.inputs.bits if grid.inputs else 16}"
    if grid.block_rows == 1 and grid.group_size and grid.scale_format != "float":
        return f"{'nv' if grid.scale_format == 'e4m3' else 'mx'}fp{grid.bits}"
    return f"fp{grid.bits}" + ("-block" if grid.group_size else "" if grid.block_rows == 1 else "-tensor")


def settings(grid: Grid) -> dict[str, Any]:
    """As a recipe would say it."""
    return {
        "scheme": name_of(grid),
        "bits": grid.rate,
        "group_size": grid.group_size or PER_CHANNEL,
        "symmetric": grid.symmetric,
        "activations": "none" if grid.inputs is None else "static" if grid.inputs.static else "dynamic",
    }


def count_schemes(grids: Iterable[Grid]) -> list[dict[str, Any]]:
    """Each distinct grid's settings and how many Linears have it, the commonest first."""
    counts = Counter[tuple[tuple[str, Any], ...]]()
    for grid, count in Counter(grids).items():
        counts[tuple(settings(grid).items())] += count
    return [dict(items, linears=count) for items, count in counts.most_common()]
