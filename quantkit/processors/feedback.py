"""Error feedback: factorizing a Hessian, and rounding columns so that each makes up for those before it."""

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.grids import IntGrid
from quantkit.hardware import tensor_cores

BLOCK = 256  # columns for each kernel launch


def factorize(hessian: Tensor, order: Tensor, ridge: Tensor) -> Tensor | None:
    """The lower triangular L with `L'L = hessian + diag(ridge)`, in `order`; None if that is not positive definite."""
    back = order.flip(0)
    damped = hessian[back[:, None], back]
    damped.diagonal().add_(ridge[back])
    lower, failed = torch.linalg.cholesky_ex(damped)
    del damped
    # A pivot that is only rounding noise would amplify the errors without bound.
    if failed.bool() | ~(lower.diagonal().square() > 1e-6 * hessian.diagonal()[back]).all():
        return None
    return lower.T.flip(0, 1).contiguous()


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
