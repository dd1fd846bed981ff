"""Codes for rows of a table of tokens or of a head. Each row is solved on its own."""

from torch import Tensor

from quantkit.grids import Grid
from quantkit.processors import Problem, Solution
from quantkit.processors.gptq import gptq
from quantkit.processors.rtn import rtn

DAMPING = 0.02  # more would spare the lookups of a tied table, but they gain less than its logits lose


def quantize_rows(weight: Tensor, grid: Grid, hessian: Tensor | None) -> Solution:
    """For `weight [1, N, K]`, and the Hessian of the final hidden states if it is to be calibrated."""
    if hessian is not None:
        return gptq(Problem(weight, hessian, grid, DAMPING), "fast")
    return Solution(rtn(weight, grid))
