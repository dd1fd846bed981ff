"""A quantized matrix as the inference kernels hold it, whatever format it came in."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.grids import Grid, Quantized
from quantkit.levels import FP8, from_e2m1, to_e2m1, widened

CHUNK = 128  # columns


@dataclass(frozen=True)
class Layout:
    grid: Grid
    rows: int  # of each matrix
    columns: int
    count: int = 1  # a stack of matrices is held as one tall one

    @property
    def run(self) -> int:
        """The columns that share a scale and a zero point."""
        return self.columns // self.grid.groups(self.columns)


class Matrix(NamedTuple):
    """`W = (codes - zeros) * scales * gains`, of N rows in all.

    Codes of 8 bits are int8 `[N, K]`, with K padded to 16s, which torch's own kernels take too. Narrower ones are int32
    `[chunks, N, 4 * bits]`: for each of the planes of 4, 2 and 1 bits that make up `bits`, highest bits first,
    `4 * width` words. Each half of word `4 * i + t` has `16 / width` slots, and slot s of half h is column
    `8 * (i * slots + s) + 2 * t + h`. A shift and a mask then give a thread two numbers where a tensor core wants them.
    """

    layout: Layout
    codes: Tensor
    scales: Tensor | None  # [G, N], or None if G is 1. uint8 holds exponents or, beside `gains`, E4M3
    zeros: Tensor | None  # int8 [G, N]
    gains: Tensor | None  # float32 [N]


def _planes(bits: int) -> list[tuple[int, int, int]]:
    """Each one's width, its lowest bit in a code, and its first word."""
    return [(width, bits % width, 4 * (bits - bits % (2 * width))) for width in (4, 2, 1) if bits & width]


def _to_planes(values: Tensor, bits: int) -> Tensor:
    """From uint8 `[N, K]`."""
    values, words = pad(values, (0, -values.shape[1] % CHUNK)), []
    for width, lowest, _ in _planes(bits):
        fields = (values >> lowest & (1 << width) - 1).view(len(values), -1, width, 2, 8 // width, 8)
        packed = fields[..., 0, :].clone()
        for slot in range(1, 8 // width):
            packed |= fields[..., slot, :] << slot * width
        words.append(packed.mT.flatten(2))
    return torch.cat(words, 2).transpose(0, 1).contiguous().view(torch.int32)


def _from_planes(words: Tensor, bits: int) -> Tensor:
    values = torch.zeros(words.shape[1], len(words) * CHUNK, dtype=torch.uint8, device=words.device)
    for width, lowest, first in _planes(bits):
        packed = words.view(torch.uint8)[..., 4 * first :][..., : 16 * width].transpose(0, 1)
        packed = packed.unflatten(2, (width, 8, 2)).mT.contiguous()
        fields = values.view(len(values), -1, width, 2, 8 // width, 8)
        for slot in range(8 // width):
            fields[..., slot, :] |= (packed >> slot * width & (1 << width) - 1) << lowest
    return values


def pack(weight: Quantized, layout: Layout) -> Matrix:
    grid, codes = layout.grid, weight.codes
    if grid.bits == 8:
        codes = pad(codes.view(torch.int8), (0, -layout.columns % 16)).contiguous()
    else:
        codes = _to_planes(to_e2m1(codes) if grid.floating else (codes + (1 << grid.bits - 1)).byte(), grid.bits)
    scales, gains = weight.scales.T, None if weight.units is None else weight.units.float().flatten()
    zeros = weight.zeros.T.contiguous() if weight.zeros is not None and weight.zeros.any() else None
    if len(scales) == 1:
        return Matrix(layout, codes, None, zeros, (scales[0].float() * (1 if gains is None else gains)).contiguous())
    if gains is not None:
        scales = scales.to(FP8).view(torch.uint8)
    elif grid.scale_format == "ue8m0" and grid.block_rows == 1:
        scales = (scales.float().view(torch.int32) >> 23).byte()
    elif grid.is_fp8 and grid.block_rows != 1:
        scales = scales.float()
    return Matrix(layout, codes, scales.contiguous(), zeros, gains)


def unpack(matrix: Matrix, rows: Tensor | slice) -> Quantized:
    """Some rows of what `pack` was given."""
    codes, grid, columns = matrix.codes[..., rows, :], matrix.layout.grid, matrix.layout.columns
    if grid.bits == 8:
        codes = codes[:, :columns].view(grid.levels.dtype)
    else:
        codes = _from_planes(codes, grid.bits)[:, :columns]
        codes = from_e2m1(codes) if grid.floating else codes.view(torch.int8) - (1 << grid.bits - 1)
    zeros = None if matrix.zeros is None else matrix.zeros[:, rows].T
    gains = None if matrix.gains is None else matrix.gains[rows, None]
    if matrix.scales is None:
        assert gains is not None
        return Quantized(codes, gains, zeros)
    scales = matrix.scales[:, rows].T.contiguous()
    if scales.dtype == torch.uint8:
        scales = (scales.int() << 23).view(torch.float32) if gains is None else widened(scales.view(FP8))
    return Quantized(codes, scales, zeros, gains)
