"""Whether transformers loads a result."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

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
    found = list(_CHECKS.get(format.name, _through_gptqmodel)(declaration, format))
    if found:
        reason, silent = max(found, key=lambda objection: objection[1])
        return Verdict(False, reason, silent=silent)
    if format.name not in _CHECKS:
        return Verdict(True, "with optimum and gptqmodel installed")
    small_groups = any(name_of(grid).startswith(("mx", "nv")) for grid in declaration.targets)
    if format.name == "compressed-tensors" and small_groups and declaration.model.checkpoint.dtype != torch.bfloat16:
        return Verdict(True, "only with dtype=bfloat16")
    return Verdict(True, "with bitsandbytes installed" if format.name == "bitsandbytes" else None)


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


def _fusing(declaration: Declaration, format: Format) -> Objections:
    model, unread = declaration.model, set(declaration.model.names.unread_experts)
    if format.name != "compressed-tensors":  # the only one for which it makes a module of each expert
        unread |= {path for path, block in model.experts.items() if block.layout.unfused_on_load}
    if _experts(declaration).keys() & unread:
        yield "it reads this architecture's experts only fused and unquantized", True


def _subclasses(declaration: Declaration) -> Objections:
    if any(type(declaration.model.module.get_submodule(path)) is not nn.Linear for path in _linears(declaration)):
        yield "in this format it passes over this architecture's own kind of Linear", True


def _rearranging(declaration: Declaration) -> Objections:
    if declaration.model.names.conversion_breaks(_linears(declaration)):
        yield "this release fails on the tensors that it rearranges, once any others are quantized", False


def _needs_weights(declaration: Declaration) -> Objections:
    model = declaration.model
    if model.text is not model.module or not compat.loads_packed(model.build()[0], _linears(declaration)):
        yield "this architecture's code reaches for weights that packed Linears do not have", False


def _compressed_tensors(declaration: Declaration, format: Format) -> Objections:
    model, experts = declaration.model, _experts(declaration)
    yield from _fusing(declaration, format)
    yield from _rearranging(declaration)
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
    if declaration.cache and not hasattr(model.config, "num_key_value_heads"):
        yield "it wants num_key_value_heads in the config of a model with a quantized cache", False
    for key, (*_, columns) in declaration.shapes.items():
        if (inputs := declaration.grids[key].inputs) and columns % (inputs.group_size or 1):
            yield f"it cannot round the {columns} inputs of {key} in groups of {inputs.group_size}", False
    if any(format.codec(grid).codes != "weight" for grid in declaration.targets):
        yield from _needs_weights(declaration)


def _fp8(declaration: Declaration, format: Format) -> Objections:
    yield from _fusing(declaration, format)
    yield from _subclasses(declaration)
    if isinstance(format, Fp8) and not all(format.suits("transformers", grid) for grid in declaration.targets):
        yield "the scales are named for another engine", True
    ragged = {}
    for key, shape in declaration.shapes.items():
        grid = declaration.grids[key]
        sides = zip(shape[-2:], (grid.block_rows, grid.group_size), grid.tiles(*shape[-2:]), strict=True)
        if uneven := [size % count for size, block, count in sides if block and size % block and count > 1]:
            ragged[key] = any(uneven)
    if ragged:  # it takes the blocks to be of equal size, and raises only if they cannot be
        yield f"its decoder gets the ragged blocks of {next(iter(ragged))} wrong", not any(ragged.values())


def _bitsandbytes(declaration: Declaration, format: Format) -> Objections:
    yield from _subclasses(declaration)
    yield from _rearranging(declaration)
    yield from _needs_weights(declaration)


def _through_gptqmodel(declaration: Declaration, format: Format) -> Objections:
    if _experts(declaration):
        yield "it reads no experts in this format; GPTQModel's own loader does", True
    skips = any(name in declaration.in_layers for tree in declaration.trees for name in tree.dense)
    if format.mixes and (len(declaration.targets) > 1 or skips):
        yield "it treats all layers alike; GPTQModel's own loader reads exceptions", True
    if format.name != "awq":
        yield from _subclasses(declaration)
    elif compat.wants_awq_activation_scales(declaration.model.module.config.model_type):
        yield "for this architecture it wants scales on the activation function, which engines do not take", True
    yield from _needs_weights(declaration)


_CHECKS: dict[str, Callable[[Declaration, Format], Iterable[tuple[str, bool]]]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
    "modelopt": lambda *_: [("it has no reader for this format", True)],
    "mxfp4": lambda *_: [],
}
