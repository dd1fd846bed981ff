"""Products on a GPU whose inputs are rounded too. One kernel finds their scales and rounds them, as `rounded` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.grids import Grid
from quantkit.kernels.gpu import nearest
from quantkit.kernels.inference import gpu
from quantkit.kernels.inference.launching import follow, launch, properties
from quantkit.kernels.inference.matrix import CHUNK, Matrix
from quantkit.levels import FP8

FEW_TOKENS = 16  # up to here the matmul that decodes is faster than torch's scaled one


def rounds(grid: Grid) -> bool:
    size = grid.group_size or 1
    return grid.symmetric and (grid.static or grid.block_rows == 1) and size & (size - 1) == 0


@triton.jit(do_not_specialize=["pitch"])
def _round(
    x: tl.tensor, static: tl.tensor, out: tl.tensor, scales: tl.tensor, columns: tl.tensor, pitch: tl.tensor,
    LEVELS: tl.constexpr, FORMAT: tl.constexpr, OCTAVE: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Gives FP8 codes and their `scales [G, pitch]` if there is a place for those, else the rounded numbers."""
    follow(EARLY)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    k = group * SIZE + tl.arange(0, SIZE)[None, :]
    at = tl.program_id(0).to(tl.int64) * columns + k
    exact = tl.load(x + at, k < columns, 0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(exact), 1, keep_dims=True), 1e-30)
    if FORMAT == "ue8m0":
        scale = ((peak.to(tl.int32, bitcast=True) + 0x200000) & 0x7F800000).to(tl.float32, bitcast=True) * OCTAVE
    elif static is None:
        scale = tl.div_rn(peak, (LEVELS[1] - LEVELS[0]) / 2)
    elif FORMAT == "e4m3":
        share = tl.div_rn(tl.div_rn(peak, LEVELS[1]), tl.load(static))
        scale = tl.maximum(nearest(share, -448.0, 448.0, 3, 2.0**-6), 2.0**-9) * tl.load(static)
    else:
        scale = tl.zeros_like(peak) + tl.load(static)
    if scales is None:
        level = nearest(tl.div_rn(exact, scale), LEVELS[0], LEVELS[1], LEVELS[2], LEVELS[3])
        tl.store(out + at, level * scale, k < columns)
    else:  # the cast saturates
        tl.store(out + at, exact * (1 / scale), k < columns)
        tl.store(scales + group * pitch + tl.program_id(0), scale, group * SIZE < columns)


def round_inputs(x: Tensor, grid: Grid, static: Tensor | None, out: Tensor, scales: Tensor | None = None) -> Tensor:
    size = grid.group_size or triton.next_power_of_2(x.shape[1])
    groups, octave = max(1, 2048 // size), 2.0 ** (1 - int(grid.levels.high).bit_length())
    launch(
        _round, (len(x), triton.cdiv(x.shape[1], size * groups)), x, static, out, scales, x.shape[1], len(out),
        tuple(grid.levels), grid.scale_format, octave, size, groups, num_warps=min(16, max(4, size // 1024)),
    )  # fmt: skip
    return out


def _torch_takes(x: Tensor, matrix: Matrix, inputs: Grid) -> bool:
    """Whether its scaled matmul has a kernel for these scales."""
    layout, capability = matrix.layout, properties(x.device).capability
    if not (layout.grid.is_fp8 and inputs.is_fp8 and x.dtype == torch.bfloat16):
        return False
    if matrix.scales is None and not inputs.group_size:
        return capability >= (8, 9) and layout.rows % 16 == layout.columns % 16 == 0
    blocks = layout.grid.block_rows == layout.run == inputs.group_size == CHUNK
    recent = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    return blocks and recent and capability == (9, 0) and layout.rows % CHUNK == layout.columns % (4 * CHUNK) == 0


def matmul(x: Tensor, matrix: Matrix, bias: Tensor | None, chosen: Tensor | None, static: Tensor | None) -> Tensor:
    grid, (tokens, columns) = matrix.layout.grid.inputs, x.shape
    assert grid
    if chosen is not None or tokens <= FEW_TOKENS or not _torch_takes(x, matrix, grid):
        return gpu.matmul(round_inputs(x, grid, static, torch.empty_like(x)), matrix, bias, chosen)
    padded = tokens + -tokens % 4  # as cuBLAS wants them for blocks
    scales = x.new_empty(grid.groups(columns), padded, dtype=torch.float32)
    codes = round_inputs(x, grid, static, x.new_empty(padded, columns, dtype=FP8), scales)
    if matrix.scales is None:
        assert matrix.gains is not None
        both = scales.view(-1, 1), matrix.gains[None]
    else:
        both = scales.T, matrix.scales[:, ::CHUNK].T.contiguous().T
    result = torch._scaled_mm(codes, matrix.codes.view(FP8).T, *both, out_dtype=x.dtype)[:tokens]
    return result if bias is None else result.add_(bias)
