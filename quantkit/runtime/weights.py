"""From a checkpoint's quantized Linears, in any format, to packed weights."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from quantkit.formats.codec import Linear
from quantkit.formats.contents import Coded
from quantkit.grids import Grid, Quantized
from quantkit.kernels.inference.matrix import Layout
from quantkit.model.names import Part
from quantkit.model.stream import StreamedModel
from quantkit.runtime.packed import Packed
from quantkit.runtime.trellis import PackedTrellis
from quantkit.runtime.turned import PackedTurned
from quantkit.simulation import static_inputs
from quantkit.trellis import Trellises

AnyPacked = Packed | PackedTrellis | PackedTurned


def _runs_packed(grid: Grid, stack: bool) -> bool:
    """Other weights are decoded as they are loaded."""
    return not (grid.offsets or grid.levels.table or (grid.rounds and stack))


def _adjacent(coded: Coded, linear: Linear, model: StreamedModel) -> tuple[Quantized, Tensor | None]:
    """The weight, with the columns of each group side by side, and the order that this takes if they were shuffled."""
    weight, grid, (rows, columns) = linear.weight, coded.codec.grid, coded.shape[-2:]
    if linear.groups is None:
        return Quantized.combine(lambda tensor: tensor.flatten(0, -2), weight), None
    groups, order = linear.groups.sort(stable=True)
    if coded.codec.is_shuffled(groups):
        raise model.unsupported(f"the groups of {coded.module} differ in size. Use `quantkit convert --format dense`")
    zeros = None if weight.zeros is None else grid.spread(weight.zeros, rows, columns)
    return Quantized(weight.codes[:, order], grid.spread(weight.scales, rows, columns), zeros), order[None]


def whole(coded: Coded, model: StreamedModel, count: int) -> AnyPacked | None:
    """One Linear on disk, which holds `count` matrices. None if they cannot be told apart."""
    if not _runs_packed(coded.codec.grid, count > 1):
        return None
    if coded.codec.grid.codebook:
        return (
            stacked({Part(coded.module, 0, range(coded.shape[0])): coded}, model, 1, *coded.shape)
            if count == 1
            else None
        )
    weight, order = _adjacent(coded, linear := coded.read(model.device), model)
    layout = Layout(coded.codec.grid, len(weight.codes) // count, coded.shape[-1], count)
    order = None if order is None else order.repeat(count, 1)
    packed = Packed(weight, layout, model.dtype, order, *static_inputs([coded], model.device))
    return PackedTurned(packed, linear.turns) if linear.turns else packed


def stacked(parts: dict[Part, Coded], model: StreamedModel, count: int, rows: int, columns: int) -> AnyPacked | None:
    """Experts that are stored one by one. None unless they have one grid, and each one order of its columns."""
    grids = {coded.codec.grid for coded in parts.values()}
    if len(grids) > 1 or not _runs_packed(next(iter(grids)), stack=True):
        return None
    if next(iter(grids)).codebook:
        linears = ((part.rows, coded.read(model.device).weight) for part, coded in parts.items())
        return PackedTrellis(Trellises.of(linears), model.dtype)
    stack, orders = None, dict[int, Tensor | None]()
    for part, coded in parts.items():
        weight, order = _adjacent(coded, coded.read(model.device), model)
        if (known := orders.setdefault(part.matrix, order)) is not order and not _equal(known, order):
            return None
        stack = stack or weight.empty_stack(count, rows)
        stack[part.place] = weight
    assert stack
    order = None
    if any(each is not None for each in orders.values()):
        plain = torch.arange(columns, device=model.device)[None]
        order = torch.cat([plain if each is None else each for each in orders.values()])
    weight = Quantized.combine(lambda tensor: tensor.flatten(0, 1), stack)
    inputs = static_inputs([*parts.values()], model.device)
    return Packed(weight, Layout(grids.pop(), rows, columns, count), model.dtype, order, *inputs)


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second)


def gptq_table(coded: Coded, model: StreamedModel, table: nn.Module) -> Packed:
    """Its codes, a row for each token. The scales and zero points go on `table`."""
    linear, (width, tokens) = coded.read(model.device), coded.shape
    codes, scales, zeros = (each.T.contiguous() for each in vars(linear.weight).values() if each is not None)
    adjacent = torch.arange(tokens, device=model.device) // (tokens // len(scales))
    groups = adjacent if linear.groups is None else linear.groups.long()
    for name, tensor in (("groups", groups), ("steps", scales), ("offsets", zeros)):
        table.register_buffer(name, tensor)
    layout = Layout(replace(coded.codec.grid, group_size=None, symmetric=True), tokens, width)
    return Packed(Quantized(codes, scales.new_ones(tokens, 1)), layout, model.dtype)
