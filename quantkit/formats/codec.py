"""Codecs: from the codes and scales of one Linear to named tensors, and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.grids import Grid, Quantized
from quantkit.kernels.twins import unpack
from quantkit.levels import FP8, from_e2m1, to_e2m1
from quantkit.model.shards import Entry
from quantkit.trellis import Trellis
from quantkit.turns import Turns

Shape = tuple[int, ...]  # rows and columns. A stack of matrices, which is only ever read, has more before them


@dataclass(frozen=True)
class Linear[Weight: (Quantized, Trellis)]:
    """All that a format stores of a Linear but its bias."""

    weight: Weight
    input_scale: Tensor | None = None  # it multiplies, however it is stored
    input_zero: Tensor | None = None
    groups: Tensor | None = None  # each column's, if they are shuffled
    turns: Turns | None = None

    def dequantize(self) -> Tensor:
        weight = self.weight
        if self.groups is not None and isinstance(weight, Quantized):
            zeros = None if weight.zeros is None else weight.zeros[:, self.groups]
            weight = replace(weight, scales=weight.scales[:, self.groups], zeros=zeros)
        return self.turns.undone(weight.dequantize()) if self.turns else weight.dequantize()


@dataclass(frozen=True)
class Codec(ABC):
    """Its text fields are the last parts of tensors' names."""

    grid: Grid
    codes: str = "weight"
    scale: str = "weight_scale"
    groups: str = "weight_g_idx"
    unit: str = "weight_global_scale"

    @abstractmethod
    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        """Of the weight, given a way to look up its tensors."""

    @abstractmethod
    def layout(self, shape: Shape) -> dict[str, Entry]:
        """The tensors that `encode` gives and `decode` takes."""

    @abstractmethod
    def encode(self, linear: Linear) -> dict[str, Tensor]: ...

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear: ...

    def inputs(self, tensors: Mapping[str, Entry]) -> tuple[Tensor | None, Tensor | None]:
        """The static scale and zero point of the inputs, without reading the weight."""
        return None, None

    def is_offset(self, tensors: Mapping[str, Entry], shape: Shape) -> bool:
        """Whether any zero point is off the middle of the codes."""
        return not self.grid.symmetric

    def is_shuffled(self, groups: Tensor) -> bool:
        return bool((groups != self._adjacent(len(groups), groups.device)).any())

    def _adjacent(self, columns: int, device: torch.device) -> Tensor:
        return torch.arange(columns, dtype=torch.int32, device=device) // (self.grid.group_size or columns)

    def _linear(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None) -> Linear:
        """From a scale and a zero point for each tile."""
        rows, columns = codes.shape[-2:]
        if groups is not None and self.is_shuffled(groups):
            return Linear(Quantized(codes, scales, zeros), groups=groups)
        zeros = None if zeros is None else self.grid.spread(zeros, rows, columns)
        return Linear(Quantized(codes, self.grid.spread(scales, rows, columns), zeros))

    def _tiles(self, linear: Linear, spread: Tensor) -> Tensor:
        """The inverse of `_linear`, for its scales or its zero points."""
        return spread if linear.groups is not None else self.grid.gathered(spread, linear.weight.codes.shape[1])


def pack(codes: Tensor, bits: int) -> Tensor:
    return kernels.on(codes.device).pack(codes, bits)


def _to_nibbles(codes: Tensor) -> Tensor:
    """E2M1, two to a byte."""
    return pack(to_e2m1(codes).view(torch.int8) - 8, 4).view(torch.uint8)


def _from_nibbles(packed: Tensor) -> Tensor:
    packed = packed.view(torch.uint8)
    return from_e2m1(torch.stack([packed & 15, packed >> 4], -1).flatten(-2))


