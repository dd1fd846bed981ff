"""Processors pick the codes for weights that share an input. Tensors in, codes out.

Every tensor's first axis runs over B matrices that are solved side by side: many experts, or one Linear.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from quantkit.grids import Grid, Quantized
from quantkit.ranks import ALONE, Ranks
from quantkit.trellis import Trellises
from quantkit.turns import Turns

ROUNDED = "rounded to nearest: the Hessian has no factorization"


@dataclass(frozen=True)
class Treatment:
    method: str
    grid: Grid

    @property
    def rounds_to_nearest(self) -> bool:
        return self.method in ("rtn", "fp8")


@dataclass(frozen=True)
class Problem:
    """Make `|X (weight - Q)'|` small, with Q on the grid."""

    weight: Tensor  # [B, N, K]
    hessian: Tensor  # X'X, [B, K, K]
    grid: Grid
    damping: float
    # Given where the input has an absorber. It maps the wanted channel factors to ones that the absorber can hold.
    storable: Callable[[Tensor], Tensor] | None = None
    # What errors in the N outputs cost: a Hessian [N, N], or only its diagonal [N]. All matrices share it.
    outputs: Tensor | None = None
    tokens: Tensor | None = None  # some rows of X, [B, T, K], if inputs are rounded too
    linears: Sequence[slice] = (slice(None),)  # the rows of each Linear on disk
    ranks: Ranks = ALONE  # that have the same problem

    def by_rows(self, solve: Callable[[Tensor], Quantized], weight: Tensor) -> Quantized:
        """`solve(weight)`, with the rows shared out among the ranks unless they have scales in common."""
        ranks = self.ranks if self.grid.block_rows == 1 else ALONE
        return Quantized.combine(lambda part: ranks.joined(part, 1, weight.shape[1]), solve(ranks.piece(weight, 1)))


@dataclass(frozen=True)
class Solution[Codes: (Quantized, Trellises)]:
    """`quantized` stands for `W * balance`: the module that makes the input must divide it by `balance`."""

    quantized: Codes
    balance: Tensor | None = None  # [B, K]
    fallbacks: dict[int, str] = field(default_factory=dict)  # for the matrices that needed one
    turns: Turns | None = None  # that the inputs pass through first

    def weight(self, index: int | slice = slice(None)) -> Tensor:
        """The approximation of `W`, in float32."""
        weight = self.quantized[index].dequantize()
        weight = self.turns[index].undone(weight) if self.turns else weight
        return weight if self.balance is None else weight.div_(self.balance[index].unsqueeze(-2))
