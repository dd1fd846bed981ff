"""Codes for rows of a table of tokens or of a head. Each row is solved on its own."""

import torch
from torch import Tensor

from quantkit.grids import Grid
from quantkit.processors import Problem, Solution
from quantkit.processors.gptq import gptq
from quantkit.processors.rtn import choose_scales, round_with

# Damping weighs a row's own error, which is all that a lookup sees, against that of the logits.
DAMPING, TIED_DAMPING = 0.01, 0.1


def quantize_rows(weight: Tensor, grid: Grid, hessian: Tensor | None, tied: bool) -> Solution:
    """For `weight [1, N, K]`, and the Hessian of the final hidden states if it is to be calibrated."""
    if hessian is not None:
        return gptq(Problem(weight, hessian, grid, TIED_DAMPING if tied else DAMPING), "fast")
    equal = torch.ones(weight.shape[::2], device=weight.device)
    return Solution(round_with(weight, grid, *choose_scales(weight, grid, [slice(None)], equal)))
