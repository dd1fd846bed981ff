"""The bytes of llama.cpp's blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit import ggml
from quantkit.formats.codec import Codec, Linear, Shape
from quantkit.model.shards import Entry

# Each block's fields in order, as their bytes. `d` and `m` are the float16 units of scales and of offsets, `s` holds
# their multiples, and `low` and `high` the bits of the codes up to the fourth and beyond it.
_FIELDS = {
    "q4_0": {"d": 2, "low": 16},
    "q5_0": {"d": 2, "high": 4, "low": 16},
    "q5_1": {"d": 2, "m": 2, "high": 4, "low": 16},
    "q8_0": {"d": 2, "codes": 32},
    "q4_k": {"d": 2, "m": 2, "s": 12, "low": 128},
    "q5_k": {"d": 2, "m": 2, "s": 12, "high": 32, "low": 128},
    "q6_k": {"low": 128, "high": 64, "s": 16, "d": 2},
}
# In `low` and in `high`, how far apart the weights are that share a byte.
_STRIDES = {"q4_k": (32, 0), "q5_k": (32, 32), "q6_k": (64, 32)}
_USUAL_STRIDES = 16, 1


def _squeezed(values: Tensor, bits: int, stride: int) -> Tensor:
    """Bytes that each hold `8 / bits` of the values, the first in its lowest bits."""
    first, *others = values.unflatten(-1, (-1, 8 // bits, stride)).unbind(-2)
    for slot, other in enumerate(others, 1):
        first = first | other << slot * bits
    return first.flatten(-2)


def _spread(packed: Tensor, bits: int, stride: int) -> Tensor:
    """The inverse of `_squeezed`."""
    packed = packed.unflatten(-1, (-1, stride))
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _bytes(numbers: Tensor) -> Tensor:
    return numbers.half().contiguous().view(torch.uint8)


def _numbers(pairs: Tensor) -> Tensor:
    return pairs.contiguous().view(torch.float16).float()


@dataclass(frozen=True)
class Blocks(Codec):
    """One tensor of bytes, with a row of blocks for each output."""

    @property
    def _fields(self) -> dict[str, int]:
        return _FIELDS[str(self.grid.name)]

    @property
    def _length(self) -> int:
        return ggml.block_length(self.grid)

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        rows, size = entry(self.codes).shape
        return rows, size // sum(self._fields.values()) * self._length

    def layout(self, shape: Shape) -> dict[str, Entry]:
        return {self.codes: Entry((shape[0], shape[1] // self._length * sum(self._fields.values())), torch.uint8)}

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        grid, weight, (low, high) = self.grid, linear.weight, _STRIDES.get(str(self.grid.name), _USUAL_STRIDES)
        codes, scales = weight.codes.unflatten(1, (-1, self._length)).view(torch.uint8), weight.scales.float()
        fields = {"codes": codes}
        if grid.bits < 8:
            codes = codes + (1 << grid.bits - 1)
            fields["low"] = _squeezed(codes & 15, 4, low)
        if "high" in self._fields:
            fields["high"] = _squeezed(codes >> 4, grid.bits - 4, high)
        units, counts = grid.factored(scales) if grid.multiples else (scales[..., None], None)
        fields["d"] = _bytes(units)
        if grid.offsets and counts is not None:
            units, steps = grid.factored(grid.offsets_of(scales, weight.zeros))
            early, late = torch.stack([counts, steps], -2).byte().split(4, -1)  # six bits each
            nibbles = _squeezed((late & 15).flatten(-2), 4, 4)
            fields |= {"m": _bytes(units), "s": torch.cat([(early | late >> 4 << 6).flatten(-2), nibbles], -1)}
        elif grid.offsets:
            fields["m"] = _bytes(-grid.offsets_of(scales, weight.zeros)[..., None])
        elif counts is not None:
            fields["s"] = counts.to(torch.int8).view(torch.uint8)
        return {self.codes: torch.cat([fields[name] for name in self._fields], -1).flatten(1)}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        grid, sizes, (low, high) = self.grid, self._fields, _STRIDES.get(str(self.grid.name), _USUAL_STRIDES)
        blocks = tensors[self.codes].unflatten(1, (-1, sum(sizes.values())))
        fields = dict(zip(sizes, blocks.split([*sizes.values()], -1), strict=True))
        codes = fields["codes"] if grid.bits == 8 else _spread(fields["low"], 4, low) - (1 << grid.bits - 1)
        if "high" in fields:
            codes = codes + (_spread(fields["high"], grid.bits - 4, high) << 4)
        scales, offsets = _numbers(fields["d"]), -_numbers(fields["m"]) if grid.offsets else None
        if offsets is not None and grid.multiples:
            early, nibbles = fields["s"].split([8, 4], -1)
            late = _spread(nibbles, 4, 4) | early >> 6 << 4
            counts, steps = torch.cat([each.unflatten(-1, (2, 4)) for each in (early & 63, late)], -1).unbind(-2)
            scales, offsets = scales * counts, -offsets * steps
        elif grid.multiples:
            scales = scales * fields["s"].view(torch.int8)
        scales = scales.flatten(1)
        zeros = None if offsets is None else grid.zeros_of(scales, offsets.flatten(1))
        return Linear(grid.store(codes.flatten(1).view(torch.int8), scales, zeros))
