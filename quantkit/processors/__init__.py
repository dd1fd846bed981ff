"""Processors pick the codes for weights that share an input. Tensors in, codes out."""

from dataclasses import dataclass

from torch import Tensor

from quantkit.grids import Quantized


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
