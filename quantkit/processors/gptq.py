"""GPTQ (Frantar et al., 2022) from one factorization and no inverse.

With `H = R R'` and R upper triangular, the output error is `|(W - Q) R|^2`. Column k of that product is least when
`q_k = round(w_k + sum over j < k of (w_j - q_j) R_jk / R_kk)`.
"""

from functools import partial

import torch
from torch import Tensor

from quantkit.grids import Quantized
from quantkit.processors import ROUNDED, Problem, Solution
from quantkit.processors.balance import balance_channels, balance_groups
from quantkit.processors.feedback import damped_root, pick, sweep_columns
from quantkit.processors.rtn import choose_scales, rtn
from quantkit.processors.statistics import diagonal
from quantkit.processors.two_sided import group_order, round_two_sided


def gptq(problem: Problem, effort: str | None) -> Solution:
    hessian, grid = problem.hessian, problem.grid
    energy, groups = diagonal(hessian), grid.groups(hessian.shape[-1])
    two_sided = effort == "best" and grid.has_free_scales  # it chooses them as it goes
    order = group_order(energy, groups) if two_sided else energy.argsort(descending=True, stable=True)
    root, fallbacks, failed, damped = damped_root(hessian, order, problem.damping, effort != "fast")

    weight = problem.weight.to(torch.float32, copy=True)
    importance, balance = damped.clamp_(min=1e-30), None
    if problem.storable is not None:
        pivots = torch.empty_like(energy).scatter_(1, order, diagonal(root)).square_()
        quick = effort == "fast" and problem.tokens is None
        balance = problem.storable(
            balance_channels(weight, pivots) if quick else balance_groups(problem, weight, pivots)
        )
        weight *= balance[:, None]
        root /= balance.gather(1, order)[:, None]
        importance /= balance.square()
    if two_sided:
        quantized = grid.in_units(weight, lambda scaled: round_two_sided(problem, scaled, root, order))
    else:
        quantized = grid.in_units(weight, partial(problem.by_rows, partial(_round, problem, root, order, importance)))
    if failed:
        quantized[failed] = rtn(problem.weight[failed], grid, problem.linears)
        if balance is not None:
            balance[failed] = 1
    return Solution(quantized, balance, fallbacks | dict.fromkeys(failed, ROUNDED))


def _round(problem: Problem, root: Tensor, order: Tensor, importance: Tensor, weight: Tensor) -> Quantized:
    """With scales fixed beforehand, which leaves the order of the columns free. Uses up `weight` and `root`."""
    grid = problem.grid
    scales, zeros = choose_scales(weight, grid, problem.linears, importance / importance.mean(1, keepdim=True))
    feedback = root.div_(diagonal(root).clone()[..., None])
    count, rows, width = weight.shape
    places = (order + width * torch.arange(count, device=order.device)[:, None]).flatten()
    columns = torch.index_select(weight.mT.contiguous().view(-1, rows), 0, places, out=weight.view(-1, rows))
    group = order // (width // scales.shape[2])
    codes = sweep_columns(columns.view(count, width, rows), feedback, group, scales, zeros, grid)
    return grid.store(pick(codes, order.argsort()).mT.contiguous(), scales, zeros)
