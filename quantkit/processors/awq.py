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
from quantkit.processors.statistics import energy

POWERS = [step / 10 for step in range(10)]  # of each channel's size. 0, no scaling, comes first and wins ties


def awq(problem: Problem) -> Solution:
    weight, grid, hessian = problem.weight.float(), problem.grid, problem.hessian.clone()
    hessian.diagonal().add_(problem.damping * hessian.diagonal().mean()).clamp_(min=1e-30)
    balance = None
    if problem.storable is not None:
        sizes = hessian.diagonal().log() / 2
        trials = torch.stack([problem.storable(normalized(power * sizes)) for power in POWERS])
        errors = [energy(rtn(weight * trial, grid).dequantize().div_(trial).sub_(weight), hessian) for trial in trials]
        balance = trials[torch.stack(errors).argmin()]
        weight = weight * balance
        hessian.div_(balance).div_(balance[:, None])
    size = grid.group_size or len(hessian)
    rows = max(1, (1 << (21 if weight.is_cpu else 27)) // (len(grid.search_ratios()) * size))
    return Solution("awq", Quantized.stack([_clip(part, hessian, grid) for part in weight.split(rows)]), balance)


def _clip(weight: Tensor, hessian: Tensor, grid: IntGrid) -> Quantized:
    """Each group in turn takes the range that is best given the errors of all the others."""
    scales, zeros = search_scales(weight, hessian.diagonal() / hessian.diagonal().mean(), grid)
    errors = grid.store(grid.round(weight, scales, zeros), scales, zeros).dequantize().sub_(weight)
    tried_scales, tried_zeros = grid.candidates(weight, grid.search_ratios())
    size, rows = weight.shape[1] // scales.shape[1], torch.arange(len(weight), device=weight.device)
    with tensor_cores():
        for group, start in enumerate(range(0, weight.shape[1], size)):
            block, scale = slice(start, start + size), tried_scales[:, :, group, None]
            zero = None if tried_zeros is None else tried_zeros[:, :, group, None]
            trials = grid.levels(weight[:, block], scale, zero).mul_(scale).sub_(weight[:, block])
            errors[:, block] = 0
            pull = (trials @ hessian[block, block]).add_(errors @ hessian[:, block], alpha=2)
            best = pull.mul_(trials).sum(2).min(0).indices
            errors[:, block], scales[:, group] = trials[best, rows], scale[best, rows, 0]
            if zeros is not None and zero is not None:
                zeros[:, group] = zero[best, rows, 0]
    return grid.store(grid.round(weight, scales, zeros), scales, zeros)
