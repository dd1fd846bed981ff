"""AWQ (Lin et al., 2023) from the Hessian: the error of a candidate Q is `trace((Q - W) H (Q - W)')`.

So neither the search for channel scales nor that for clipping runs a layer. Every weight goes to its nearest code.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantkit.grids import Grid, Quantized
from quantkit.hardware import tensor_cores
from quantkit.processors import Problem, Solution
from quantkit.processors.balance import balance_groups, normalized
from quantkit.processors.rtn import choose_scales, round_with, rtn
from quantkit.processors.statistics import diagonal, energy

POWERS = [step / 10 for step in range(10)]  # of each channel's size. 0, no scaling, comes first and wins ties


def awq(problem: Problem) -> Solution:
    weight, grid, hessian = problem.weight.float(), problem.grid, problem.hessian.clone()
    diagonal(hessian).add_(problem.damping * diagonal(hessian).mean(1, keepdim=True)).clamp_(min=1e-30)
    balance = None
    if problem.storable is not None:
        if problem.tokens is None:
            balance = _search_factors(weight, hessian, grid, problem.storable)
        else:  # the search would not see the error of the inputs
            balance = problem.storable(balance_groups(problem, weight, diagonal(hessian)))
        weight = weight * balance[:, None]
        hessian.div_(balance[:, None]).div_(balance[..., None])
    if len(grid.search_ratios()) == 1:
        return Solution(rtn(weight, grid, problem.linears), balance)
    if not grid.has_free_scales:
        return Solution(round_with(weight, grid, *choose_scales(weight, grid, (), _importance(hessian))), balance)
    size = len(weight) * (grid.group_size or weight.shape[2])
    rows = max(1, (1 << (21 if weight.is_cpu else 27)) // (len(grid.search_ratios()) * size))

    def clip(scaled: Tensor) -> Quantized:
        return Quantized.join_rows([_clip(part, hessian, grid) for part in scaled.split(rows, 1)])

    return Solution(grid.in_units(weight, partial(problem.by_rows, clip)), balance)


def _importance(hessian: Tensor) -> Tensor:
    return diagonal(hessian) / diagonal(hessian).mean(1, keepdim=True)


def _search_factors(weight: Tensor, hessian: Tensor, grid: Grid, storable: Callable[[Tensor], Tensor]) -> Tensor:
    sizes = diagonal(hessian).log() / 2
    trials = torch.stack([storable(normalized(power * sizes)) for power in POWERS], 1)
    misses = (rtn(weight * trial, grid).dequantize().div_(trial).sub_(weight) for trial in trials.split(1, 1))
    best = torch.stack([energy(miss, hessian).sum(1) for miss in misses]).argmin(0)
    return trials.take_along_dim(best[:, None, None], 1)[:, 0]


def _clip(weight: Tensor, hessian: Tensor, grid: Grid) -> Quantized:
    """Each group in turn takes the range that is best given the errors of all the others."""
    scales, zeros = choose_scales(weight, grid, (), _importance(hessian))
    errors = round_with(weight, grid, scales, zeros).dequantize().sub_(weight)
    tried_scales, tried_zeros = grid.candidates(weight, grid.search_ratios())
    size = weight.shape[2] // scales.shape[2]
    with tensor_cores():
        for group, start in enumerate(range(0, weight.shape[2], size)):
            block, scale = slice(start, start + size), tried_scales[..., group, None].transpose(0, 1).contiguous()
            zero = None if tried_zeros is None else tried_zeros[..., group, None].transpose(0, 1)
            exact = weight[:, None, :, block]
            trials = grid.levels.nearest_(exact / scale, zero).mul_(scale).sub_(exact)
            errors[..., block] = 0  # `trials` is [B, candidates, N, size]
            pull = (trials.flatten(1, 2) @ hessian[:, block, block]).view_as(trials)
            pull.add_((errors @ hessian[..., block])[:, None], alpha=2)
            best = pull.mul_(trials).sum(3, keepdim=True).min(1, keepdim=True).indices
            errors[..., block] = trials.gather(1, best.expand(-1, -1, -1, size))[:, 0]
            scales[..., group] = scale.gather(1, best)[:, 0, :, 0]
            if zeros is not None and zero is not None:
                zeros[..., group] = zero.gather(1, best)[:, 0, :, 0]
    return round_with(weight, grid, scales, zeros)
