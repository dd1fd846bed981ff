"""Error feedback: factorizing a Hessian, and rounding columns so that each makes up for those before it."""

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.grids import Grid
from quantkit.hardware import tensor_cores
from quantkit.processors.statistics import diagonal

BLOCK = 256  # columns for each kernel launch
RETRY_DAMPING = (0.01, 0.1, 1.0)
# Above `fast`, the diagonal also grows by this share of itself, so that less rests on correlations that only the
# calibration text has.
SHRINKAGE = 0.1


def pick(stack: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    """Each matrix with its own order of rows and, if given, of columns."""
    matrices = torch.arange(len(stack), device=stack.device)[:, None]
    if columns is None:
        return stack[matrices, rows]
    return stack[matrices[..., None], rows[..., None], columns[:, None]]


def cholesky(stack: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factors, and which of them failed. Large matrices are faster one by one than in cuSOLVER's batches."""
    if len(stack) == 1 or stack.shape[1] <= 4096:
        lower, info = torch.linalg.cholesky_ex(stack)
    else:
        lower, info = map(torch.stack, zip(*map(torch.linalg.cholesky_ex, stack), strict=True))
    return lower, info != 0


def factorize(hessian: Tensor, order: Tensor, ridge: Tensor) -> tuple[Tensor, list[int]]:
    """The lower triangular L with `L'L = hessian + diag(ridge)`, in `order`, and the matrices for which that is not
    positive definite. Their L is the identity."""
    back = order.flip(1)
    damped = pick(hessian, back, back)
    diagonal(damped).add_(ridge.gather(1, back))
    lower, broken = cholesky(damped)
    del damped
    # A pivot that is only rounding noise would amplify the errors without bound.
    sound = (diagonal(lower).square() > 1e-6 * diagonal(hessian).gather(1, back)).all(1) & ~broken
    if failed := [matrix for matrix, good in enumerate(sound.tolist()) if not good]:
        lower[failed] = torch.eye(order.shape[1], device=order.device)
    return lower.mT.flip(1, 2).contiguous(), failed


def damped_root(
    hessian: Tensor, order: Tensor, damping: float, shrinks: bool
) -> tuple[Tensor, dict[int, str], list[int], Tensor]:
    """`factorize`, with more damping where that is needed. Also gives a word on each such matrix, those for which no
    damping helped, and the damped diagonal."""
    energy = diagonal(hessian)
    mean, own = energy.mean(1, keepdim=True), SHRINKAGE * shrinks * energy
    ridge = damping * mean + own
    root, failed = factorize(hessian, order, ridge)
    fallbacks: dict[int, str] = {}
    for more in (more for more in RETRY_DAMPING if more > damping and failed):
        fallbacks |= dict.fromkeys(failed, f"damping raised to {more}")
        ridge[failed] = (more * mean + own)[failed]
        root[failed], still = factorize(hessian[failed], order[failed], ridge[failed])
        failed = [failed[place] for place in still]
    return root, fallbacks, failed, energy + ridge


def between_blocks(root: Tensor, size: int) -> Tensor:
    """How far a block's best values move for each error in the blocks before it. Uses up `root`."""
    for start in range(size, root.shape[1], size):
        band = root[:, start : start + size]
        band[..., :start] = torch.linalg.solve_triangular(
            band[..., start : start + size], band[..., :start], upper=False
        )
    return root


def sweep_columns(
    columns: Tensor, feedback: Tensor, group: Tensor, scales: Tensor, zeros: Tensor | None, grid: Grid
) -> Tensor:
    """Codes `[B, K, N]` for contiguous `columns [B, K, N]`, which turn into their errors block by block."""
    sweep = kernels.on(columns.device).sweep
    scales, zeros = scales.mT.contiguous(), None if zeros is None else zeros.mT.contiguous()
    codes = torch.empty_like(columns, dtype=grid.levels.dtype)
    with tensor_cores():
        for start in range(0, columns.shape[1], BLOCK):
            block = slice(start, start + BLOCK)
            carry = feedback[:, block, :start] @ columns[:, :start]
            sweep(
                columns[:, block], carry, feedback[:, block, block], group[:, block], scales, zeros, codes[:, block],
                grid.levels,
            )  # fmt: skip
    return codes
