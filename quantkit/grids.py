"""Which numbers a quantized weight, input or cache can hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Literal

import torch
from torch import Tensor

from quantkit.levels import E2M1, E4M3, NF4, Levels, widened

# The smallest share of a group's range that the scale search keeps: coarser grids gain from more clipping.
_MOST_CLIPPED = {2: 0.25, 3: 0.45, 4: 0.6, 5: 0.7, 6: 0.8, 7: 0.85, 8: 0.9}
_UNIT_HEADROOM = 4.0  # for scales that the search widens, and for channel factors that are folded into them


@dataclass(frozen=True)
class Quantized:
    """`W = (codes - zeros) * scales * units`, with one scale for each run of K / G adjacent columns.

    A scale that several rows share is repeated in each.
    """

    codes: Tensor  # [..., N, K]
    scales: Tensor  # [..., N, G]
    zeros: Tensor | None = None  # int8 [..., N, G], or float32 on a grid with `offsets`
    units: Tensor | None = None  # [..., N, 1]: NVFP4's scale for the whole matrix

    def dequantize(self) -> Tensor:
        values = widened(self.codes).unflatten(-1, (self.scales.shape[-1], -1))
        if self.zeros is not None:
            values -= self.zeros[..., None]
        scales = self.scales if self.units is None else self.scales * self.units
        return values.mul_(scales.float()[..., None]).flatten(-2)

    @staticmethod
    def combine(change: Callable[..., Tensor], *parts: "Quantized") -> "Quantized":
        """`change`, applied to the parts' codes, then to their scales, and so on."""
        fields: Any = zip(*(vars(part).values() for part in parts), strict=True)
        changed: list[Any] = [None if tensors[0] is None else change(*tensors) for tensors in fields]
        return Quantized(*changed)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Quantized":
        """Some matrices of a stack, or some rows."""
        return self.combine(lambda tensor: tensor[index], self)

    def __setitem__(self, index: Any, part: "Quantized") -> None:
        self.combine(lambda whole, new: whole.__setitem__(index, new.to(whole.dtype)), self, part)

    def empty_stack(self, count: int, rows: int) -> "Quantized":
        """Room for `count` matrices with the columns and types of this one."""
        return self.combine(lambda like: like.new_empty(count, rows, like.shape[1]), self)

    @staticmethod
    def join_rows(parts: list["Quantized"]) -> "Quantized":
        return Quantized.combine(lambda *tensors: torch.cat(tensors, -2), *parts)


