"""EoRA (Liu et al., 2024): the matrix of low rank that takes most from the error `trace(E H E')` of a weight.

That is `U U' E`, with U the leading eigenvectors of `E H E'`, so H is neither factorized nor inverted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.hardware import tensor_cores
from quantkit.processors.statistics import diagonal

ITERATIONS = 8  # error feedback leaves a flat spectrum, in which a subspace settles slowly
SPARE = 32  # vectors beyond the rank, at least


class LowRank(NamedTuple):
    up: Tensor  # [N, rank]
    down: Tensor  # [rank, K]

    def product(self) -> Tensor:
        return self.up @ self.down


def eora(error: Tensor, hessian: Tensor, rank: int, damping: float) -> LowRank:
    """For float32 `error [N, K]`. The rank is lower if the matrix's is."""
    mean, size = diagonal(hessian).mean().clamp(min=1e-30), error.abs().max().clamp(min=1e-30)
    scaled, width = error / size, min(rank + max(rank, SPARE), *error.shape)

    def weighted(columns: Tensor) -> Tensor:
        return (hessian @ columns).div_(mean).add_(columns, alpha=damping)

    inputs = torch.randn(error.shape[1], width, generator=torch.Generator().manual_seed(0)).to(error.device)
    with tensor_cores():
        for _ in range(ITERATIONS):
            basis = torch.linalg.qr(scaled @ weighted(inputs)).Q
            inputs = scaled.T @ basis
        leading = torch.linalg.eigh((inputs.T @ weighted(inputs)).double().cpu()).eigenvectors.flip(1)[:, :rank]
    up = basis @ leading.to(basis)
    return LowRank(up, up.T @ error)
