"""Attention of one token to a fixed cache. torch's would copy shared heads, and read the cache's empty part too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.inference.launching import follow, launch

_MOST_PARTS = 32


@triton.jit
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, means: tl.tensor, weights: tl.tensor,
    length: tl.tensor, scale: tl.tensor, SHARING: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr,
    STEP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For the heads that share these keys: the mean of the values in one part of the cache, and its log weight."""
    follow(EARLY)
    row, d = tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    head, part, parts = tl.program_id(0) * SHARING + row, tl.program_id(1), tl.num_programs(1)
    q = tl.load(query + head[:, None] * SIZE + d, (row < SHARING)[:, None], 0.0)
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 1e-30, tl.float32)
    acc = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(part * STEP, length, parts * STEP):
        t = start + tl.arange(0, STEP)
        seen = tl.load(mask + t, t < length, 0) != 0
        at = (tl.program_id(0).to(tl.int64) * length + t)[:, None] * SIZE + d
        k, v = tl.load(keys + at, seen[:, None], 0.0), tl.load(values + at, seen[:, None], 0.0)
        scores = tl.where(seen[None, :], tl.dot(q, k.trans()) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, kept = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        acc = tl.dot(shares.to(v.dtype), v, acc * kept[:, None])
        peak, total = higher, total * kept + tl.sum(shares, 1)
    tl.store(means + (head * parts + part)[:, None] * SIZE + d, acc / total[:, None], (row < SHARING)[:, None])
    tl.store(weights + head * parts + part, peak + tl.log(total), row < SHARING)


@triton.jit
def _join(
    means: tl.tensor, weights: tl.tensor, out: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr, EARLY: tl.constexpr
) -> None:
    follow(EARLY)
    part, d = tl.program_id(0) * PARTS + tl.arange(0, PARTS), tl.arange(0, SIZE)
    logs, mean = tl.load(weights + part), tl.load(means + part[:, None] * SIZE + d[None, :])
    shares = tl.exp(logs - tl.max(logs))
    tl.store(out + tl.program_id(0) * SIZE + d, tl.sum(mean * shares[:, None], 0) / tl.sum(shares))


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """torch's `scaled_dot_product_attention`, for a contiguous query `[H, D]`, cache `[G, T, D]` and mask `[T]`."""
    (heads, size), (groups, length, _) = query.shape, keys.shape
    step = 64 if size <= 128 else 32
    parts = min(triton.next_power_of_2(triton.cdiv(length, step)), _MOST_PARTS)
    means, weights = (query.new_empty(heads, parts, width, dtype=torch.float32) for width in (size, 1))
    rows = max(16, triton.next_power_of_2(heads // groups))
    launch(
        _attend, (groups, parts), query, keys, values, mask, means, weights, length, scale, heads // groups, rows, size,
        step, num_stages=2,
    )  # fmt: skip
    launch(_join, (heads,), means, weights, out := torch.empty_like(query), parts, size)
    return out
