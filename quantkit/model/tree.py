"""The module tree: what to quantize in a layer, in which order, and where a channel factor can be folded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Absorber:
    """An earlier module whose output channels scale the columns of an input, one to one or one to `repeat`.

    Its channels come in runs of `run`, `stride` apart from `start` on; each run feeds `repeat` runs of columns
    (query heads that share a value head).
    """

    module: str
    kind: Literal["norm", "1+norm", "rows"]
    run: int
    start: int = 0
    stride: int = 0
    repeat: int = 1

    def channels(self, columns: int, device: torch.device) -> Tensor:
        """The module's output channels that are involved."""
        index = torch.arange(columns // self.repeat, device=device)
        return self.start + index // self.run * self.stride + index % self.run

    def spread(self, factors: Tensor) -> Tensor:
        """From a factor for each of `channels` to one for each column."""
        return factors.unflatten(-1, (-1, self.run)).repeat_interleave(self.repeat, -2).flatten(-2)

    def gathered(self, factors: Tensor) -> Tensor:
        """The inverse of `spread`."""
        return factors.unflatten(-1, (-1, self.repeat, self.run))[..., 0, :].flatten(-2)

    @property
    def offset(self) -> float:
        """What a norm adds to its weight before it multiplies."""
        return 1.0 if self.kind == "1+norm" else 0.0


@dataclass(frozen=True)
class InputGroup:
    """Linears that read the same tensor. They share a Hessian and are solved as one matrix."""

    columns: int
    linears: dict[str, int]  # name within the layer: rows
    absorber: Absorber | None = None  # groups that read the same norm have the same one
    riders: tuple[str, ...] = ()  # dense matrices that read it too, such as a router, and are scaled along
    # For experts, whose one entry in `linears` is a stack of matrices:
    experts: int = 0
    second: "InputGroup | None" = None  # their second projection, which is solved along with the first

    @property
    def first(self) -> str:
        """The Linear that the forward reaches first, which also names the group."""
        return next(iter(self.linears))

    @property
    def inlet(self) -> str:
        """The module that is called with the input of all tokens."""
        return self.first.rpartition(".")[0] if self.experts else self.first

    @property
    def rows(self) -> int:
        return sum(self.linears.values())


@dataclass(frozen=True)
class LayerTree:
    groups: tuple[InputGroup, ...]  # in the order that the forward reaches them
    dense: dict[str, str]  # matrices left as they are: why
    writers: dict[str, float]  # modules whose outputs the layer adds to its input, the residual stream: by what gain
    joined: tuple[tuple[str, ...], ...] = ()  # the Linears that engines join, once rules may have parted their groups

    @property
    def every_group(self) -> list[InputGroup]:
        return with_seconds(self.groups)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {name: (rows, group.columns) for group in self.every_group for name, rows in group.linears.items()}


def with_seconds(groups: Iterable[InputGroup]) -> list[InputGroup]:
    return [each for group in groups for each in (group, group.second) if each]
