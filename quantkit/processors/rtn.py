"""Round to nearest, and the choice of scales that every processor starts from."""

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.grids import IntGrid, Quantized


def search_scales(weight: Tensor, importance: Tensor, grid: IntGrid) -> tuple[Tensor, Tensor | None]:
    """For each group, the scale and zero point `[B, N, G]` with the least squared error, weighted by column."""
    ratios = grid.search_ratios()
    scales, zeros = [], []
    # Small groups have more candidates than weights, so bound how many exist at once.
    for part in weight.split(max(1, (1 << 25) // (len(ratios) * len(weight) * grid.groups(weight.shape[2]))), 1):
        scale, zero = grid.candidates(part, ratios)
        best = kernels.on(weight.device).best_scales(part, importance, scale, zero, grid.low, grid.high)[None]
        scales.append(scale.gather(0, best)[0])
        if zero is not None:
            zeros.append(zero.gather(0, best)[0])
    return torch.cat(scales, 1), torch.cat(zeros, 1) if zeros else None


def rtn(weight: Tensor, grid: IntGrid) -> Quantized:
    """Each weight at its nearest code, with scales that cover their groups' whole range.

    Searching the scales without data clips weights that matter, and measures worse.
    """
    weight = weight.float()
    scales, zeros = grid.candidates(weight, [1.0])
    scale, zero = scales[0], None if zeros is None else zeros[0]
    return grid.store(grid.round(weight, scale, zero), scale, zero)
