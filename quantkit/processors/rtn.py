"""Round to nearest, and the choice of scales that every processor starts from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from quantkit import kernels
from quantkit.grids import Grid, Quantized

_FEW_RATIOS = [1.0, 0.92, 1.08, 1.5]  # without data, NVFP4 gains only 2% from all the others


def choose_scales(
    weight: Tensor, grid: Grid, linears: Sequence[slice], importance: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each group's scale and zero point `[B, N, G]`: those with the least squared error, weighted by column.

    Without such weights, only 4-bit floats and K-quants are searched. Other grids would clip what matters, and measure
    no better.
    """
    if grid.block_rows != 1:
        return _shared_scales(weight, grid, linears), None
    ratios = grid.search_ratios()
    if importance is None:
        importance = torch.ones(weight.shape[::2], device=weight.device)
        searched = (grid.floating and grid.bits == 4) or grid.span
        ratios = _FEW_RATIOS if grid.scale_format == "e4m3" else ratios if searched else [1.0]
    scales, zeros = [], []
    # Small groups have more candidates than weights, so bound how many exist at once.
    at_once = 1 << (18 if weight.is_cpu else 25)
    for part in weight.split(max(1, at_once // (len(ratios) * len(weight) * grid.groups(weight.shape[2]))), 1):
        scale, zero = _best(part, importance, grid, *replace(grid, multiples=0).candidates(part, ratios))
        if grid.multiples:
            scale, zero = _best(part, importance, grid, *_multiples_near(grid, scale, zero))
        scales.append(scale)
        if zero is not None:
            zeros.append(zero)
    return torch.cat(scales, 1), torch.cat(zeros, 1) if zeros else None


def _best(
    weight: Tensor, importance: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if len(scales) > 1:
        best = kernels.on(weight.device).best_scales(weight.float(), importance, scales, zeros, grid.levels)[None]
        scales, zeros = scales.gather(0, best), None if zeros is None else zeros.gather(0, best)
    return scales[0], None if zeros is None else zeros[0]


def _multiples_near(grid: Grid, scales: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Candidates on the grid around any scales and zero points. The largest multiples, which tell the units, stay."""

    def around(numbers: Tensor, least: int) -> list[Tensor]:
        units, counts = grid.factored(numbers)
        sizes, signs = counts.abs(), numbers.view_as(counts)
        near = (torch.where(sizes < sizes.amax(-1, keepdim=True), sizes + step, sizes) for step in (0, -1, 1))
        return [each.clamp_(min=least).mul_(units).copysign_(signs).flatten(-2) for each in near]

    if zeros is None:
        return torch.stack(around(scales, 1)), None
    pairs = product(around(scales, 1), around(grid.offsets_of(scales, zeros), 0))
    scales, offsets = map(torch.stack, zip(*pairs, strict=True))
    return scales, grid.zeros_of(scales, offsets)


def _shared_scales(weight: Tensor, grid: Grid, linears: Sequence[slice]) -> Tensor:
    """Blocks start afresh in each Linear. A scale for the whole tensor serves them all, since engines join them."""
    scales, columns = grid.candidates(weight, [1.0])[0][0], weight.shape[2]
    for rows in linears if grid.block_rows else [slice(None)]:
        height = scales[:, rows].shape[1]
        tiles = max_pool2d(scales[:, rows], (grid.block_rows or height, grid.runs(columns)), ceil_mode=True)
        scales[:, rows] = grid.spread(tiles, height, columns)
    return scales


def round_with(weight: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None) -> Quantized:
    return grid.store(kernels.on(weight.device).nearest_codes(weight, scales, zeros, grid.levels), scales, zeros)


def rtn(weight: Tensor, grid: Grid, linears: Sequence[slice] = (slice(None),)) -> Quantized:
    """Each weight at its nearest code. `linears` gives the rows of each Linear on disk."""
    return grid.in_units(weight, lambda scaled: round_with(scaled, grid, *choose_scales(scaled, grid, linears, None)))
