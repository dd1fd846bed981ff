"""A packed weight whose inputs pass through ParoQuant's transform."""

from torch import Tensor, nn

from quantkit.runtime.packed import Packed
from quantkit.turns import Turns, by_group


class PackedTurned(nn.Module):
    """Serves as a `Packed` of one matrix does. The scales and all the rounds are one small matrix for each group."""

    mixers: Tensor

    def __init__(self, inner: Packed, turns: Turns) -> None:
        super().__init__()
        self.inner = inner
        self.register_buffer("mixers", (turns.matrices * turns.scales.view(-1, turns.size, 1)).to(inner.like.dtype))

    @property
    def like(self) -> Tensor:
        return self.inner.like

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.inner(by_group(x.reshape(-1, x.shape[-1]), self.mixers).reshape(x.shape), bias)

    def dense(self) -> Tensor:
        return by_group(self.inner.dense(), self.mixers.mT)
