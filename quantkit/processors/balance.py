"""Channel factors, which give finer steps to the columns whose errors cost most."""

import torch
from torch import Tensor

from quantkit.processors.statistics import median

MOST_BALANCE = 16.0
NORM = 6  # of a group's weights, as a smooth stand-in for their peak
ROUNDS = 6


def normalized(logs: Tensor) -> Tensor:
    """Bounded factors with geometric mean 1, from their logarithms."""
    return (logs - logs.mean(-1, keepdim=True)).exp_().clamp_(1 / MOST_BALANCE, MOST_BALANCE)


def balance_channels(weight: Tensor, pivots: Tensor) -> Tensor:
    """Factors `[B, K]` in closed form.

    The error is about `sum(pivots / f^2) * sum(size * f^2)`, which is least at `f = (pivots / size) ** (1/4)`.
    A slightly smaller power measures better.
    """
    rows = torch.linalg.vector_norm(weight, dim=2).clamp_(min=1e-15)
    size = (rows.pow(-2)[:, None] @ weight.square())[:, 0]
    return normalized((pivots.log() - (size + 1e-3 * size.mean(1, keepdim=True) + 1e-30).log()) * 0.2)


def balance_groups(weight: Tensor, pivots: Tensor, groups: int, row_costs: Tensor | None) -> Tensor:
    """Factors `[B, K]` for steps that follow each group's peak, not its mean.

    The error is about the sum, over rows and groups, of `cost * sum(pivots / f^2) * peak(weight * f)^2`. This
    iterates the condition for its minimum, and stops a little short of it, which measures better.
    """
    peaks = torch.linalg.vector_norm(weight, float("inf"), dim=2).clamp_(min=1e-15)
    if row_costs is None:
        row_costs = torch.linalg.vector_norm(weight, dim=2).clamp_(min=1e-15).pow(-2)
    costs = row_costs * peaks.square()
    costs = (costs / costs.amax(1, keepdim=True).clamp(min=1e-30))[:, None, :, None]
    powers = (weight / peaks[..., None]).square_().pow_(NORM // 2).unflatten(2, (groups, -1)).transpose(1, 2)
    powers = powers if len(powers) == 1 else powers.contiguous()  # [B, G, N, g]; each product would copy a stack
    pivots = (pivots / pivots.amax(1, keepdim=True)).unflatten(1, (groups, -1))
    factors = torch.ones_like(pivots)
    for _ in range(ROUNDS):
        sums = (powers @ factors.pow(NORM)[..., None]).add_(1e-30)  # [B, G, N, 1]
        steps = sums.pow(2 / NORM) * costs
        gain = (pivots * steps.sum(2) / (pivots / factors.square()).sum(2, keepdim=True)).flatten(1)
        harm = ((steps / sums).mT @ powers).flatten(1)
        logs = (gain + 1e-30).log() - (harm + 1e-3 * median(harm) + 1e-30).log()
        factors = normalized(logs / (NORM + 2)).view_as(pivots)
    return factors.flatten(1).pow(0.85)
