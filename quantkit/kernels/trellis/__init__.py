"""EXL3's trellis: a tile of 16 x 16 weights is a ring of bits, and each weight is a hash of 16 adjacent ones."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from quantkit import kernels

# How far the first search looks to either side of where a ring closes. 128 would give 0.7% less error, in a third more
# time.
REACH = 64
_LARGEST = 8.0  # twice the codebooks' range. The nearest path to anything larger is much the same


@cache
def on(device: torch.device, name: str) -> ModuleType:
    """That module of Triton kernels, or their twins where there is no Triton."""
    return import_module(f"{__name__}.{'twins' if kernels.on(device) is kernels.twins else name}")


def search(tiles: Tensor, bits: int, codebook: str) -> Tensor:
    """The states `[T, 256]` of a ring for each tile. A first search, across the seam, fixes the bits that close it."""
    best_path, tiles = on(tiles.device, "viterbi").best_path, tiles.clamp(-_LARGEST, _LARGEST)
    seam = best_path(torch.cat([tiles[:, -REACH:], tiles[:, :REACH]], 1), bits, codebook, None)
    return best_path(tiles, bits, codebook, seam[:, REACH] >> bits)
