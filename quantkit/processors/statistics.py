"""What is measured of a Linear's inputs, and the error that a quantized weight makes on them."""

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.hardware import tensor_cores


class Hessian:
    """The running sum `X'X` over tokens."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, dtype=torch.float32, device=device)

    def add(self, x: Tensor) -> None:
        kernels.on(x.device).add_gram(self._lower, x)

    def finish(self) -> Tensor:
        hessian = self._lower.tril_()
        return hessian.add_(hessian.tril(-1).T)


def temper(hessian: Tensor, tokens: int) -> Tensor:
    """With far fewer tokens than columns, the correlations between columns are mostly chance, so they are shrunk."""
    kept = min(2 * tokens / len(hessian), 1.0)
    return hessian if kept == 1 else (hessian * kept).diagonal_scatter(hessian.diagonal())


def energy(matrix: Tensor, hessian: Tensor | None) -> Tensor:
    """`|X M'|^2` as a scalar tensor, or `|M|^2` without a Hessian."""
    with tensor_cores():
        return torch.dot((matrix if hessian is None else matrix @ hessian).flatten(), matrix.flatten())


def relative_error(weight: Tensor, approximation: Tensor, hessian: Tensor | None = None) -> Tensor:
    weight = weight.float()
    return (energy(weight - approximation, hessian).clamp(min=0) / energy(weight, hessian).clamp(min=1e-30)).sqrt()
