"""Channel factors, which give finer steps to the columns whose errors cost most."""

import torch
from torch import Tensor

from quantkit.processors import Problem
from quantkit.processors.statistics import diagonal, median

MOST_BALANCE = 16.0
NORM = 6  # of a group's numbers, as a smooth stand-in for their peak
ROUNDS = 6


def normalized(logs: Tensor) -> Tensor:
    """Bounded factors with geometric mean 1, from their logarithms."""
    return (logs - logs.mean(-1, keepdim=True)).exp_().clamp_(1 / MOST_BALANCE, MOST_BALANCE)


def balance_channels(weight: Tensor, pivots: Tensor) -> Tensor:
    """Factors `[B, K]` in closed form.

    The error is about `sum(pivots / f^2) * sum(size * f^2)`, which is least at `f = (pivots / size) ** (1/4)`.
    A slightly smaller power measures better.
    """
    size = (_row_sizes(weight).pow(-2)[:, None] @ weight.square())[:, 0]
    return normalized((pivots.log() - (size + 1e-3 * size.mean(1, keepdim=True) + 1e-30).log()) * 0.2)


def _row_sizes(matrix: Tensor, norm: float = 2) -> Tensor:
    return torch.linalg.vector_norm(matrix, norm, dim=2).clamp_(min=1e-15)


class _Rounding:
    """The error of rounding a matrix whose columns are multiplied by f, with steps that follow each group's peak.

    It is about the sum, over rows and groups, of `row_cost * peak(matrix * f)^2 * sum(column_cost / f^2)`.
    """

    def __init__(self, matrix: Tensor, row_costs: Tensor | float, column_costs: Tensor, groups: int, bits: int) -> None:
        peaks = _row_sizes(matrix, float("inf"))
        costs = row_costs * peaks.square()
        largest = costs.amax(1, keepdim=True).clamp_(min=1e-30), column_costs.amax(1, keepdim=True).clamp_(min=1e-30)
        self.log_size = largest[0].log() + largest[1].log() - bits * 1.386  # log 4
        self.rows, self.columns = (
            (costs / largest[0])[:, None, :, None],
            (column_costs / largest[1]).unflatten(1, (groups, -1)),
        )
        powers = (matrix / peaks[..., None]).square_().pow_(NORM // 2).unflatten(2, (groups, -1)).transpose(1, 2)
        self.powers = powers if len(powers) == 1 else powers.contiguous()  # [B, G, N, g]; a product would copy a stack

    def pulls(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithms of what each factor's growth gains in its own column, and loses by raising peaks."""
        factors = factors.view_as(self.columns)
        sums = (self.powers @ factors.pow(NORM)[..., None]).add_(1e-30)  # [B, G, N, 1]
        steps, costs = sums.pow(2 / NORM) * self.rows, self.columns / factors.square()
        harm = ((steps / sums).mT @ self.powers).flatten(1)
        harm = (harm + 1e-3 * median(harm)).view_as(costs) * factors.pow(NORM) * costs.sum(2, keepdim=True)
        gain, loss = ((pull.flatten(1) + 1e-30).log_() + self.log_size for pull in (costs * steps.sum(2), harm))
        return gain, loss


def balance_groups(problem: Problem, weight: Tensor, pivots: Tensor) -> Tensor:
    """Factors `[B, K]` for steps that follow each group's peak, not its mean.

    Inputs that are rounded too get divided by the factors, so as in SmoothQuant their error pulls the other way.
    This iterates the condition for the least sum, and stops a little short of it, which measures better.
    """
    grid, columns, outputs = problem.grid, weight.shape[2], problem.outputs
    costs = _row_sizes(weight).pow(-2) if outputs is None else outputs.diagonal() if outputs.ndim == 2 else outputs
    weights, inputs = _Rounding(weight, costs, pivots, grid.groups(columns), grid.bits), None
    if grid.inputs and (tokens := problem.tokens) is not None:
        stands_for = median(diagonal(problem.hessian)) / median(tokens.square().sum(1)).clamp_(min=1e-30)
        reach = (costs[..., None, :] @ weight.square())[:, 0]
        inputs = _Rounding(tokens, stands_for, reach, grid.inputs.groups(columns), grid.inputs.bits)
    factors = torch.ones_like(pivots)
    for _ in range(ROUNDS):
        up, down = weights.pulls(factors)
        if inputs:
            gain, loss = inputs.pulls(1 / factors)
            up, down = up.logaddexp(loss), down.logaddexp(gain)
        factors = normalized(factors.log() + (up - down) / (NORM + 2))
    return factors.pow(0.85)
