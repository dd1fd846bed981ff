"""The numbers that a code can stand for: integers, floats with a few bits of mantissa, or NF4's table.

Integer codes are held as int8. Float codes are held as E4M3, which has every value of E2M1 too. NF4's are places in its
table, as uint8.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# Quantiles of the normal distribution, as QLoRA (Dettmers et al., 2023) gives them.
QUANTILES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
BORDERS = tuple((below + above) / 2 for below, above in pairwise(QUANTILES))


@cache
def _on(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device=device)


def _places(x: Tensor) -> Tensor:
    """Of the nearest quantiles."""
    return torch.bucketize(x.contiguous(), _on(BORDERS, x.device), out_int32=True)


def _quantiles(places: Tensor) -> Tensor:
    return _on(QUANTILES, places.device).index_select(0, places.flatten()).view(places.shape)


class Levels(NamedTuple):
    low: float
    high: float
    mantissa: int = 0  # 0 for integers
    normal: float = 1.0  # below this a float's steps get no finer
    table: bool = False  # they are NF4's

    @property
    def dtype(self) -> torch.dtype:
        return FP8 if self.mantissa else torch.uint8 if self.table else torch.int8

    def nearest_(self, x: Tensor, zeros: Tensor | None = None) -> Tensor:
        """The float32 `x`, in place, at the nearest `code - zero`. It saturates, and ties go to the even code.

        A zero point need not be whole.
        """
        if self.table:
            return x.copy_(_quantiles(_places(x)))
        if zeros is not None:
            return self.nearest_(x.add_(zeros)).sub_(zeros)
        if not self.mantissa:
            return x.clamp_(self.low, self.high).round_()
        # Adding a number whose last bit is one step pushes the finer bits out.
        exponent = (x.clamp_(self.low, self.high).view(torch.int32) & 0x7F800000).view(torch.float32)
        large = exponent.clamp_(min=self.normal).mul_(1.5 * 2 ** (23 - self.mantissa))
        return x.add_(large).sub_(large)

    def codes(self, values: Tensor) -> Tensor:
        """Float32 values that are levels already, as codes."""
        if self.table:
            return _places(values).to(self.dtype)
        if not (self.mantissa and values.is_cpu):
            return values.to(self.dtype)
        halves = (values * 2.0**-8).half().view(torch.int16).bitwise_right_shift_(7)
        return ((halves >> 1) & 0x80).bitwise_or_(halves).to(torch.uint8).view(FP8)


E4M3, E2M1, NF4 = Levels(-448.0, 448.0, 3, 2.0**-6), Levels(-6.0, 6.0, 1), Levels(-1.0, 1.0, table=True)


def widened(codes: Tensor) -> Tensor:
    """Codes as float32.

    A CPU casts E4M3 one number at a time. Its bits are those of a float16 that is 2^8 times smaller, less one 0.
    """
    if codes.dtype == NF4.dtype:
        return _quantiles(codes.int())
    if not (codes.dtype == FP8 and codes.is_cpu):
        return codes.float()
    halves = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float().mul_(2.0**8)


def to_e2m1(codes: Tensor) -> Tensor:
    """Their four bits, as uint8. Without its sign and last two bits, E4M3 has 12 for 0.5, and 14 to 19 for 1 to 6."""
    bits = codes.view(torch.uint8)
    top = (bits & 0x7F) >> 2
    return (top.clamp(min=13) - 12).minimum(top) | (bits >> 4 & 8)


def from_e2m1(nibbles: Tensor) -> Tensor:
    size = nibbles & 7
    return ((size + 12).minimum(size * 12) << 2 | (nibbles & 8) << 4).view(FP8)
