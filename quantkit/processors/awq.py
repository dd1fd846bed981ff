"""AWQ (Lin et al., 2023) from the Hessian: the error of a candidate Q is `trace((Q - W) H (Q - W)')`.

So neither the search for channel scales nor that for clipping runs a layer. Every weight goes to its nearest code.
"""

import torch
from torch import Tensor

from quantkit.grids import IntGrid, Quantized
from quantkit.hardware import tensor_cores
from quantkit.processors import Problem, Solution
from quantkit.processors.balance import normalized
from quantkit.processors.rtn import rtn, search_scales
from quantkit.processors.statistics import diagonal, energy

POWERS = [step / 10 for step in range(10)]  # of each channel's size. 0, no scaling, comes first and wins ties


def awq(problem: Problem) -> Solution:
    weight, grid, hessian = problem.weight.float(), problem.grid, problem.hessian.clone()
    diagonal(hessian).add_(problem.damping * diagonal(hessian).mean(1, keepdim=True)).clamp_(min=1e-30)
    balance = None
    if problem.storable is not None:
        sizes = diagonal(hessian).log() / 2
        trials = torch.stack([problem.storable(normalized(power * sizes)) for power in POWERS], 1)
        misses = (rtn(weight * trial, grid).dequantize().div_(trial).sub_(weight) for trial in trials.split(1, 1))
        best = torch.stack([energy(miss, hessian).sum(1) for miss in misses]).argmin(0)
        balance = trials.take_along_dim(best[:, None, None], 1)[:, 0]
        weight = weight * balance[:, None]
        hessian.div_(balance[:, None]).div_(balance[..., None])
    size = len(weight) * (grid.group_size or weight.shape[2])
    rows = max(1, (1 << (21 if weight.is_cpu else 27)) // (len(grid.search_ratios()) * size))
    return Solution(Quantized.join_rows([_clip(part, hessian, grid) for part in weight.split(rows, 1)]), balance)


def _clip(weight: Tensor, hessian: Tensor, grid: IntGrid) -> Quantized:
    """Each group in turn takes the range that is best given the errors of all the others."""
    scales, zeros = search_scales(weight, diagonal(hessian) / diagonal(hessian).mean(1, keepdim=True), grid)
    errors = grid.store(grid.round(weight, scales, zeros), scales, zeros).dequantize().sub_(weight)
    tried_scales, tried_zeros = grid.candidates(weight, grid.search_ratios())
    size = weight.shape[2] // scales.shape[2]
    with tensor_cores():
        for group, start in enumerate(range(0, weight.shape[2], size)):
            block, scale = slice(start, start + size), tried_scales[..., group, None].transpose(0, 1).contiguous()
            zero = None if tried_zeros is None else tried_zeros[..., group, None].transpose(0, 1)
            trials = grid.levels(weight[:, None, :, block], scale, zero).mul_(scale).sub_(weight[:, None, :, block])
            errors[..., block] = 0  # `trials` is [B, candidates, N, size]
            pull = (trials.flatten(1, 2) @ hessian[:, block, block]).view_as(trials)
            pull.add_((errors @ hessian[..., block])[:, None], alpha=2)
            best = pull.mul_(trials).sum(3, keepdim=True).min(1, keepdim=True).indices
            errors[..., block] = trials.gather(1, best.expand(-1, -1, -1, size))[:, 0]
            scales[..., group] = scale.gather(1, best)[:, 0, :, 0]
            if zeros is not None and zero is not None:
                zeros[..., group] = zero.gather(1, best)[:, 0, :, 0]
    return grid.store(grid.round(weight, scales, zeros), scales, zeros)
