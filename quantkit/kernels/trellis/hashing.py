"""The codebooks, as Triton computes them."""

import triton
import triton.language as tl

from quantkit import rings
from quantkit.kernels.inference.tiles import COMPILED

MUL1, MCG, INST = (tl.constexpr(rings.MULTIPLIERS[name]) for name in ("mul1", "mcg", "3inst"))
OFFSET, STEP, BIAS = map(tl.constexpr, (rings.OFFSET, rings.STEP, rings.BIAS))


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def value(states: tl.tensor, CODEBOOK: tl.constexpr) -> tl.tensor:
    """As `rings.values` has them."""
    x = states.to(tl.uint32)
    if CODEBOOK != "mul1":
        x = (x * MCG if CODEBOOK == "mcg" else x * INST + OFFSET) & 0x8FFF8FFF ^ 0x3B603B60
        values = _half(x) + _half(x >> 16)
    elif COMPILED:  # 0x6400 is 1024 as a float16, whose last bit counts 1
        x = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, 0x01010101, 0x6400;", "=r,r", [x * MUL1], tl.uint32, True, 1
        )
        values = tl.fma(_half(x), tl.full((), STEP, tl.float16), tl.full((), BIAS, tl.float16))
    else:
        x *= MUL1
        total = (x & 255) + (x >> 8 & 255) + (x >> 16 & 255) + (x >> 24) + 1024
        values = (total.to(tl.float32) * STEP + BIAS).to(tl.float16)
    return values
