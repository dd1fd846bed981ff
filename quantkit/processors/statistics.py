"""What is measured of a Linear's inputs, and the error that a quantized weight makes on them."""

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.hardware import tensor_cores

EXPERT_DAMPING = 3.0  # times the median of the diagonal, for an expert with a token for each column or fewer


class Hessian:
    """For each of `count` matrices, the running sum `X'X` over its tokens."""

    def __init__(self, width: int, device: torch.device, count: int = 1) -> None:
        self._lower = torch.zeros(count, width, width, dtype=torch.float32, device=device)

    def add(self, x: Tensor, matrix: int = 0) -> None:
        kernels.on(x.device).add_gram(self._lower[matrix], x)

    def finish(self) -> Tensor:
        hessian = self._lower.tril_()
        return hessian.add_(hessian.tril(-1).mT)


def sample_step(tokens: int, wanted: int = 2048) -> int:
    """To take about `wanted` of the tokens. It is odd, so that it does not keep to a few positions in the rows."""
    return tokens // wanted | 1


def diagonal(stack: Tensor) -> Tensor:
    return stack.diagonal(dim1=-2, dim2=-1)


def median(values: Tensor) -> Tensor:
    """Of each row, as a column."""
    return values.median(1, keepdim=True).values


def temper(hessian: Tensor, tokens: int) -> Tensor:
    """With far fewer tokens than columns, the correlations between columns are mostly chance, so they are shrunk."""
    kept = min(2 * tokens / hessian.shape[-1], 1.0)
    return hessian if kept == 1 else (hessian * kept).diagonal_scatter(diagonal(hessian), 0, -2, -1)


def steady(hessian: Tensor, tokens: Tensor) -> Tensor:
    """The Hessians of experts with `tokens [B]` each, damped more the fewer those are.

    An expert meets a narrow part of the calibration text, and other text sends it other tokens.
    """
    shares = (EXPERT_DAMPING * hessian.shape[-1] / tokens[:, None]).clamp_(max=EXPERT_DAMPING)
    return hessian.diagonal_scatter(diagonal(hessian) + shares * median(diagonal(hessian)), 0, -2, -1)


def energy(matrix: Tensor, hessian: Tensor | None) -> Tensor:
    """For each row m, `|X m|^2`, or `|m|^2` without a Hessian."""
    if hessian is None:
        return torch.linalg.vector_norm(matrix, dim=-1).square_()
    with tensor_cores():
        return (matrix @ hessian).mul_(matrix).sum(-1)
