"""Whether transformers loads a result."""

from collections.abc import Iterator

import torch

from quantkit.engines.verdict import Verdict
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.formats.fp8 import Fp8
from quantkit.grids import Grid
from quantkit.model import compat
from quantkit.model.shards import Joined
from quantkit.schemes import name_of

Objections = Iterator[tuple[str, bool]]  # a reason, and whether no error would come of it


def verdict(declaration: Declaration, format: Format) -> Verdict:
    checks = {
        "compressed-tensors": _compressed_tensors,
        "fp8": _fp8,
        "modelopt": _modelopt,
        "mxfp4": lambda *_: iter(()),
    }
    found = list(checks.get(format.name, _through_gptqmodel)(declaration, format))
    if found:
        reason, silent = max(found, key=lambda objection: objection[1])
        return Verdict(False, reason, silent=silent)
    if format.name not in checks:
        return Verdict(True, "with optimum and gptqmodel installed")
    bfloat16 = format.name == "compressed-tensors" and any(
        name_of(grid)[:2] in ("mx", "nv") for grid in declaration.targets
    )
    return Verdict(
        True, "only with dtype=bfloat16" if bfloat16 and declaration.model.checkpoint.dtype != torch.bfloat16 else None
    )


def _experts(declaration: Declaration) -> dict[str, Grid]:
    """The grid of each module of experts that is quantized."""
    model = declaration.model
    return {
        model.path(index, group.inlet): declaration.grid_of(index, group)
        for index, group in declaration.groups
        if group.experts
    }


def _linears(declaration: Declaration) -> list[str]:
    model = declaration.model
    return [
        model.path(index, name) for index, group in declaration.groups if not group.experts for name in group.linears
    ]


def _converting(declaration: Declaration) -> Objections:
    """What goes wrong in its renaming and fusing of tensors."""
    names = declaration.model.names
    if _experts(declaration).keys() & set(names.unread_experts):
        yield "it reads this architecture's experts only fused and unquantized", True
    if names.conversion_breaks(_linears(declaration)):
        yield "this release fails on the tensors that it rearranges, once any others are quantized", False


def _needs_weights(declaration: Declaration) -> Objections:
    model = declaration.model
    if model.text is not model.module or not compat.loads_packed(model.build()[0], _linears(declaration)):
        yield "this architecture's code reaches for weights that packed Linears do not have", False


def _compressed_tensors(declaration: Declaration, format: Format) -> Objections:
    model, experts = declaration.model, _experts(declaration)
    yield from _converting(declaration)
    fused = {path for path, block in model.experts.items() if not block.layout.unfused_on_load}
    skipped = (model.names.entries[f"{path}.down_proj.weight"] for path in fused - experts.keys())
    grids = {experts[path] for path in fused & experts.keys()}
    if len(grids) > 1 or any(isinstance(entry, Joined) for entry in skipped):
        yield "it takes one scheme for the experts of all layers, and skips none", True
    for grid in grids:
        if not grid.symmetric:
            yield "it cannot decode asymmetric experts", False
        if name_of(grid) in ("nvfp4", "mxfp8", "fp8-block", "w8a8"):
            yield f"it cannot decode experts in {name_of(grid)}", True
    for key, (*_, columns) in declaration.shapes.items():
        if (inputs := declaration.grids[key].inputs) and columns % (inputs.group_size or 1):
            yield f"it cannot round the {columns} inputs of {key} in groups of {inputs.group_size}", False
    if any(format.codec(grid).codes != "weight" for grid in declaration.targets):
        yield from _needs_weights(declaration)


def _fp8(declaration: Declaration, format: Format) -> Objections:
    yield from _converting(declaration)
    for grid in declaration.targets:
        if isinstance(format, Fp8) and not format.suits("transformers", grid):
            yield "the scales are named for another engine", True
    ragged = [
        (key, size % tiles == 0)
        for key, shape in declaration.shapes.items()
        for grid in [declaration.grids[key]]
        for size, tile, tiles in zip(
            shape[-2:], (grid.block_rows, grid.group_size), grid.tiles(*shape[-2:]), strict=True
        )
        if tile and size % tile and tiles > 1
    ]
    if ragged:  # it takes the blocks to be of equal size, and raises only if they cannot be
        yield f"its decoder gets the ragged blocks of {ragged[0][0]} wrong", all(even for _, even in ragged)


def _modelopt(declaration: Declaration, format: Format) -> Objections:
    yield "it has no reader for this format", True


def _through_gptqmodel(declaration: Declaration, format: Format) -> Objections:
    if _experts(declaration):
        yield "it reads no experts in this format; GPTQModel's own loader does", True
    if len(declaration.targets) > 1 or (format.mixes and declaration.lookalikes):
        yield "it treats all layers alike; GPTQModel's own loader reads exceptions", True
    yield from _converting(declaration)
    yield from _needs_weights(declaration)