@dataclass(frozen=True)
class Grid:
    """Integers or small floats, times a scale for each tile of a matrix. The rows of an input are its tokens."""

    bits: int
    group_size: int | None  # the columns that share a scale; None for all
    symmetric: bool = True
    signed_scales: bool = False
    dtype: torch.dtype = torch.bfloat16  # holds the scales
    floating: bool = False
    block_rows: int | None = 1  # the rows that share a scale; None for all
    # A scale is any value of `dtype`, one that float16 holds as well, a power of two, or E4M3 times a unit.
    scale_format: Literal["float", "half", "ue8m0", "e4m3"] = "float"
    shuffled: bool = False  # a group's columns are not adjacent. Only other tools make these
    inputs: "Grid | None" = None  # what an engine rounds the Linear's inputs to
    static: bool = False  # of inputs: their scale, or their unit, is calibrated and stored
    codebook: str | None = None  # of a trellis, which has no levels or groups
    half_bit: bool = False  # every other symbol of the trellis has one more bit. Only other tools make these
    name: str | None = None  # of a grid that only one format holds: nf4, or a type of GGUF's
    # Scales are whole multiples of a float16 that `span` groups share, or the whole row. The largest is this many.
    multiples: int = 0
    span: int | None = None
    rounds: int = 0  # of the pairwise rotations that the inputs pass through first
    balanced_levels: bool = False  # the lowest integer, which has no positive counterpart, is not used

    @property
    def offsets(self) -> bool:
        """Whether a group stores the weight of its lowest code, so that its zero point is any real number."""
        return bool(self.name) and not self.symmetric

    @property
    def rate(self) -> float:
        return self.bits + 0.5 if self.half_bit else self.bits

    @property
    def levels(self) -> Levels:
        if self.floating:
            return E4M3 if self.bits == 8 else E2M1
        if self.name == "nf4":
            return NF4
        return Levels(self.balanced_levels - 2.0 ** (self.bits - 1), 2.0 ** (self.bits - 1) - 1)

    @property
    def is_fp8(self) -> bool:
        return self.floating and self.bits == 8

    @property
    def is_weight_only_int(self) -> bool:
        return not (self.floating or self.inputs or self.codebook or self.name or self.rounds)

    @property
    def has_free_scales(self) -> bool:
        """Whether each group of each row can choose its own, whatever the others have."""
        return self.block_rows == 1 and not self.multiples

    @property
    def has_static_inputs(self) -> bool:
        return self.inputs is not None and self.inputs.static

    def groups(self, columns: int) -> int:
        """G of a `Quantized`. Where the last group is ragged, all are cut into equal runs that repeat their scale."""
        return columns // gcd(columns, self.group_size or columns)

    def tiles(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales without their repeats."""
        return -(-rows // (self.block_rows or rows)), -(-columns // (self.group_size or columns))

    def runs(self, columns: int) -> int:
        """How many of those runs make a whole group."""
        return (self.group_size or columns) * self.groups(columns) // columns

    def spread(self, tiles: Tensor, rows: int, columns: int) -> Tensor:
        """From a number for each tile to `[..., N, G]`."""
        wide = tiles.repeat_interleave(self.runs(columns), -1)[..., : self.groups(columns)]
        return wide.repeat_interleave(self.block_rows or rows, -2)[..., :rows, :]

    def gathered(self, spread: Tensor, columns: int) -> Tensor:
        """The inverse of `spread`."""
        return spread[..., :: self.block_rows or spread.shape[-2], :: self.runs(columns)]

    def search_ratios(self) -> list[float]:
        """The shares of a group's range to try. 1, which clips nothing, comes first and wins ties."""
        if self.scale_format == "e4m3":  # a wider range moves the peak to a level whose neighbours are closer
            return [1.06**i for i in sorted(range(-5, 11), key=abs)]
        if self.floating:  # a float's steps follow its size whatever the scale, so only clipping can gain
            return [1.0, 0.5] if self.scale_format == "ue8m0" and self.block_rows == 1 else [1.0]
        step = (1 - _MOST_CLIPPED[self.bits]) / 15
        return [1 + step * i for i in sorted(range(-15, 5), key=abs)]

    def snap(self, scales: Tensor) -> Tensor:
        """Float32 scales `[..., G]` as they can be stored: finite, never 0, and if powers of two, rounded up."""
        if self.multiples:
            units, counts = self.factored(scales)
            return counts.abs().clamp_(min=1).copysign_(counts).mul_(units).flatten(-2)
        limits = torch.finfo(torch.float16 if self.scale_format == "half" else self.dtype)
        sizes = scales.abs().clamp_(max(limits.tiny * limits.eps, 2.0**-100), limits.max / 2)
        if self.scale_format == "e4m3":
            sizes = E4M3.nearest_(sizes.clamp_(min=2.0**-9))
        sizes = power_above(sizes) if self.scale_format == "ue8m0" else sizes.to(self.dtype)
        return (sizes.half() if self.scale_format == "half" else sizes).float().copysign_(scales)

    def factored(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Scales or offsets `[..., G]` as units `[..., G / span, 1]` and their multiples `[..., G / span, span]`.

        The largest multiple is always the same, so the products tell their factors, also after a row has been scaled.
        """
        runs = numbers.unflatten(-1, (-1, self.span or numbers.shape[-1]))
        peaks = runs.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
        units = (peaks / self.multiples).clamp_(2.0**-24, 2.0**15).half().float()
        return units, (runs / peaks).mul_(self.multiples).round_()

    def offsets_of(self, scales: Tensor, zeros: Tensor) -> Tensor:
        """How far below 0 each group's lowest code lies."""
        return (zeros - self.levels.low) * scales

    def zeros_of(self, scales: Tensor, offsets: Tensor) -> Tensor:
        """The inverse of `offsets_of`."""
        return offsets / scales + self.levels.low

    def snap_zeros(self, scales: Tensor, zeros: Tensor) -> Tensor:
        """Float32 zero points as they can be stored beside these scales."""
        if not self.offsets:
            return zeros.round().clamp_(*self.levels[:2])
        offsets = self.offsets_of(scales, zeros).clamp_(0, 2.0**15)
        return self.zeros_of(scales, offsets.half().float())

    def candidates(self, weight: Tensor, ratios: list[float] | Tensor) -> tuple[Tensor, Tensor | None]:
        """Float32 scales and zero points `[len(ratios), ..., N, G]` that cover those shares of each group's range."""
        low, high = self.levels[:2]
        grouped = weight.unflatten(-1, (self.groups(weight.shape[-1]), -1))
        least, most = grouped.amin(-1).float().clamp_(max=0), grouped.amax(-1).float().clamp_(min=0)
        if not self.symmetric:
            full = (most - least) / (high - low)
        elif self.signed_scales:
            # The value of largest size lands on the lowest code, which has no positive counterpart.
            full = torch.where(most > -least, most, least) / low
        else:
            full = torch.maximum(most / high, least / low)
        ratio = torch.as_tensor(ratios, device=weight.device).view(-1, *[1] * weight.ndim)
        scales = self.snap(ratio * (full + 0.0))  # the sum turns -0 into 0
        if self.symmetric:
            return scales, None
        centre = ratio * (least + most) / 2
        return scales, self.snap_zeros(scales, -0.5 - centre / scales)

    def in_units(self, weight: Tensor, solve: Callable[[Tensor], Quantized]) -> Quantized:
        """`solve(weight)`, for `[B, N, K]`. For E4M3 scales, each matrix is first brought into their range.

        The unit is a power of two, so formats that multiply by it and formats that divide agree to the last bit.
        """
        if self.scale_format != "e4m3":
            return solve(weight)
        peaks = torch.maximum(weight.amax((1, 2), keepdim=True), -weight.amin((1, 2), keepdim=True)).float()
        units = power_above((peaks * (_UNIT_HEADROOM / E4M3.high / self.levels.high)).clamp_(min=2.0**-60))
        return replace(solve(weight / units), units=units.repeat(1, weight.shape[1], 1))

    def store(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Quantized:
        return Quantized(codes, scales.to(self.dtype), zeros if zeros is None or self.offsets else zeros.to(torch.int8))


def power_above(sizes: Tensor) -> Tensor:
    """Positive float32 numbers, rounded up to powers of two."""
    return ((sizes.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
