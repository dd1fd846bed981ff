"""torch's int4 and int8 kernels for CPUs, which are fast only with bfloat16 inputs.

The int4 kernel has a layout of its own, and computes `(nibble - 8) * scale + offset`. Codes of more bits are the sum of
two such terms. In that form a `Matrix` has codes `[terms, N, K / 2]` and scales `[terms, G, N, 2]`.
"""

from functools import cache, reduce
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.grids import Quantized
from quantkit.kernels.inference.matrix import Layout, Matrix

_BLOCK = 64  # rows. The layout repeats after as many, whatever the CPU


def _is_int8(layout: Layout) -> bool:
    return layout.grid.bits == 8 and not layout.grid.floating and layout.run == layout.columns


def suits(weight: Quantized, layout: Layout) -> bool:
    """Whether to `pack` it."""
    fits = not layout.grid.floating and layout.run % 32 == 0 and (layout.count == 1 or layout.rows % _BLOCK == 0)
    return fits and weight.codes.is_cpu and not (_is_int8(layout) and layout.grid.symmetric)


def is_packed(matrix: Matrix) -> bool:
    return matrix.codes.dtype == torch.uint8


def _group(layout: Layout) -> int:
    return gcd(layout.run, 256)


def _interleaved(nibbles: Tensor) -> Tensor:
    pieces = (pad(piece.int(), (0, 0, 0, -len(piece) % _BLOCK)) for piece in nibbles.split(16 * _BLOCK))
    return torch.cat([torch._convert_weight_to_int4pack_for_cpu(piece, 1) for piece in pieces])


def pack(weight: Quantized, layout: Layout) -> Matrix:
    codes, scales, zeros = (
        weight.codes,
        weight.scales.T.bfloat16(),
        0 if weight.zeros is None else weight.zeros.T.float(),
    )
    terms = [(codes + 8, scales, scales * -zeros)]
    if layout.grid.bits > 4:
        terms = [(codes & 15, scales, scales * (8 - zeros)), ((codes >> 4) + 8, scales * 16, scales * 0)]
    pairs = torch.stack([torch.stack([scale, offset.bfloat16()], -1) for _, scale, offset in terms])
    pairs = pad(pairs.repeat_interleave(layout.run // _group(layout), 1), (0, 0, 0, -len(codes) % _BLOCK))
    words = torch.stack([_interleaved(nibbles) for nibbles, *_ in terms])
    return Matrix(
        layout, words, pairs.contiguous(), None if weight.zeros is None else weight.zeros.T.contiguous(), None
    )


@cache
def _places(columns: int) -> tuple[Tensor, Tensor]:
    """The byte and the shift of each weight `[_BLOCK, K]` of a block. Found by packing, since they vary by CPU."""
    numbers = torch.arange(_BLOCK * columns).view(_BLOCK, columns)
    held = torch.zeros(_BLOCK * columns, dtype=torch.int64)
    for shift in range(0, numbers.numel().bit_length(), 4):
        packed = _interleaved(numbers >> shift & 15).flatten().long()
        held |= torch.stack([packed & 15, packed >> 4], 1).flatten() << shift
    places = held.argsort().view_as(numbers)
    return places // 2, (places % 2 * 4).byte()


def unpack(matrix: Matrix, rows: Tensor | slice) -> Quantized:
    layout, pairs = matrix.layout, matrix.scales
    assert pairs is not None
    rows = torch.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    zeros = None if matrix.zeros is None else matrix.zeros[:, rows].T
    if len(rows) and not 0 <= rows.min() <= rows.max() < layout.count * layout.rows:
        raise IndexError("index out of range")
    places, shifts = (table[rows % _BLOCK] for table in _places(layout.columns))
    places += (rows - rows % _BLOCK)[:, None] * (layout.columns // 2)
    low, *high = ((term.take(places) >> shifts & 15).view(torch.int8) for term in matrix.codes)
    codes = (high[0] - 8) * 16 + low if high else low - 8
    return Quantized(codes, pairs[0, :: layout.run // _group(layout), rows, 0].T, zeros)


def matmul(x: Tensor, matrix: Matrix, index: int) -> Tensor | None:
    """`x W'` for one matrix of the stack, or None if neither kernel applies."""
    layout, codes, pairs, zeros, gains = matrix
    if not (x.is_cpu and x.dtype == torch.bfloat16):
        return None
    if is_packed(matrix) and pairs is not None:
        terms = zip(codes.unflatten(1, (layout.count, -1)), pairs.unflatten(2, (layout.count, -1)), strict=True)
        products = (
            torch._weight_int4pack_mm_for_cpu(x, words[index], _group(layout), scales[:, index].contiguous())
            for words, scales in terms
        )
        return reduce(Tensor.add_, products)[:, : layout.rows].contiguous()
    if _is_int8(layout) and zeros is None and gains is not None:
        rows = slice(index * layout.rows, (index + 1) * layout.rows)
        return torch._weight_int8pack_mm(pad(x, (0, -layout.columns % 16)), codes[rows], gains[rows].bfloat16())
    return None
