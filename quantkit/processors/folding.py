"""Moving channel factors into the module that makes an input, so that the layer computes what it did before."""

import torch
from torch import Tensor

from quantkit.grids import Grid
from quantkit.model.tree import Absorber


def fold(absorber: Absorber, values: Tensor, balance: Tensor, offset: float = 0.0, grid: Grid | None = None) -> Tensor:
    """`values [B, channels, ...]` with the absorber's channels divided by `balance [B, K]`.

    They are a norm's weight, a bias, or the scales of a Linear on `grid`.
    """
    channels = absorber.channels(balance.shape[1], balance.device)
    factors = absorber.gathered(balance).reshape(len(balance), -1, *[1] * (values.ndim - 2))
    folded, exact = values.clone(), (values[:, channels].float() + offset) / factors - offset
    folded[:, channels] = (grid.snap(exact) if grid else exact).to(values.dtype)
    return folded


def storable(
    absorber: Absorber, values: Tensor, wanted: Tensor, exact: bool = False, grid: Grid | None = None
) -> Tensor:
    """The factors nearest to `wanted` that `values` can take in. 1 where they would overflow or lose their digits.

    `exact` ones are powers of two that round nothing, so that a dense matrix can be scaled by them as well. Scales
    with few bits take no others.
    """
    pooled = wanted.unflatten(1, (-1, absorber.repeat, absorber.run)).pow(4).mean(2).pow(0.25).flatten(1)
    if exact or (grid and grid.scale_format in ("ue8m0", "e4m3")):
        pooled = pooled.log2().round_().exp2_()
    channels = absorber.channels(wanted.shape[1], wanted.device)
    folded = fold(absorber, values, absorber.spread(pooled), absorber.offset, grid)
    real = (values[:, channels].float() + absorber.offset) / (folded[:, channels].float() + absorber.offset)
    drift = (real.view(*pooled.shape, -1) / pooled[..., None] - 1).abs().amax(2)
    if absorber.kind == "rows":  # each scale of a row rounds on its own, so there is no one real factor
        return absorber.spread(torch.where(drift < 2**-7, pooled, 1.0))
    return absorber.spread(torch.where(drift == 0 if exact else drift < 0.1, real, 1.0))
