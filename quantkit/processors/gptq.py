"""GPTQ (Frantar et al., 2022) from one factorization and no inverse.

With `H = R R'` and R upper triangular, the output error is `|(W - Q) R|^2`. Column k of that product is least when
`q_k = round(w_k + sum over j < k of (w_j - q_j) R_jk / R_kk)`.
"""

import torch
from torch import Tensor

from quantkit.grids import IntGrid, Quantized
from quantkit.processors import Problem, Solution
from quantkit.processors.balance import balance_channels, balance_groups
from quantkit.processors.feedback import factorize, sweep_columns
from quantkit.processors.rtn import rtn, search_scales
from quantkit.processors.two_sided import group_order, round_two_sided

RETRY_DAMPING = (0.01, 0.1, 1.0)
# Above `fast`, the diagonal also grows by this share of itself, so that less rests on correlations that only the
# calibration text has.
SHRINKAGE = 0.1


def gptq(problem: Problem, effort: str | None) -> Solution:
    hessian, grid, damping, outputs = problem.hessian, problem.grid, problem.damping, problem.outputs
    energy, groups = hessian.diagonal(), grid.groups(len(hessian))
    order = group_order(energy, groups) if effort == "best" else energy.argsort(descending=True, stable=True)
    for used in [damping, *(more for more in RETRY_DAMPING if more > damping)]:
        ridge = used * energy.mean() + (0.0 if effort == "fast" else SHRINKAGE) * energy
        if (root := factorize(hessian, order, ridge)) is not None:
            break
    else:
        reason = "rounded to nearest: the Hessian has no factorization"
        return Solution("rtn", rtn(problem.weight, grid), fallback=reason)

    weight = problem.weight.to(torch.float32, copy=True)
    importance, balance = energy + ridge, None
    if problem.storable is not None:
        pivots = torch.empty_like(energy).scatter_(0, order, root.diagonal()).square_()
        if effort == "fast":
            wanted = balance_channels(weight, pivots)
        else:
            costs = outputs.diagonal() if outputs is not None and outputs.ndim == 2 else outputs
            wanted = balance_groups(weight, pivots, groups, costs)
        balance = problem.storable(wanted)
        weight *= balance
        root /= balance[order]
        importance /= balance.square()
    if effort == "best":
        quantized = round_two_sided(weight, root, order, outputs, grid)
    else:
        quantized = _round(weight, root, order, importance, grid)
    return Solution("gptq", quantized, balance, None if used == damping else f"damping raised to {used}")


def _round(weight: Tensor, root: Tensor, order: Tensor, importance: Tensor, grid: IntGrid) -> Quantized:
    """With scales fixed beforehand, which leaves the order of the columns free. Uses up `weight` and `root`."""
    scales, zeros = search_scales(weight, importance / importance.mean(), grid)
    feedback = root.div_(root.diagonal().clone()[:, None])
    columns = torch.index_select(weight.T.contiguous(), 0, order, out=weight.view(weight.T.shape))
    codes = sweep_columns(columns, feedback, order // (len(order) // scales.shape[1]), scales, zeros, grid)
    return grid.store(codes[order.argsort()].T.contiguous(), scales, zeros)
