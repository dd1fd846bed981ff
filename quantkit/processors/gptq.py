"""GPTQ (Frantar et al., 2022) from one factorization and no inverse.

With `H = R R'` and R upper triangular, the output error is `|(W - Q) R|^2`. Column k of that product is least when
`q_k = round(w_k + sum over j < k of (w_j - q_j) R_jk / R_kk)`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.grids import IntGrid
from quantkit.hardware import tensor_cores
from quantkit.processors import Solution
from quantkit.processors.rtn import rtn, search_scales

BLOCK = 256  # columns for each kernel launch
RETRY_DAMPING = (0.01, 0.1, 1.0)
BALANCE_POWER = 0.2
MOST_BALANCE = 16.0


def gptq(
    weight: Tensor, hessian: Tensor, grid: IntGrid, damping: float, storable: Callable[[Tensor], Tensor] | None = None
) -> Solution:
    """Quantize `weight [N, K]` for inputs with `hessian = X'X`.

    `storable` is given where the input has an absorber. It maps the wanted channel factors to ones it can hold.
    """
    energy = hessian.diagonal()
    order = energy.argsort(descending=True, stable=True)
    for used in [damping, *(more for more in RETRY_DAMPING if more > damping)]:
        if (root := factorize(hessian, order, used)) is not None:
            break
    else:
        return Solution("rtn", rtn(weight, grid), fallback="rounded to nearest: the Hessian has no factorization")

    weight = weight.to(torch.float32, copy=True)
    pivots = torch.empty_like(energy).scatter_(0, order, root.diagonal()).square_()
    importance = energy + used * energy.mean()
    balance = None
    if storable is not None:
        balance = storable(balance_channels(weight, pivots))
        weight *= balance
        root /= balance[order]
        importance /= balance.square()
    scales, zeros = search_scales(weight, importance / importance.mean(), grid)
    feedback = root.div_(root.diagonal().clone()[:, None])
    columns = weight.T.contiguous()
    del weight
    columns = columns[order]
    codes = sweep_columns(columns, feedback, order // (len(order) // scales.shape[1]), scales, zeros, grid)
    quantized = grid.store(codes[order.argsort()].T.contiguous(), scales, zeros)
    return Solution("gptq", quantized, balance, None if used == damping else f"damping raised to {used}")


def factorize(hessian: Tensor, order: Tensor, damping: float) -> Tensor | None:
    """R transposed, for the damped Hessian with its columns in `order`; None if it is not positive definite."""
    back = order.flip(0)
    damped = hessian[back[:, None], back]
    damped.diagonal().add_(damping * hessian.diagonal().mean())
    lower, failed = torch.linalg.cholesky_ex(damped)
    del damped
    # A pivot that is only rounding noise would amplify the errors without bound.
    if failed.bool() | ~(lower.diagonal().square() > 1e-6 * hessian.diagonal()[back]).all():
        return None
    return lower.T.flip(0, 1).contiguous()


def balance_channels(weight: Tensor, pivots: Tensor) -> Tensor:
    """Factors `[K]` that give finer steps to the columns whose errors cost most.

    The error is about `sum(pivots / f^2) * sum(size * f^2)`, which is least at `f = (pivots / size) ** (1/4)`.
    A slightly smaller power measures better.
    """
    rows = torch.linalg.vector_norm(weight, dim=1).clamp_(min=1e-15)
    size = rows.pow(-2) @ weight.square()
    logs = (pivots.log() - (size + 1e-3 * size.mean() + 1e-30).log()) * BALANCE_POWER
    return (logs - logs.mean()).exp_().clamp_(1 / MOST_BALANCE, MOST_BALANCE)


def sweep_columns(
    columns: Tensor, feedback: Tensor, group: Tensor, scales: Tensor, zeros: Tensor | None, grid: IntGrid
) -> Tensor:
    """Codes `[K, N]` for `columns [K, N]`, which turn into their errors block by block."""
    sweep = kernels.on(columns.device).sweep
    scales, zeros = scales.T.contiguous(), None if zeros is None else zeros.T.contiguous()
    codes = torch.empty_like(columns, dtype=torch.int8)
    with tensor_cores():
        for start in range(0, len(columns), BLOCK):
            block = slice(start, start + BLOCK)
            carry = feedback[block, :start] @ columns[:start]
            sweep(
                columns[block], carry, feedback[block, block], group[block], scales, zeros, codes[block],
                grid.low, grid.high,
            )  # fmt: skip
    return codes
