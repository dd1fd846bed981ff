"""Processors pick the codes for weights that share an input. Tensors in, codes out."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from quantkit.grids import IntGrid, Quantized


@dataclass(frozen=True)
class Treatment:
    method: str
    grid: IntGrid


@dataclass(frozen=True)
class Problem:
    """Make `|X (weight - Q)'|` small, with Q on the grid."""

    weight: Tensor  # [N, K]
    hessian: Tensor  # X'X
    grid: IntGrid
    damping: float
    # Given where the input has an absorber. It maps the wanted channel factors to ones that the absorber can hold.
    storable: Callable[[Tensor], Tensor] | None = None
    # What errors in the N outputs cost: a Hessian [N, N], or only its diagonal [N].
    outputs: Tensor | None = None


@dataclass(frozen=True)
class Solution:
    """`quantized` stands for `W * balance`: the module that makes the input must divide it by `balance`."""

    method: str  # the one that really chose the codes
    quantized: Quantized
    balance: Tensor | None = None
    fallback: str | None = None

    def weight(self) -> Tensor:
        """The approximation of `W`, in float32."""
        weight = self.quantized.dequantize()
        return weight if self.balance is None else weight.div_(self.balance)
