"""Rounding activations as an engine does while it runs, and the scales that are calibrated for that."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.grids import Grid, power_above
from quantkit.levels import E4M3


def static_scale(peak: Tensor, grid: Grid) -> Tensor:
    """The scale that covers `peak`, rounded up to 8 bits, which every model's type holds. A unit is a power of two.

    More room would cost precision: beside an attention sink, the other tokens are close to the smallest codes.
    """
    scale = torch.where(peak > 0, peak.float(), 1.0) / grid.levels.high
    if grid.scale_format == "e4m3":
        return power_above((scale / E4M3.high).clamp_(2.0**-60, 2.0**60))
    return ((scale.clamp_(2.0**-14, 2.0**15).view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)


def rounded(x: Tensor, grid: Grid, scale: Tensor | None = None, zero: Tensor | None = None) -> Tensor:
    """`x` on the grid. A static one needs its `scale`; the others choose theirs by compressed-tensors' rules."""
    columns = x.shape[-1]
    size = grid.group_size or columns
    groups = pad(x.float(), (0, -columns % size)).unflatten(-1, (-1, size))
    if scale is None or grid.scale_format == "e4m3":
        scale, zero = _dynamic(groups, grid, scale)
    values = grid.levels.nearest_(groups / scale, zero).mul_(scale)
    return values.flatten(-2)[..., :columns].to(x.dtype)


def _dynamic(groups: Tensor, grid: Grid, unit: Tensor | None) -> tuple[Tensor, Tensor | None]:
    (low, high, *_), axes = grid.levels, (-1,) if grid.block_rows == 1 else ()
    least, most = groups.amin(axes, keepdim=True).clamp_(max=0), groups.amax(axes, keepdim=True).clamp_(min=0)
    if not grid.symmetric:
        scale = ((most - least) / (high - low)).clamp_(min=1e-30)
        return scale, (low - least / scale).round_().clamp_(low, high)
    peak = torch.maximum(most, -least).clamp_(min=1e-30)
    if grid.scale_format == "ue8m0":  # the peak lands in the top octave, or in the one below from 1.75 on
        octave = ((peak.view(torch.int32) + 0x200000) & 0x7F800000).view(torch.float32)
        return octave / 2 ** (int(high).bit_length() - 1), None
    if unit is not None:
        return E4M3.nearest_(peak / high / unit).clamp_(min=2.0**-9).mul_(unit), None
    return peak / ((high - low) / 2), None
