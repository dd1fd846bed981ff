"""From rings of bits to states, values and matrices, and back.

State i of a ring is the 16 bits that end with its symbol i, the earliest bit highest.
"""

from functools import cache

import torch
from torch import Tensor

TILE, BLOCK = 16, 128  # the sides of a ring's tile and of a Hadamard block
MULTIPLIERS = {"mul1": 0x83DCD12D, "mcg": 0xCBAC1FED, "3inst": 89226354}
OFFSET = 64248484  # 3inst adds it to the product
STEP, BIAS = 0.00676727294921875, -10.3828125  # of mul1: the float16 numbers 0x1EEE and 0xC931


@cache
def values(codebook: str, device: torch.device) -> Tensor:
    """The float16 value of every state."""
    x = torch.arange(1 << 16) * MULTIPLIERS[codebook] + OFFSET * (codebook == "3inst")
    if codebook == "mul1":
        total = sum((x >> shift & 255 for shift in (0, 8, 16, 24)), torch.tensor(1024.0))
        return (total * STEP + BIAS).to(device, torch.float16)
    halves = ((x & 0x8FFF8FFF) ^ 0x3B603B60).to(torch.int32).view(torch.float16).view(-1, 2)
    return halves.float().sum(1).to(device, torch.float16)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def to_tiles(matrix: Tensor) -> Tensor:
    """`[..., K, N]` as `[..., K / 16, N / 16, 256]`, each tile in the order of its ring: that of a tensor core."""
    *stack, height, width = matrix.shape
    parts = matrix.reshape(-1, height // TILE, 2, 4, 2, width // TILE, 2, 8).permute(0, 1, 5, 7, 3, 6, 2, 4)
    return parts.reshape(*stack, height // TILE, width // TILE, 256)


def from_tiles(tiles: Tensor) -> Tensor:
    *stack, down, across, _ = tiles.shape
    parts = tiles.reshape(-1, down, across, 8, 4, 2, 2, 2).permute(0, 1, 6, 4, 7, 2, 5, 3)
    return parts.reshape(*stack, down * TILE, across * TILE)


def pack(symbols: Tensor, bits: int) -> Tensor:
    """From uint8 `[..., 256]`, the low bits of the states, to int16 `[..., 16 * bits]`."""
    symbols = symbols.unflatten(-1, (32, 8))
    stream = symbols.new_zeros(*symbols.shape[:-1], bits)  # 8 symbols fill `bits` bytes
    for index in range(8):
        byte, used = divmod(index * bits, 8)
        symbol = symbols[..., index] << 8 - bits
        stream[..., byte] |= symbol >> used
        if used + bits > 8:
            stream[..., byte + 1] |= symbol << 8 - used
    return stream.flatten(-2).unflatten(-1, (-1, 4)).flip(-1).flatten(-2).view(torch.int16)


def states(rings: Tensor) -> Tensor:
    """Int32 `[..., 256]`. At a rate such as 2.5, every odd symbol has the larger number of bits."""
    stream = rings.contiguous().view(torch.uint8).unflatten(-1, (-1, 4)).flip(-1).flatten(-2).int()
    windows = stream << 16 | stream.roll(-1, -1) << 8 | stream.roll(-2, -1)
    starts = (torch.arange(1, 257, device=rings.device) * rings.shape[-1] // 16 - 16) % (16 * rings.shape[-1])
    return windows.index_select(-1, starts // 8).bitwise_right_shift_((8 - starts % 8).int()).bitwise_and_(0xFFFF)


def lookup(found: Tensor, codebook: str) -> Tensor:
    return values(codebook, found.device).index_select(0, found.flatten()).view(found.shape)


@cache
def _hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / BLOCK**0.5).to(device)


def mix(x: Tensor, axis: int = -1) -> Tensor:
    """Float32 `x` with each block of its last axis, or of the one before, rotated. Twice gives `x` again."""
    matrix = _hadamard(x.device)
    if axis == -1:
        return (x.reshape(-1, BLOCK) @ matrix).view(x.shape)
    return (matrix @ x.reshape(-1, BLOCK, x.shape[-1])).view(x.shape)