@dataclass(frozen=True)
class Plain(Codec):
    """The weight as `[N, K]`, or two E2M1 codes to a byte, beside its scales. Formats differ in these fields."""

    zero: str = "weight_zero_point"
    input_scale: str = "input_scale"
    input_zero: str = "input_zero_point"
    scale_dtype: torch.dtype = torch.float32  # uint8 holds exponents
    scale_axes: str = "NG"  # each is N, G or 1
    scalar: Shape = ()
    divides: bool = False  # by the units of weights and inputs

    @property
    def _nibbles(self) -> bool:
        return self.grid.floating and self.grid.bits == 4

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        *rows, columns = entry(self.codes).shape
        return *rows, columns * (1 + self._nibbles)

    def layout(self, shape: Shape) -> dict[str, Entry]:
        grid, (*stack, rows, columns) = self.grid, shape
        sizes = dict(zip("NG1", (*grid.tiles(rows, columns), 1), strict=True))
        tiles = (*stack, *map(sizes.__getitem__, self.scale_axes))
        codes = Entry((*stack, rows, columns // 2), torch.uint8) if self._nibbles else Entry(shape, grid.levels.dtype)
        layout = {self.codes: codes, self.scale: Entry(tiles, FP8 if grid.scale_format == "e4m3" else self.scale_dtype)}
        if not grid.symmetric:
            layout[self.zero] = Entry(tiles, torch.int8)
        if grid.scale_format == "e4m3":
            layout[self.unit] = Entry(self.scalar, torch.float32)
        if grid.shuffled:
            layout[self.groups] = Entry((columns,), torch.int32)
        if grid.inputs and grid.inputs.static:
            layout[self.input_scale] = Entry((*stack, *self.scalar), torch.float32)
            if not grid.inputs.symmetric:
                layout[self.input_zero] = Entry(self.scalar, torch.int8)
        return layout

    def _inverted(self, unit: Tensor) -> Tensor:
        """In float64, so that twice gives the same float32."""
        return unit.double().reciprocal() if self.divides else unit

    def _write(self, codes: Tensor, zeros: Tensor | None) -> dict[str, Tensor | None]:
        return {self.codes: _to_nibbles(codes) if self._nibbles else codes, self.zero: zeros}

    def _read(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Tensor | None]:
        return _from_nibbles(tensors[self.codes]) if self._nibbles else tensors[self.codes], tensors.get(self.zero)

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        weight = linear.weight
        layout, scales = self.layout(weight.codes.shape), self._tiles(linear, weight.scales)
        tensors: dict[str, Any] = {
            **self._write(weight.codes, None if weight.zeros is None else self._tiles(linear, weight.zeros)),
            self.scale: scales.float().view(torch.int32) >> 23 if layout[self.scale].dtype == torch.uint8 else scales,
            self.unit: None if weight.units is None else self._inverted(weight.units[0]),
            self.input_scale: None if linear.input_scale is None else self._inverted(linear.input_scale),
            self.input_zero: linear.input_zero,
        }
        return {leaf: tensors[leaf].reshape(entry.shape).to(entry.dtype) for leaf, entry in layout.items()}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        tiles = (*shape[:-2], *self.grid.tiles(*shape[-2:]))
        (codes, zeros), scales = self._read(tensors, shape), tensors[self.scale].reshape(tiles)
        if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales = (scales.view(torch.uint8).int() << 23).view(torch.float32).clamp_(min=2.0**-127)
        zeros = None if zeros is None else zeros.reshape(tiles)
        linear = self._linear(codes, scales.to(self.grid.dtype), zeros, tensors.get(self.groups))
        if self.unit in tensors:
            units = self._inverted(tensors[self.unit]).reshape(1, 1).repeat(shape[0], 1)
            linear = replace(linear, weight=replace(linear.weight, units=units))
        scale = self._inverted(tensors[self.input_scale]) if self.input_scale in tensors else None
        return replace(linear, input_scale=scale, input_zero=tensors.get(self.input_zero))

    def inputs(self, tensors: Mapping[str, Entry]) -> tuple[Tensor | None, Tensor | None]:
        scale, zero = (
            tensors[leaf].read() if leaf in tensors else None for leaf in (self.input_scale, self.input_zero)
        )
        return None if scale is None else self._inverted(scale), zero


@dataclass(frozen=True)
class Packed(Plain):
    """Integers as streams of bits along each row, and their zero points as streams along each column."""

    codes: str = "weight_packed"
    size: str = "weight_shape"

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        return tuple(entry(self.size).read().flatten().tolist())

    def layout(self, shape: Shape) -> dict[str, Entry]:
        rows, columns = (-(-size * self.grid.bits // 32) for size in shape)
        layout = super().layout(shape) | {self.codes: Entry((shape[0], columns), torch.int32)}
        if self.zero in layout:
            layout[self.zero] = Entry((rows, self.grid.tiles(*shape)[1]), torch.int32)
        return layout | {self.size: Entry((2,), torch.int64)}

    def _write(self, codes: Tensor, zeros: Tensor | None) -> dict[str, Tensor | None]:
        zeros = None if zeros is None else pack(zeros.T.contiguous(), self.grid.bits).T
        return {self.codes: pack(codes, self.grid.bits), self.size: torch.tensor(codes.shape), self.zero: zeros}

    def _read(self, tensors: Mapping[str, Tensor], shape: Shape) -> tuple[Tensor, Tensor | None]:
        zeros = unpack(tensors[self.zero].T, self.grid.bits, shape[0]).T if self.zero in tensors else None
        return unpack(tensors[self.codes], self.grid.bits, shape[1]), zeros
