"""Triton functions that decode a tile of a `Matrix`: some rows, and one chunk of columns.

Between a load and `tl.dot` they use only constants, joins and elementwise steps. Then Triton decodes in the registers
that the tensor cores read; one `tl.arange` among them would send every tile through shared memory.

`sizes` holds the rows, the rows of the matrix that they are a view of, and the columns. KIND holds the bits of a code,
whether it is a float, the columns that share a scale, the largest part of a chunk that lies within one such run, and
whether the last chunk is short.
"""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no assembly


@triton.jit
def _slots(words: tl.tensor, START: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`words >> START + STEP * i`, for i below COUNT, along new last axes."""
    if COUNT > 1:
        words = tl.join(_slots(words, START, 2 * STEP, COUNT // 2), _slots(words, START + STEP, 2 * STEP, COUNT // 2))
    elif START < 0:
        words <<= -START
    else:
        words >>= START
    return words


@triton.jit
def _masked_or(words: tl.tensor, MASK: tl.constexpr, other: tl.tensor) -> tl.tensor:
    if COMPILED:  # the compiler would take two instructions
        words = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [words, MASK, other], tl.int32, True, 1
        )
    else:
        words = words & MASK | other
    return words


@triton.jit
def _widened(pairs: tl.tensor) -> tl.tensor:
    """Two signed bytes as two halves of a word."""
    if COMPILED:
        pairs = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x9180;", "=r,r", [pairs], tl.int32, True, 1)
    else:
        pairs = pairs << 24 >> 24 & 0xFFFF | pairs >> 8 << 16
    return pairs


@triton.jit
def _with_plane(pairs: tl.tensor, rows: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if BITS & WIDTH:
        words = tl.load(rows[:, None] + 4 * (BITS - BITS % (2 * WIDTH)) + tl.arange(0, 4 * WIDTH)[None, :])
        slots = _slots(words, -(BITS % WIDTH), WIDTH, 16 // WIDTH).reshape(rows.shape[0], WIDTH, 4, 16 // WIDTH)
        slots = slots.permute(0, 1, 3, 2).reshape(pairs.shape)
        pairs = _masked_or(slots, ((1 << WIDTH) - 1) * 0x10001 << BITS % WIDTH, pairs)
    return pairs


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return both.reshape(pairs.shape[0], 2 * pairs.shape[1]).to(HALF, bitcast=True)


@triton.jit
def per_run(
    numbers: tl.tensor, n: tl.tensor, first: tl.tensor, chunk: tl.tensor, sizes: tl.tensor, KIND: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From `[G, N]`, a number for each of the rows `n` and each part of the chunk. With `first`, rows are adjacent."""
    PART: tl.constexpr = KIND[3]
    rows, pitch, columns = sizes
    k = chunk * 128 + tl.arange(0, 128 // PART) * PART
    group = (tl.minimum(k, columns - 1) if KIND[4] else k).to(tl.uint32) // KIND[2]
    PER: tl.constexpr = 32 // numbers.dtype.element_ty.primitive_bitwidth
    if first is None or PER == 1:
        found = tl.load(numbers + group[None, :] * pitch + n[:, None])
    else:  # only whole words are loaded ahead of their use
        at = (first // PER + tl.arange(0, n.shape[0] // PER))[None, :]
        words = numbers.to(tl.pointer_type(tl.int32)) + group[:, None] * (pitch // PER) + at
        parts = _slots(tl.load(words, at < rows // PER), 0, 32 // PER, PER).reshape(128 // PART, n.shape[0])
        found = parts.to(tl.int16 if PER == 2 else tl.int8).to(numbers.dtype.element_ty, bitcast=True).trans()
    return found


@triton.jit
def _spread(numbers: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = numbers.shape[0]
    return numbers[:, :, None].broadcast_to(ROWS, numbers.shape[1], 128 // numbers.shape[1]).reshape(ROWS, 128)


@triton.jit
def _e4m3(codes: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """It is a 16-bit float with a smaller bias. GPUs before Ada have no such type."""
    BRAIN: tl.constexpr = HALF == tl.bfloat16
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << (4 if BRAIN else 7) & (~0x7800 if BRAIN else ~0x4000)
    return bits.to(HALF, bitcast=True) * tl.full((), 2.0**120 if BRAIN else 2.0**8, HALF)


@triton.jit
def row_starts(codes: tl.tensor, n: tl.tensor, chunk: tl.tensor, sizes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    _, pitch, columns = sizes
    if BITS == 8:
        starts = codes.to(tl.pointer_type(tl.int16)) + n.to(tl.int64) * (tl.cdiv(columns, 16) * 8) + chunk * 64
    else:
        starts = codes + (chunk * pitch).to(tl.int64) * (4 * BITS) + n * (4 * BITS)
    return starts


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def unscaled(
    codes: tl.tensor, zeros: tl.tensor, n: tl.tensor, first: tl.tensor, chunk: tl.tensor, sizes: tl.tensor,
    KIND: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`codes - zeros`, which is exact in any type."""
    BITS: tl.constexpr = KIND[0]
    FLOATING: tl.constexpr = KIND[1]
    BRAIN: tl.constexpr = DTYPE == tl.bfloat16
    HALF: tl.constexpr = tl.bfloat16 if BRAIN else tl.float16
    # An integer is written into the mantissa of a number whose last bit is 1.
    MAGIC: tl.constexpr = 0x43004300 if BRAIN else 0x64006400
    starts = row_starts(codes, n, chunk, sizes, BITS)
    if BITS == 8:
        k = tl.arange(0, 64)[None, :]
        pairs = _widened(tl.load(starts[:, None] + k, k < tl.cdiv(sizes[2], 16) * 8 - chunk * 64, 0).to(tl.int32))
        if FLOATING:  # as in `_e4m3`
            values = _halves(pairs << (4 if BRAIN else 7) & (~0x780F780F if BRAIN else ~0x407F407F), HALF)
            values *= tl.full((), 2.0**120 if BRAIN else 2.0**8, HALF)
        else:  # the top bit counts -128
            values = _halves(_masked_or(pairs, 0x7F007F, MAGIC), HALF) - _halves(
                _masked_or(pairs, 0x800080, MAGIC), HALF
            )
    else:
        pairs = tl.full((n.shape[0], 64), 0 if FLOATING else MAGIC, tl.int32)
        pairs = _with_plane(_with_plane(_with_plane(pairs, starts, BITS, 4), starts, BITS, 2), starts, BITS, 1)
        if FLOATING:  # as in `_e4m3`. The product puts one copy in the sign's place and one at the mantissa's top
            pairs = pairs * (0x1040 if BRAIN else 0x1000) | (0 if BRAIN else pairs << 9)
            values = _halves(pairs & (~0x7E3F7E3F if BRAIN else ~0x71FF71FF), HALF)
            values *= tl.full((), 2.0**126 if BRAIN else 2.0**14, HALF)
        else:
            values = _halves(pairs, HALF) - tl.full((), (128 if BRAIN else 1024) + (1 << BITS - 1), HALF)
    if zeros is not None:
        values -= _spread(per_run(zeros, n, first, chunk, sizes, KIND).to(HALF))
    return values.to(DTYPE)


@triton.jit
def scale_values(stored: tl.tensor, gains: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if stored.dtype != tl.uint8:
        values = stored
    elif gains is None:
        values = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = _e4m3(stored, tl.bfloat16 if DTYPE == tl.bfloat16 else tl.float16)
    return values.to(DTYPE)


@triton.jit
def scaled(values: tl.tensor, stored: tl.tensor, gains: tl.tensor) -> tl.tensor:
    return values * _spread(scale_values(stored, gains, values.dtype))
