"""Channel factors, which give finer steps to the columns whose errors cost most."""

import torch
from torch import Tensor

MOST_BALANCE = 16.0
NORM = 6  # of a group's weights, as a smooth stand-in for their peak
ROUNDS = 6


def normalized(logs: Tensor) -> Tensor:
    """Bounded factors with geometric mean 1, from their logarithms."""
    return (logs - logs.mean()).exp_().clamp_(1 / MOST_BALANCE, MOST_BALANCE)


def balance_channels(weight: Tensor, pivots: Tensor) -> Tensor:
    """Factors `[K]` in closed form.

    The error is about `sum(pivots / f^2) * sum(size * f^2)`, which is least at `f = (pivots / size) ** (1/4)`.
    A slightly smaller power measures better.
    """
    rows = torch.linalg.vector_norm(weight, dim=1).clamp_(min=1e-15)
    size = rows.pow(-2) @ weight.square()
    return normalized((pivots.log() - (size + 1e-3 * size.mean() + 1e-30).log()) * 0.2)


def balance_groups(weight: Tensor, pivots: Tensor, groups: int, row_costs: Tensor | None) -> Tensor:
    """Factors `[K]` for steps that follow each group's peak, not its mean.

    The error is about the sum, over rows and groups, of `cost * sum(pivots / f^2) * peak(weight * f)^2`. This
    iterates the condition for its minimum, and stops a little short of it, which measures better.
    """
    peaks = torch.linalg.vector_norm(weight, float("inf"), dim=1).clamp_(min=1e-15)
    if row_costs is None:
        row_costs = torch.linalg.vector_norm(weight, dim=1).clamp_(min=1e-15).pow(-2)
    costs = row_costs * peaks.square()
    costs = (costs / costs.max().clamp(min=1e-30))[:, None]
    powers = (weight / peaks[:, None]).square_().pow_(NORM // 2).unflatten(1, (groups, -1)).transpose(0, 1)  # [G, N, g]
    pivots = (pivots / pivots.max()).view(groups, -1)
    factors = torch.ones_like(pivots)
    for _ in range(ROUNDS):
        sums = (powers @ factors.pow(NORM)[..., None]).add_(1e-30)  # [G, N, 1]
        steps = sums.pow(2 / NORM) * costs
        gain = pivots * steps.sum(1) / (pivots / factors.square()).sum(1, keepdim=True)
        harm = ((steps / sums).mT @ powers)[:, 0]
        logs = (gain + 1e-30).log() - (harm + 1e-3 * harm.median() + 1e-30).log()
        factors = normalized(logs / (NORM + 2))
    return factors.flatten().pow(0.85)
