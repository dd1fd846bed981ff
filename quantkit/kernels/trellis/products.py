"""The Triton matmul with a trellis. `twins` documents the contract.

One kernel scales and rotates the inputs, one multiplies them by Q as it decodes it, and one rotates and scales the
outputs. A thread decodes an eighth of a ring, which starts on a word, so all its shifts are constants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.inference.gpu import blocks_of
from quantkit.kernels.inference.launching import follow, launch, properties
from quantkit.kernels.trellis import twins
from quantkit.kernels.trellis.hashing import value
from quantkit.trellis import Trellis


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """The Hadamard transform of each row of 128."""
    for _ in tl.static_range(7):
        even, odd = tl.split(tl.reshape(x, (x.shape[0], 64, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (x.shape[0], 128))
    return x * 0.08838834764831845


@triton.jit(do_not_specialize=["tokens", "repeat"])
def _rotate_inputs(
    x: tl.tensor, scales: tl.tensor, chosen: tl.tensor, out: tl.tensor, tokens: tl.tensor, repeat: tl.tensor,
    columns: tl.tensor, width: tl.tensor, LINES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """In each 64, the columns are put in the order that `_weights` has them in."""
    follow(EARLY)
    m = tl.minimum(tl.program_id(0) * LINES + tl.arange(0, LINES), tokens - 1).to(tl.int64)[:, None]
    k = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    own = scales if chosen is None else scales + tl.load(chosen + m) * width
    mixed = _mix(tl.load(x + m // repeat * columns + k, k < columns, 0.0).to(tl.float32) * tl.load(own + k))
    tl.store(out + m * width + (k & -64 | (k & 6) << 3 | k & 8 | k >> 3 & 6 | k & 1), mixed)


@triton.jit
def _decoded(
    words: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, BITS: tl.constexpr, CODEBOOK: tl.constexpr
) -> tl.tensor:
    """The values of COUNT evenly spaced states of 32, along new last axes. Their bits start in the second word."""
    if COUNT > 1:
        earlier = _decoded(words, FIRST, COUNT // 2, BITS, CODEBOOK)
        values = tl.join(earlier, _decoded(words, FIRST + 32 // COUNT, COUNT // 2, BITS, CODEBOOK))
    else:
        LAST: tl.constexpr = 31 + (FIRST + 1) * BITS
        state = words[LAST // 32] >> 31 - LAST % 32
        if LAST % 32 < 15:
            state |= words[LAST // 32 - 1] << LAST % 32 + 1
        values = value(state & 0xFFFF, CODEBOOK)
    return values


@triton.jit
def _weights(tiles: tl.tensor, BITS: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tensor:
    """`[16 * C, 64]` of Q', from pointers `[C, 1, 4]` to the tiles."""
    eighth = tl.arange(0, 8)[None, :, None]
    words = (tl.load(tiles + ((eighth + 7) % 8 * BITS + BITS - 1)).to(tl.uint32, bitcast=True),)
    for word in tl.static_range(BITS):
        words += (tl.load(tiles + (eighth * BITS + word)).to(tl.uint32, bitcast=True),)  # type: ignore
    values = tl.permute(_decoded(words, 0, 32, BITS, CODEBOOK), (0, 5, 1, 3, 4, 6, 2, 7))
    return tl.reshape(values, (16 * tiles.shape[0], 64))


@triton.jit(do_not_specialize=["tokens", "steps"])
def _multiply(
    x: tl.tensor, codes: tl.tensor, chosen: tl.tensor, places: tl.tensor, parts: tl.tensor, tokens: tl.tensor,
    height: tl.tensor, width: tl.tensor, steps: tl.tensor, BITS: tl.constexpr, CODEBOOK: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the rotated outputs, over `steps` times 64 columns."""
    follow(EARLY)
    lane, across = tl.arange(0, TOKENS), height // 16
    m = tl.program_id(1) * TOKENS + lane
    if places is not None:
        leader, m = tl.load(places + tl.program_id(1) * TOKENS), tl.load(places + m)
    elif chosen is not None:
        leader, m = tl.program_id(1), tl.where(lane == 0, tl.program_id(1), tokens)
    if chosen is not None:
        if leader == tokens:
            return
        codes += tl.load(chosen + leader).to(tl.int64) * across * (width // 2 * BITS)
    tile = tl.program_id(0) * (ROWS // 16) + tl.arange(0, ROWS // 16)[:, None, None] + tl.arange(0, 4) * across
    inputs, live = x + m.to(tl.int64)[None, :] * width + tl.arange(0, 64)[:, None], (m < tokens)[None, :]
    start, acc = tl.program_id(2) * steps, tl.zeros((ROWS, TOKENS), tl.float32)
    for step in tl.range(start, tl.minimum(start + steps, width // 64), num_stages=3, loop_unroll_factor=2):
        weights = _weights(codes + (tile + step * 4 * across) * (8 * BITS), BITS, CODEBOOK)
        acc = tl.dot(weights, tl.load(inputs + step * 64, live, 0.0), acc)
    lines = (tl.program_id(2) * tokens + m).to(tl.int64)
    tl.store(parts + lines[None, :] * height + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], acc, live)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_outputs(
    parts: tl.tensor, scales: tl.tensor, chosen: tl.tensor, out: tl.tensor, tokens: tl.tensor, rows: tl.tensor,
    height: tl.tensor, COUNT: tl.constexpr, LINES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    follow(EARLY)
    m = tl.minimum(tl.program_id(0) * LINES + tl.arange(0, LINES), tokens - 1).to(tl.int64)[:, None]
    n, total = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :], tl.zeros((LINES, 128), tl.float32)
    for part in tl.static_range(COUNT):
        total += tl.load(parts + (part * tokens + m) * height + n)
    own = scales if chosen is None else scales + tl.load(chosen + m) * height
    tl.store(out + m * rows + n, _mix(total) * tl.load(own + n), n < rows)


def matmul(x: Tensor, weight: Trellis, chosen: Tensor | None) -> Tensor:
    bits, half_bit = divmod(weight.codes.shape[-1], 16)
    if half_bit:  # an eighth of such a ring starts within a word
        return twins.matmul(x, weight, chosen)
    (count, width), height, tokens = weight.inputs.shape, weight.outputs.shape[1], len(x if chosen is None else chosen)
    size, blocks, places = blocks_of(x, chosen, count, 128)
    rows, lines = 64 if size == 16 else 128, 1 if tokens < 64 else 8
    room = (8 if size == 16 else 1) * properties(x.device).processors // (blocks * height // rows)
    steps = 2 * triton.cdiv(width // 128, max(1, min(room, width // 256, 16)))
    splits, groups = triton.cdiv(width // 64, steps), triton.cdiv(tokens, lines)
    mixed, out = x.new_empty(tokens, width, dtype=torch.float16), x.new_empty(tokens, weight.shape[0])
    parts = x.new_empty(splits, tokens, height, dtype=torch.float32)
    launch(
        _rotate_inputs, (groups, width // 128), x, weight.inputs, chosen, mixed, tokens, tokens // len(x), x.shape[1],
        width, lines, num_warps=1 if lines == 1 else 4,
    )  # fmt: skip
    launch(
        _multiply, (height // rows, blocks, splits), mixed, weight.codes.view(torch.int32), chosen, places, parts,
        tokens, height, width, steps, bits, weight.codebook, rows, size, num_warps=rows // 16,
    )  # fmt: skip
    launch(
        _rotate_outputs, (groups, height // 128), parts, weight.outputs, chosen, out, tokens, out.shape[1], height,
        splits, lines, num_warps=1 if lines == 1 else 4,
    )  # fmt: skip
    return out
