"""ParoQuant's transform of a Linear's inputs: a scale for each channel, then rounds of rotations of pairs."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor


@dataclass(frozen=True)
class Turns:
    """Of one Linear, or of a stack. With M for its `matrices`, the codes Q stand for `Q M' diag(scales)`."""

    pairs: Tensor  # int16 [..., rounds, K]. Entries 2i and 2i + 1 are two channels, counted within their group
    angles: Tensor  # [..., rounds, K / 2]
    scales: Tensor  # [..., 1, K]
    size: int  # of a group

    @staticmethod
    def stack(parts: list["Turns"]) -> "Turns":
        fields = zip(*((part.pairs, part.angles, part.scales) for part in parts), strict=True)
        pairs, angles, scales = map(torch.stack, fields)
        return Turns(pairs, angles, scales, parts[0].size)

    def __getitem__(self, matrices: int | slice) -> "Turns":
        return replace(self, pairs=self.pairs[matrices], angles=self.angles[matrices], scales=self.scales[matrices])

    @cached_property
    def matrices(self) -> Tensor:
        """`[..., G, size, size]`: what all the rounds multiply each group of the inputs by."""
        first, second = self.pairs.long().unflatten(-1, (-1, self.size // 2, 2)).unbind(-1)
        angles = self.angles.float().reshape(first.shape)
        cos, sin = angles.cos(), angles.sin()
        places = torch.cat([first, second, second, first], -1) * self.size + torch.cat([first, second] * 2, -1)
        empty = angles.new_zeros(*first.shape[:-1], self.size**2)
        rounds = empty.scatter(-1, places, torch.cat([cos, cos, sin, -sin], -1)).unflatten(-1, (self.size, self.size))
        return reduce(torch.matmul, rounds.unbind(-4))

    def applied(self, weight: Tensor) -> Tensor:
        """What the codes must be near, for a float32 weight."""
        return by_group(weight / self.scales, self.matrices)

    def undone(self, decoded: Tensor) -> Tensor:
        """The inverse of `applied`."""
        return by_group(decoded, self.matrices.mT) * self.scales


def by_group(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each group of the columns of `rows [..., N, K]`, times its own of `matrices [..., G, size, size]`."""
    return (rows.unflatten(-1, matrices.shape[-3:-1]).transpose(-3, -2) @ matrices).transpose(-3, -2).flatten(-2)
