"""The Triton matmul and decoder. `twins` documents each function's contract.

The weights are the left operand, so that they are decoded in registers and a few tokens waste little of a tile.
"""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.inference import tiles
from quantkit.kernels.inference.launching import follow, launch, properties
from quantkit.kernels.inference.matrix import CHUNK, Layout, Matrix

MANY_TOKENS = 512  # from here on it is faster to decode a matrix once, and let cuBLAS multiply
_DECODED_AT_ONCE = 1 << 26


@triton.jit(do_not_specialize=["tokens", "steps", "repeat"])
def _matmul(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, gains: tl.tensor, bias: tl.tensor,
    chosen: tl.tensor, places: tl.tensor, out: tl.tensor, tokens: tl.tensor, repeat: tl.tensor, rows: tl.tensor,
    total: tl.tensor, pitch: tl.tensor, columns: tl.tensor, steps: tl.tensor, KIND: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr, WORDS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the outputs, over `steps` chunks of the columns."""
    BITS: tl.constexpr = KIND[0]
    sizes, first, lane = (total, pitch, columns), tl.program_id(0) * ROWS, tl.arange(0, TOKENS)
    own, m = first + tl.arange(0, ROWS), tl.program_id(1) * TOKENS + lane
    start = tl.program_id(2) * steps
    stop = tl.minimum(start + steps, tl.cdiv(columns, 128))
    if chosen is None:
        if EARLY:  # weights do not depend on the kernel before
            ahead = tl.minimum(start + tl.arange(0, 4), stop - 1)[:, None]
            tiles.prefetch(tiles.row_starts(codes, tl.minimum(own, rows - 1)[None, :], ahead, sizes, BITS))
        follow(EARLY)
        source = m
    else:
        follow(EARLY)
        if places is None:
            leader = tl.program_id(1)
            m = tl.where(lane == 0, leader, tokens)
        else:
            leader, m = tl.load(places + tl.program_id(1) * TOKENS), tl.load(places + m)
            if leader == tokens:
                return
        first += tl.load(chosen + leader).to(tl.int32) * rows
        source = m // repeat
    n, k, live = tl.minimum(first + tl.arange(0, ROWS), total - 1), tl.arange(0, 128)[:, None], (m < tokens)[None, :]
    adjacent = first if WORDS else None
    inputs = x + source.to(tl.int64)[None, :] * columns + k
    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    for chunk in tl.range(start, stop, num_stages=STAGES, loop_unroll_factor=UNROLL):
        weights = tiles.unscaled(codes, zeros, n, adjacent, chunk, sizes, KIND, x.dtype.element_ty)
        part = tl.load(inputs + chunk * 128, live & (k < columns - chunk * 128) if KIND[4] else live, 0.0)
        if scales is None:
            acc = tl.dot(weights, part, acc, "ieee")
        else:
            stored = tiles.per_run(scales, n, adjacent, chunk, sizes, KIND)
            if KIND[3] == 128 and TOKENS == 16 and UNROLL == 1:  # there are fewer sums to scale than weights
                acc += tl.dot(weights, part, None, "ieee") * tiles.scale_values(stored, gains, tl.float32)
            else:
                acc = tl.dot(tiles.scaled(weights, stored, gains), part, acc, "ieee")
    if gains is not None:
        acc *= tl.load(gains + n)[:, None]
    if bias is not None:
        acc += tl.load(bias + n, own < tl.where(start == 0, rows, 0), 0.0)[:, None]
    lines = (tl.program_id(2) * tokens + m).to(tl.int64)
    tl.store(out + lines[None, :] * rows + own[:, None], acc, live & (own < rows)[:, None])


@triton.jit
def _add_parts(parts: tl.tensor, out: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, EARLY: tl.constexpr) -> None:
    if EARLY:  # it is so short that the next kernel must be under way already
        tl.extra.cuda.gdc_launch_dependents()
    follow(EARLY)
    at, total = tl.program_id(0) * 512 + tl.arange(0, 512), tl.zeros((512,), tl.float32)
    for part in tl.static_range(COUNT):
        total += tl.load(parts + part * size + at, at < size)
    tl.store(out + at, total, at < size)


@cache
def _kind(layout: Layout) -> tuple[int, bool, int, int, bool]:
    grid = layout.grid
    return grid.bits, grid.floating, layout.run, gcd(layout.run, CHUNK), layout.columns % CHUNK > 0


def _sizes(matrix: Matrix) -> tuple[int, int, int]:
    """As `tiles` takes them. Only a tensor with several slices along the columns tells what it is a view of."""
    layout, codes, scales, zeros, _ = matrix
    total, sliced = codes.shape[-2], (scales, zeros, None if layout.grid.bits == 8 else codes)
    pitches = (each.stride(0) // each.stride(1) for each in sliced if each is not None and min(len(each), total) > 1)
    return total, next(pitches, total), layout.columns


class Tiling(NamedTuple):
    rows: int
    steps: int  # chunks for each program. The columns are split, so that small matrices fill the GPU
    stages: int
    unroll: int


@cache
def _tiling(layout: Layout, tokens: int, blocks: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    """For `blocks` tiles of `tokens` each. Tuned on an H100; fixed, so that sums keep their order from run to run."""
    grid, (processors, shared, _) = layout.grid, properties(device)
    if tokens > 16:
        rows, stages, unroll, programs = 128, 3, 1, 2 if tokens < 128 else 1  # programs on each processor
    elif grid.bits == 8 or dtype == torch.float32:
        rows, stages, unroll, programs = 64, 4, 1, 2
    elif grid.bits in (2, 4) and layout.run % CHUNK == 0:  # so light to decode that it waits for memory
        long_rows = grid.bits == 4 and grid.symmetric and layout.columns > 2 * layout.rows >= 4096
        rows, stages, unroll, programs = (128, 4, 1, 1) if long_rows else (64, 6, 1, 2)
    else:
        rows, stages, unroll, programs = 64, 3, 2, 4
    chunks, tiles_in_all = triton.cdiv(layout.columns, CHUNK), blocks * triton.cdiv(layout.rows, rows)
    splits = max(1, min(programs * processors // tiles_in_all, chunks // 4, 8))
    stage = unroll * CHUNK * (tokens * dtype.itemsize + rows * grid.bits // 8)
    return Tiling(rows, triton.cdiv(chunks, splits), max(1, min(stages, shared // stage - 1)), unroll)


def _places(chosen: Tensor, count: int, size: int) -> Tensor:
    """The entries of `chosen` in blocks of `size` that each have one matrix, filled up with `len(chosen)`."""
    numbers, order = chosen.sort()
    bounds = torch.searchsorted(numbers, torch.arange(count + 1, device=chosen.device))
    gaps = -bounds.diff() % size
    blocks = min(len(chosen), (len(chosen) + count * (size - 1)) // size)
    spots = torch.arange(len(chosen), device=chosen.device) + (gaps.cumsum(0) - gaps)[numbers]
    return order.new_full((blocks * size,), len(chosen)).scatter_(0, spots, order)


def blocks_of(x: Tensor, chosen: Tensor | None, count: int, most: int) -> tuple[int, int, Tensor | None]:
    """How many tokens each program takes, how many such blocks there are, and their `_places` if they are sorted."""
    tokens = len(x if chosen is None else chosen)
    size = min(max(16, 1 << ((tokens - 1) // count).bit_length()), most)
    if chosen is None:
        return size, -(-tokens // size), None
    if tokens <= min(count // 2 + 1, 64) or len(x) == 1:  # too few share a matrix to pay for sorting them
        return size, tokens, None
    places = _places(chosen, count, size)
    return size, len(places) // size, places


def matmul(x: Tensor, matrix: Matrix, bias: Tensor | None, chosen: Tensor | None) -> Tensor:
    layout, tokens = matrix.layout, len(x if chosen is None else chosen)
    out = x.new_empty(tokens, layout.rows)
    if chosen is None and tokens >= (17 if x.dtype == torch.float32 else MANY_TOKENS):
        return _through_cublas(x, matrix, bias, out)
    size, blocks, places = blocks_of(x, chosen, layout.count, 16 if x.dtype == torch.float32 else 128)
    rows, steps, stages, unroll = _tiling(layout, size, min(blocks, 1024), x.dtype, x.device)
    splits = -(-layout.columns // (steps * CHUNK))
    parts = out if splits == 1 else x.new_empty(splits, *out.shape, dtype=torch.float32)
    launch(
        _matmul, (-(-layout.rows // rows), blocks, splits), x, *matrix[1:], bias, chosen, places, parts, tokens,
        tokens // len(x), layout.rows, *_sizes(matrix), steps, _kind(layout), rows, size, stages, unroll,
        layout.rows % 4 == 0, num_warps=4 if size == 16 else 8,
    )  # fmt: skip
    if splits > 1:
        launch(_add_parts, (-(-out.numel() // 512),), parts, out, out.numel(), splits)
    return out


def _through_cublas(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor) -> Tensor:
    rows, step = matrix.layout.rows, max(1, _DECODED_AT_ONCE // matrix.layout.columns // 128) * 128
    for piece in (slice(start, min(start + step, rows)) for start in range(0, rows, step)):
        weight = decode(matrix, piece, x.dtype).T
        if bias is None:
            torch.mm(x, weight, out=out[:, piece])
        else:
            torch.addmm(bias[piece].to(x.dtype), x, weight, out=out[:, piece])
    return out


@triton.jit(do_not_specialize=["wanted"])
def _decode(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, gains: tl.tensor, ids: tl.tensor,
    first: tl.tensor, wanted: tl.tensor, total: tl.tensor, pitch: tl.tensor, columns: tl.tensor, KIND: tl.constexpr,
    ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    follow(EARLY)
    sizes, chunks = (total, pitch, columns), tl.cdiv(columns, 128)
    chunk, line = tl.program_id(0) % chunks, tl.program_id(0) // chunks * ROWS + tl.arange(0, ROWS)
    asked = first + line if ids is None else tl.load(ids + line, line < wanted, 0)
    n = tl.minimum(tl.maximum(asked, 0), total - 1).to(tl.int32)
    weights = tiles.unscaled(codes, zeros, n, None, chunk, sizes, KIND, tl.float32)
    if scales is not None:
        weights = tiles.scaled(weights, tiles.per_run(scales, n, None, chunk, sizes, KIND), gains)
    if gains is not None:
        weights *= tl.load(gains + n)[:, None]
    if ids is not None:  # a GPU cannot raise an error and go on
        weights = tl.where((asked == n)[:, None], weights, float("nan"))
    k = chunk * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + line.to(tl.int64)[:, None] * columns + k, weights, (line < wanted)[:, None] & (k < columns))


def decode(matrix: Matrix, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    layout = matrix.layout
    which: Any = (None, rows.start, rows.stop - rows.start) if isinstance(rows, slice) else (rows, 0, len(rows))
    out = matrix.codes.new_empty(which[2], layout.columns, dtype=dtype)
    programs = triton.cdiv(len(out), 32) * triton.cdiv(layout.columns, CHUNK)
    launch(_decode, (programs,), out, *matrix[1:], *which, *_sizes(matrix), _kind(layout), 32)
    return out
