"""Moving channel factors into the module that makes an input, so that the layer computes what it did before."""

import torch
from torch import Tensor

from quantkit.model.tree import Absorber


def fold(absorber: Absorber, values: Tensor, balance: Tensor, offset: float = 0.0) -> Tensor:
    """`values [B, channels, ...]` (a norm's weight, a bias, or a Linear's scales) with the absorber's channels
    divided by `balance [B, K]`."""
    channels = absorber.channels(balance.shape[1], balance.device)
    factors = balance.unflatten(1, (-1, absorber.repeat, absorber.run))[:, :, 0]
    factors = factors.reshape(len(balance), -1, *[1] * (values.ndim - 2))
    folded = values.clone()
    folded[:, channels] = ((values[:, channels].float() + offset) / factors - offset).to(values.dtype)
    return folded


def storable(absorber: Absorber, values: Tensor, wanted: Tensor, exact: bool = False) -> Tensor:
    """The factors nearest to `wanted` that `values` can take in. 1 where they would overflow or lose their digits.

    `exact` ones are powers of two that round nothing, so that a dense matrix can be scaled by them as well.
    """
    pooled = wanted.unflatten(1, (-1, absorber.repeat, absorber.run)).pow(4).mean(2).pow(0.25).flatten(1)
    if exact:
        pooled = pooled.log2().round_().exp2_()
    channels = absorber.channels(wanted.shape[1], wanted.device)
    folded = fold(absorber, values, absorber.spread(pooled), absorber.offset)
    real = (values[:, channels].float() + absorber.offset) / (folded[:, channels].float() + absorber.offset)
    drift = (real.view(*pooled.shape, -1) / pooled[..., None] - 1).abs().amax(2)
    if absorber.kind == "rows":  # each scale of a row rounds on its own, so there is no one real factor
        return absorber.spread(torch.where(drift < 2**-7, pooled, 1.0))
    return absorber.spread(torch.where(drift == 0 if exact else drift < 0.1, real, 1.0))
