"""Which numbers a quantized weight can hold."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# The smallest share of a group's range that the scale search keeps: coarser grids gain from more clipping.
_MOST_CLIPPED = {2: 0.25, 3: 0.45, 4: 0.6, 5: 0.7, 6: 0.8, 7: 0.85, 8: 0.9}


@dataclass(frozen=True)
class Quantized:
    """`W = (codes - zeros) * scales`, with one scale for each run of K / G adjacent columns."""

    codes: Tensor  # int8 [..., N, K]
    scales: Tensor  # [..., N, G], in the type that is stored
    zeros: Tensor | None = None  # int8 [..., N, G]

    def dequantize(self) -> Tensor:
        codes = self.codes.unflatten(-1, (self.scales.shape[-1], -1))
        if self.zeros is not None:
            codes = codes - self.zeros.float()[..., None]
        return (codes * self.scales.float()[..., None]).flatten(-2)

    def __getitem__(self, index: Any) -> "Quantized":
        """Some matrices of a stack, or some rows."""
        return Quantized(self.codes[index], self.scales[index], None if self.zeros is None else self.zeros[index])

    def __setitem__(self, index: Any, part: "Quantized") -> None:
        self.codes[index], self.scales[index] = part.codes, part.scales
        if self.zeros is not None and part.zeros is not None:
            self.zeros[index] = part.zeros

    @staticmethod
    def join_rows(parts: list["Quantized"]) -> "Quantized":
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes, scales = torch.cat([part.codes for part in parts], -2), torch.cat([part.scales for part in parts], -2)
        return Quantized(codes, scales, torch.cat(zeros, -2) if zeros else None)

    def with_scales(self, scales: Tensor) -> "Quantized":
        return replace(self, scales=scales)


@dataclass(frozen=True)
class IntGrid:
    """Integers from `low` to `high`, times a scale of type `dtype`."""

    bits: int
    group_size: int | None  # None: one group for each output channel
    symmetric: bool = True
    signed_scales: bool = True
    dtype: torch.dtype = torch.bfloat16

    def settings(self) -> dict[str, Any]:
        """As a recipe would say it."""
        return {"bits": self.bits, "group_size": self.group_size or -1, "symmetric": self.symmetric}

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def high(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def groups(self, columns: int) -> int:
        return columns // (self.group_size or columns)

    def search_ratios(self) -> list[float]:
        """Twenty shares of a group's range to try. 1, which clips nothing, comes first and wins ties."""
        step = (1 - _MOST_CLIPPED[self.bits]) / 15
        return [1 + step * i for i in sorted(range(-15, 5), key=abs)]

    def candidates(self, weight: Tensor, ratios: list[float] | Tensor) -> tuple[Tensor, Tensor | None]:
        """Scales and zero points `[len(ratios), ..., N, G]` that cover those shares of each group's range.

        Scales are float32 but already rounded to the stored type, and never 0.
        """
        least, most = weight.unflatten(-1, (self.groups(weight.shape[-1]), -1)).aminmax(dim=-1)
        least, most = least.clamp(max=0), most.clamp(min=0)
        if not self.symmetric:
            full = (most - least) / (self.high - self.low)
        elif self.signed_scales:
            # The value of largest size lands on the lowest code, which has no positive counterpart.
            full = torch.where(most > -least, most, least) / self.low
        else:
            full = torch.maximum(most / self.high, least / self.low)
        ratio = torch.as_tensor(ratios, device=weight.device).view(-1, *[1] * weight.ndim)
        limits = torch.finfo(self.dtype)
        smallest = max(limits.tiny * limits.eps, 2.0**-100)
        scales = (ratio * full.abs()).clamp_(smallest, limits.max).to(self.dtype).float()
        if self.symmetric:
            return scales.mul_(torch.where(full < 0, -1.0, 1.0)), None
        centre = ratio * (least + most) / 2
        return scales, (-0.5 - centre / scales).round_().clamp_(self.low, self.high)

    def round(self, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """The nearest codes, as int8."""
        zeros = None if zeros is None else zeros[..., None]
        levels = self.levels(weight.unflatten(-1, (scales.shape[-1], -1)), scales[..., None], zeros)
        return (levels if zeros is None else levels.add_(zeros)).to(torch.int8).flatten(-2)

    def levels(self, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """The nearest `code - zero`, in float32. The arguments are broadcast."""
        levels = (weight / scales).round_()
        if zeros is None:
            return levels.clamp_(self.low, self.high)
        return levels.clamp_(self.low - zeros, self.high - zeros)

    def store(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Quantized:
        return Quantized(codes, scales.to(self.dtype), None if zeros is None else zeros.to(torch.int8))


def count_schemes(grids: Iterable[IntGrid]) -> list[dict[str, Any]]:
    """Each distinct grid's settings and how many Linears have it, the commonest first."""
    return [grid.settings() | {"linears": count} for grid, count in Counter(grids).most_common()]
