"""llama.cpp's types as grids, and which of them each of its mixes gives a matrix."""

from dataclasses import replace

import torch

from quantkit.grids import Grid

BLOCK, SUPERBLOCK = 32, 256  # weights
_PLAIN = Grid(4, BLOCK, signed_scales=True, dtype=torch.float16)
_K = Grid(4, BLOCK, symmetric=False, dtype=torch.float32, multiples=63, span=SUPERBLOCK // BLOCK)
_GRIDS = {
    "q4_0": _PLAIN,
    "q5_0": replace(_PLAIN, bits=5),
    "q5_1": Grid(5, BLOCK, symmetric=False, dtype=torch.float16),
    "q8_0": Grid(8, BLOCK, dtype=torch.float16, balanced_levels=True),  # kernels that negate codes cannot take -128
    "q4_k": _K,
    "q5_k": replace(_K, bits=5),
    "q6_k": Grid(6, 16, signed_scales=True, dtype=torch.float32, multiples=127, span=SUPERBLOCK // 16),
}
TYPES = {name: replace(grid, name=name) for name, grid in _GRIDS.items()}
MIXES = {"q4_k_s": "q4_k", "q4_k_m": "q4_k", "q5_k_s": "q5_k", "q5_k_m": "q5_k"}  # and the usual type of each
BY_BITS = {4: "q4_k_m", 5: "q5_k_m", 6: "q6_k", 8: "q8_0"}
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}  # as llama-quantize has them


def block_length(grid: Grid) -> int:
    return SUPERBLOCK if grid.multiples else BLOCK


def usual_type(scheme: str) -> str:
    return MIXES.get(scheme, scheme)


def in_layer(scheme: str, linear: str, layer: int, layers: int, experts: int) -> str:
    """The type that llama-quantize gives a Linear of a model with this many layers, and experts in each."""
    if scheme not in MIXES:
        return scheme
    leaf, early = linear.rpartition(".")[2], layer < layers // 8
    if experts == 8 and leaf in ("k_proj", "v_proj", "o_proj"):
        return "q5_k" if leaf == "o_proj" else "q8_0"
    favoured = early or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    if scheme.endswith("_m") and leaf in ("v_proj", "down_proj") and favoured:
        return "q6_k"
    if scheme == "q4_k_s" and {"v_proj": layer < 4, "down_proj": early}.get(leaf):
        return "q5_k"
    return MIXES[scheme]


def at_end(scheme: str, head: bool) -> str:
    """The type of the head, or of a table of tokens that is not tied to it."""
    return "q6_k" if head and scheme != "q8_0" else usual_type(scheme)


def fitting(name: str, columns: int) -> str | None:
    """The type, or the one that stands in for it in rows of this length. None if they fit no blocks."""
    return None if columns % BLOCK else _FALLBACKS.get(name, name) if columns % SUPERBLOCK else name


def misfit_note(what: str, wanted: str, fitting: str | None) -> str:
    size = SUPERBLOCK if fitting else BLOCK
    return f"{size} does not divide the input width of {what}, so {wanted} gives way to {fitting or 'plain floats'}."
