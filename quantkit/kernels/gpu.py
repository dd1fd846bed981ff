"""The Triton kernels. `twins` documents each function's contract.

Launch settings are fixed, not autotuned: a resumed run must add in the same order to give the same bytes.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels import twins
from quantkit.levels import BORDERS, QUANTILES, Levels

NAME = "triton"
OPTIONS = {"enable_fp_fusion": True}  # newer releases of Triton warn unless this is stated
_QUANTILES, _BORDERS = tl.constexpr(QUANTILES), tl.constexpr(BORDERS)


@triton.jit
def nearest(x: tl.tensor, low: tl.tensor, high: tl.tensor, MANTISSA: tl.constexpr, NORMAL: tl.constexpr) -> tl.tensor:
    x = tl.minimum(tl.maximum(x, low), high)
    large = 12582912.0  # adding 1.5 * 2^23 drops the fraction, ties to even, as torch.round does
    if MANTISSA:
        exponent = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(exponent, NORMAL) * (12582912.0 / (1 << MANTISSA))
    return (x + large) - large


@triton.jit
def _level(
    x: tl.tensor, low: tl.tensor, high: tl.tensor, MANTISSA: tl.constexpr, NORMAL: tl.constexpr, TABLE: tl.constexpr
) -> tl.tensor:
    if TABLE:
        level = tl.zeros_like(x) + low
        for place in tl.static_range(15):
            level = tl.where(x > _BORDERS[place], _QUANTILES[place + 1], level)
    else:
        level = nearest(x, low, high, MANTISSA, NORMAL)
    return level


@triton.jit
def _code(level: tl.tensor, MANTISSA: tl.constexpr, TABLE: tl.constexpr) -> tl.tensor:
    if TABLE:
        below = tl.zeros_like(level)
        for place in tl.static_range(15):
            below += tl.where(level > _BORDERS[place], 1.0, 0.0)
        level = below
    if MANTISSA:  # E4M3 from the bits of a float16, because GPUs before Ada have no such type
        half = (level * 0.00390625).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        level = ((half >> 8) & 0x80) | ((half >> 7) & 0x7F)
    return level.to(tl.int8)


@triton.jit
def _round(
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, codes: tl.tensor, columns: tl.tensor, size: tl.tensor,
    low: tl.tensor, high: tl.tensor, MANTISSA: tl.constexpr, NORMAL: tl.constexpr, TABLE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    live, at = k < columns, row * (columns // size) + k // size
    zero = 0.0 if zeros is None else tl.load(zeros + at, live, 0.0)
    exact = tl.div_rn(tl.load(weight + row * columns + k, live, 0.0).to(tl.float32), tl.load(scales + at, live, 1.0))
    level = _level(exact + zero, low, high, MANTISSA, NORMAL, TABLE)
    tl.store(codes + row * columns + k, _code(level, MANTISSA, TABLE), live)


def nearest_codes(weight: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels) -> Tensor:
    codes, columns = torch.empty(weight.shape, dtype=torch.int8, device=weight.device), weight.shape[2]
    _round[weight.numel() // columns, triton.cdiv(columns, 1024)](
        weight.contiguous(), scales.contiguous(), None if zeros is None else zeros.contiguous(), codes, columns,
        columns // scales.shape[2], *levels, 1024, **OPTIONS,
    )  # fmt: skip
    return codes.view(levels.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _gram(
    total: tl.tensor, x: tl.tensor, tiles: tl.tensor, tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr,
    COLS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.load(tiles + 2 * tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    j = tl.load(tiles + 2 * tl.program_id(0) + 1) * COLS + tl.arange(0, COLS)
    t = tl.arange(0, STEP)
    left = x + t[None, :] * width + i[:, None]
    right = x + t[:, None] * width + j[None, :]
    acc = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, tokens, STEP):
        live = t < tokens - start
        a = tl.load(left, live[None, :] & (i < width)[:, None], 0.0)
        b = tl.load(right, live[:, None] & (j < width)[None, :], 0.0)
        acc = tl.dot(a, b, acc)
        left += STEP * width
        right += STEP * width
    out = total + i[:, None].to(tl.int64) * width + j[None, :]
    inside = (i < width)[:, None] & (j < width)[None, :]
    tl.store(out, tl.load(out, inside) + acc, inside)


@cache
def _lower_tiles(width: int, rows: int, cols: int, device: torch.device) -> Tensor:
    """The tiles that touch the lower triangle, in bands so that neighbours share their inputs in the cache."""
    tiles = [
        (i, j) for i in range(triton.cdiv(width, rows)) for j in range(triton.cdiv(min((i + 1) * rows, width), cols))
    ]
    return torch.tensor(sorted(tiles, key=lambda tile: (tile[0] // 16, tile[1])), dtype=torch.int32, device=device)


@cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":  # the interpreter
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def add_gram(total: Tensor, x: Tensor) -> None:
    if x.dtype == torch.float32:
        return twins.add_gram(total, x)
    cols = 256 if x.shape[1] > 4096 else 128  # wide tiles are faster once there are enough to fill the GPU
    tiles = _lower_tiles(x.shape[1], 128, cols, x.device)
    step = 64 if shared_memory(x.device) >= 160 << 10 else 32
    # Tensor cores truncate as they add, so a long sum is cut into chunks.
    for chunk in x.contiguous().split(16384):
        _gram[(len(tiles),)](
            total, chunk, tiles, *chunk.shape, 128, cols, step, num_warps=cols // 32, num_stages=3, **OPTIONS
        )
    return None


@triton.jit
def _search(
    weight: tl.tensor, importance: tl.tensor, scales: tl.tensor, zeros: tl.tensor, best: tl.tensor, count: tl.tensor,
    groups: tl.tensor, size: tl.tensor, candidates: tl.tensor, low: tl.tensor, high: tl.tensor, MANTISSA: tl.constexpr,
    NORMAL: tl.constexpr, TABLE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    g = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    live = g < count
    weights = importance + (matrix * groups + g % groups)[:, None] * size
    g = g + matrix * count
    k = tl.arange(0, WIDTH)[None, :]
    values = weight + g[:, None] * size + k
    weights = weights + k
    w = tl.load(values, live[:, None] & (k < size), 0.0)
    h = tl.load(weights, live[:, None] & (k < size), 0.0)
    least = tl.full((GROUPS,), float("inf"), tl.float32)
    winner = tl.zeros((GROUPS,), tl.int64)
    at = g
    for candidate in range(candidates):
        scale = tl.load(scales + at, live, 1.0)[:, None]
        zero = 0.0 if zeros is None else tl.load(zeros + at, live, 0.0)[:, None]
        inverse = 1.0 / scale
        miss = w - (_level(w * inverse + zero, low, high, MANTISSA, NORMAL, TABLE) - zero) * scale
        error = h * miss * miss
        if not WHOLE:  # a long group: only its first part stays in registers
            for start in range(WIDTH, size, WIDTH):
                inside = live[:, None] & (k < size - start)
                more = tl.load(values + start, inside, 0.0)
                miss = more - (_level(more * inverse + zero, low, high, MANTISSA, NORMAL, TABLE) - zero) * scale
                error += tl.load(weights + start, inside, 0.0) * miss * miss
        total = tl.sum(error, 1)
        winner = tl.where(total < least, candidate, winner)
        least = tl.minimum(total, least)
        at += count * tl.num_programs(1)
    tl.store(best + g, winner, live)


def best_scales(weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels) -> Tensor:
    best = torch.empty(scales.shape[1:], dtype=torch.int64, device=weight.device)
    size, count = weight.shape[2] // best.shape[2], best[0].numel()
    tile = 2048
    width = min(triton.next_power_of_2(size), tile)
    _search[triton.cdiv(count, tile // width), len(weight)](
        weight.contiguous(), importance.contiguous(), scales, zeros, best, count, best.shape[2],
        size, len(scales), *levels, tile // width, width, size <= width, **OPTIONS,
    )  # fmt: skip
    return best


@triton.jit(do_not_specialize=["group_stride"])
def _sweep(
    weight: tl.tensor, carry: tl.tensor, feedback: tl.tensor, group: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    codes: tl.tensor, columns: tl.tensor, rows: tl.tensor, stride: tl.tensor, weight_stride: tl.tensor,
    feedback_stride: tl.tensor, group_stride: tl.tensor, scale_stride: tl.tensor, low: tl.tensor, high: tl.tensor,
    MANTISSA: tl.constexpr, NORMAL: tl.constexpr, TABLE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    weight += matrix * weight_stride
    codes += matrix * weight_stride
    carry += matrix * columns * rows
    feedback += matrix * feedback_stride
    group += matrix * group_stride
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    lane = tl.arange(0, STEP)
    for start in range(0, columns, STEP):
        k = (start + lane)[:, None]
        live = (k < columns) & (n < rows)
        w = tl.load(weight + k * rows + n, live, 0.0)
        target = w + tl.load(carry + k * rows + n, live, 0.0)
        for done in range(0, start, STEP):
            gain = tl.load(feedback + k * stride + (done + lane)[None, :], k < columns, 0.0)
            target = tl.dot(gain, tl.load(weight + (done + lane)[:, None] * rows + n, n < rows, 0.0), target, "ieee")
        at = tl.load(group + k, k < columns, 0) * rows + n + matrix * scale_stride
        scale = tl.load(scales + at, live, 1.0)
        zero = 0.0 if zeros is None else tl.load(zeros + at, live, 0.0)
        inverse = 1.0 / scale
        # After step j, columns up to j + 1 have their final targets.
        for j in tl.static_range(STEP - 1):
            error = w - (_level(target * inverse + zero, low, high, MANTISSA, NORMAL, TABLE) - zero) * scale
            settled = tl.sum(tl.where(lane[:, None] == j, error, 0.0), 0, keep_dims=True)
            target += tl.load(feedback + k * stride + start + j, (lane[:, None] > j) & (k < columns), 0.0) * settled
        level = _level(target * inverse + zero, low, high, MANTISSA, NORMAL, TABLE)
        tl.store(codes + k * rows + n, _code(level, MANTISSA, TABLE), live)
        tl.debug_barrier()  # threads may hold copies of `w`: all have read it
        tl.store(weight + k * rows + n, w - (level - zero) * scale, live)
        tl.debug_barrier()  # the next step reads errors that other threads wrote


def sweep(
    weight: Tensor, carry: Tensor, feedback: Tensor, group: Tensor,
    scales: Tensor, zeros: Tensor | None, codes: Tensor, levels: Levels,
) -> None:  # fmt: skip
    # With few rows the time is one program's latency; with many it is the total work, which one warp does with less.
    rows, (step, warps) = 16, (32, 4) if weight[:, 0].numel() <= 8192 else (16, 1)
    _sweep[triton.cdiv(weight.shape[2], rows), len(weight)](
        weight, carry, feedback, group, scales, zeros, codes.view(torch.int8), *weight.shape[1:], feedback.stride(1),
        *(tensor.stride(0) for tensor in (weight, feedback, group, scales)),
        *levels, rows, step, num_warps=warps, num_stages=1, **OPTIONS,
    )  # fmt: skip


@triton.jit
def _pack(
    codes: tl.tensor, packed: tl.tensor, columns: tl.tensor, words: tl.tensor, BITS: tl.constexpr, WORDS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    # Each word gathers the values that overlap it; `shift` is negative for one that began in the word before.
    k = (word * 32 // BITS)[:, None] + tl.arange(0, SPAN)[None, :]
    shift = k * BITS - word[:, None] * 32
    live = (k < columns) & (shift < 32)
    value = tl.load(codes + row * columns + k, live, 0).to(tl.int32) + (1 << (BITS - 1))
    part = (value >> tl.maximum(-shift, 0)) << tl.minimum(tl.maximum(shift, 0), 31)
    tl.store(packed + row * words + word, tl.sum(tl.where(live, part, 0), 1), word < words)


def pack(codes: Tensor, bits: int) -> Tensor:
    rows, columns = codes.shape
    words = triton.cdiv(columns * bits, 32)
    packed = torch.empty(rows, words, dtype=torch.int32, device=codes.device)
    span = triton.next_power_of_2(32 // bits + (2 if 32 % bits else 0))
    _pack[rows, triton.cdiv(words, 256)](codes.contiguous(), packed, columns, words, bits, 256, span, **OPTIONS)
    return packed
