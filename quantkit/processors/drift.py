"""Drift correction: moving a weight so that it undoes errors which the quantized Linears before it have made.

With D the amount by which the outputs miss the original model's, the least-squares move is `D'X H^-1`. Part of that
fits only the calibration tokens. So it is fitted on each half of them and scored on the other.
"""

import torch
from torch import Tensor

from quantkit.hardware import tensor_cores
from quantkit.processors.feedback import cholesky
from quantkit.processors.statistics import diagonal, median

RIDGE = 0.2  # shares of the Hessian's diagonal, and of its median, that are added to it
SINK_STREAM, SINK_EMPHASIS = 15.0, 16.0  # a token whose stream is that many times the median is a sink
LARGE_STREAM = {False: 15.0, True: 3.0}  # times the median, by whether the model has experts; each as it measures best


def most_strength(effort: str | None, bits: int) -> float:
    """Later Linears get their turn at the same errors, so less than the best move for this one is best for the model.

    Only `best` on coarse grids, where the drift is largest, measures better with all of it.
    """
    return 1.0 if effort == "best" and bits < 4 else 0.75


def sink_emphasis(stream: Tensor) -> Tensor:
    """What to multiply each token's inputs by, as a column.

    Every token attends to a sink's key and value, but a norm leaves its inputs no larger than the others'. Unless it
    counts for more, the correction moves them at will.
    """
    sizes = torch.linalg.vector_norm(stream, dim=1, keepdim=True).float()
    return torch.where(sizes > SINK_STREAM * sizes.median(), SINK_EMPHASIS, 1.0)


def relevance(stream: Tensor, experts: bool) -> Tensor:
    """How much of each token's gap in the residual stream is worth closing, as a column.

    Norms read the stream, so a gap matters in proportion to it. An attention sink's can be a thousand times as large
    as other tokens', and would otherwise have the whole correction to itself.
    """
    sizes = torch.linalg.vector_norm(stream, dim=1, keepdim=True).float()
    return (LARGE_STREAM[experts] * sizes.median() / sizes).nan_to_num_(1.0).clamp_(max=1).to(stream.dtype)


class Drift:
    """The running sums `X'M` over two halves of the tokens.

    M is what the inputs miss or, with `of_outputs`, what the outputs do.
    """

    def __init__(self, weight: Tensor, of_outputs: bool) -> None:
        self._of_outputs, (count, rows, columns) = of_outputs, weight.shape
        self.sums = weight.new_zeros(2, count, columns, rows if of_outputs else columns, dtype=torch.float32)

    def add(self, half: int, x: Tensor, miss: Tensor) -> None:
        self.sums[half] += x.T @ miss

    def correct(self, weight: Tensor, hessian: Tensor, most: float) -> tuple[Tensor, Tensor]:
        """The weights to aim at, in float32, and the strength that each matrix was moved with."""
        weight, damped, energy = weight.float(), hessian.clone(), diagonal(hessian)
        diagonal(damped).add_(RIDGE * (energy + median(energy))).clamp_(min=1e-30)
        lower, failed = cholesky(damped)
        del damped
        with tensor_cores():
            first, second = (torch.linalg.solve_triangular(lower, sums, upper=False) for sums in self.sums)
            move = torch.linalg.solve_triangular(lower.mT, first + second, upper=True)
            if not self._of_outputs:
                first, second, move = (part @ weight.mT for part in (first, second, move))
        # In these whitened terms, the product of the halves is what one half's move gains on the other's tokens.
        strength = 4 * (first * second).sum((1, 2)) / first.add_(second).square_().sum((1, 2))
        strength = torch.where(failed, 0.0, strength.nan_to_num(0.0).clamp(0, 1) * most)
        return weight.addcmul(move.nan_to_num_(0.0, 0.0, 0.0).mT, strength[:, None, None]), strength
