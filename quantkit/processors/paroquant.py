"""ParoQuant (Liang et al., 2025): learned channel scales and rotations of pairs within each group, and then GPTQ.

No rounding is simulated. With error feedback, a group's error is about its squared steps times the sum of its columns'
pivots, and both are smooth in the angles and the scales.
"""

from dataclasses import replace

import torch
from torch import Tensor

from quantkit.processors import Problem, Solution
from quantkit.processors.balance import MOST_BALANCE, NORM, balance_channels
from quantkit.processors.feedback import damped_root
from quantkit.processors.gptq import gptq
from quantkit.processors.statistics import diagonal, sample_step
from quantkit.turns import Turns, by_group

STEPS = {"fast": 20, "balanced": 60, "best": 150}
ANGLE_RATE, SCALE_RATE = 0.25, 0.05
MOST_ROWS = 4096


def paroquant(problem: Problem, effort: str | None) -> Solution:
    weight = problem.weight.float()
    turns = _learned(problem, weight[:, :: sample_step(weight.shape[1], MOST_ROWS)], effort or "fast")
    scales = turns.scales.float()
    # Not on tensor cores: an outlier's rounding would spread over its group, and swamp the small eigenvalues.
    hessian = by_group(by_group(problem.hessian * scales, turns.matrices).mT * scales, turns.matrices)
    return replace(gptq(replace(problem, weight=turns.applied(weight), hessian=hessian), effort), turns=turns)


def _butterflies(energy: Tensor, size: int, rounds: int) -> Tensor:
    """Pairs `[B, rounds, K]` by which each channel of a group reaches every other. Large ones meet small first."""
    ranked, places = energy.unflatten(1, (-1, size)).argsort(stable=True), torch.arange(size, device=energy.device)
    strides = (size >> 1 + number % (size.bit_length() - 1) for number in range(rounds))
    orders = torch.stack([places.view(-1, 2, stride).mT.flatten() for stride in strides])
    return ranked[..., orders].transpose(1, 2).flatten(2).to(torch.int16)


def _learned(problem: Problem, weight: Tensor, effort: str) -> Turns:
    (count, _, columns), size, energy = weight.shape, problem.grid.group_size or 0, diagonal(problem.hessian)
    order = torch.arange(columns, device=weight.device).expand(count, -1)
    root = damped_root(problem.hessian, order, problem.damping, effort != "fast")[0]
    blocks = root.view(count, -1, size, columns // size, size).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
    hessians = blocks.mT @ blocks  # of each group, given that the later ones make up for its errors
    hessians /= diagonal(hessians).mean((1, 2))[:, None, None, None]
    logs = -balance_channels(weight, diagonal(hessians).flatten(1)).log()[:, None]
    weight = weight / torch.linalg.vector_norm(weight, dim=2, keepdim=True).clamp(min=1e-30) * columns**0.5
    del root, blocks

    pairs = _butterflies(energy, size, problem.grid.rounds)
    angles = torch.full_like(pairs[..., ::2], torch.pi / 4, dtype=torch.float32)  # as in a Hadamard matrix
    optimizer = torch.optim.Adam(
        [{"params": [angles], "lr": ANGLE_RATE}, {"params": [logs], "lr": SCALE_RATE}], betas=(0.9, 0.99)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS[effort])
    with torch.enable_grad():
        for _ in range(STEPS[effort]):
            loss = _loss(Turns(pairs, angles.requires_grad_(), logs.requires_grad_().exp(), size), weight, hessians)
            angles.grad, logs.grad = (
                each.nan_to_num_(0.0, 0.0, 0.0) for each in torch.autograd.grad(loss, (angles, logs))
            )
            optimizer.step()
            schedule.step()
    scales = logs.detach().exp().clamp_(MOST_BALANCE**-2, MOST_BALANCE**2)
    # Its reader rounds both to the type of the activations.
    return Turns(pairs, angles.detach().bfloat16().half(), scales.bfloat16().half(), size)


def _loss(turns: Turns, weight: Tensor, hessians: Tensor) -> Tensor:
    scales = turns.scales.view(*hessians.shape[:3], 1)
    squares = (weight.unflatten(2, hessians.shape[1:3]).transpose(1, 2) @ (turns.matrices / scales)).square()
    steps = (squares.pow(NORM // 2).sum(3) + 1e-30).pow(2 / NORM).sum(2)
    moved = turns.matrices * scales
    pivots = diagonal(torch.linalg.cholesky_ex((moved.mT @ hessians @ moved).flip(2, 3)).L).square()
    return (steps.log() + pivots.sum(2).log()).sum()
