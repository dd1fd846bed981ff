"""The rounding of `--effort best`: errors are fed back across rows as well as columns, and scales are tried for real.

The loss is `trace(E' G E H)` for errors E, with G the Hessian of the outputs, as in YAQA. Rows are rounded in a few
slices, and each slice aims at what would cancel the errors of those before it. Within a slice, columns go a group at
a time: every candidate scale is swept, and the one with the least loss stays.
"""

import torch
from torch import Tensor

from quantkit.grids import Grid, Quantized
from quantkit.hardware import tensor_cores
from quantkit.levels import widened
from quantkit.processors import Problem
from quantkit.processors.feedback import between_blocks, factorize, pick, sweep_columns
from quantkit.processors.statistics import diagonal

SLICES = 16
# G is estimated from few, noisy gradients, so its diagonal grows by these shares of itself and of its mean.
OUTPUT_SHRINKAGE, OUTPUT_DAMPING = 0.3, 0.1


def group_order(energy: Tensor, groups: int) -> Tensor:
    """Columns by falling energy, as far as that keeps each group together."""
    peaks, within = energy.unflatten(1, (groups, -1)).sort(descending=True, stable=True)
    among = peaks[..., 0].argsort(descending=True, stable=True)
    return (among[..., None] * within.shape[2] + pick(within, among)).flatten(1)


def round_two_sided(problem: Problem, weight: Tensor, root: Tensor, order: Tensor) -> Quantized:
    """`root` factorizes the inputs' Hessian in `order`, which comes from `group_order`."""
    sweeper = _GroupSweep(root, problem.grid)
    rows, size, feedback = _slices(weight, problem.outputs)
    errors = pick(weight, rows, order)  # each slice turns into its errors
    parts = []
    with tensor_cores():
        for start in range(0, rows.shape[1], size):
            part = slice(start, start + size)
            target = errors[:, part]
            if feedback is not None:
                target = target.baddbmm(feedback[:, part, :start], errors[:, :start])
            parts.append(problem.by_rows(sweeper.round, target))
            errors[:, part] -= parts[-1].dequantize()
    solved, back = Quantized.join_rows(parts), rows.argsort()
    groups = order[:, :: sweeper.size].argsort()
    zeros = None if solved.zeros is None else pick(solved.zeros, back, groups)
    return Quantized(pick(solved.codes, back, order.argsort()), pick(solved.scales, back, groups), zeros)


def _slices(weight: Tensor, outputs: Tensor | None) -> tuple[Tensor, int, Tensor | None]:
    """The order of the rows, how many make a slice, and what each takes in of the errors of earlier slices."""
    count, height, _ = weight.shape
    if outputs is None or outputs.ndim < 2:
        return torch.arange(height, device=weight.device).expand(count, -1), height, None
    steps = torch.linalg.vector_norm(weight, dim=2)  # a row's errors are in proportion to its weights
    steps = (steps / steps.mean(1, keepdim=True).clamp(min=1e-30)).clamp_(min=1e-6)
    costs = outputs * steps[:, None] * steps[..., None]
    energy = diagonal(costs)
    rows, size = energy.argsort(descending=True, stable=True), -(-height // SLICES)
    root, _ = factorize(costs, rows, OUTPUT_SHRINKAGE * energy + OUTPUT_DAMPING * energy.mean(1, keepdim=True))
    steps = steps.gather(1, rows)
    return rows, size, between_blocks(root, size).mul_(steps[..., None]).div_(steps[:, None])


class _GroupSweep:
    def __init__(self, root: Tensor, grid: Grid) -> None:
        self.grid, self.size = grid, grid.group_size or root.shape[1]
        self.ratios = torch.tensor(grid.search_ratios(), device=root.device)
        self.blocks = [slice(start, start + self.size) for start in range(0, root.shape[1], self.size)]
        self.roots = [root[:, block, block] for block in self.blocks]
        self.within = [block / diagonal(block)[..., None] for block in self.roots]
        self.between = between_blocks(root, self.size)
        self.one_group = torch.zeros(len(root), self.size, dtype=torch.int64, device=root.device)

    def round(self, weight: Tensor) -> Quantized:
        at_once = 1 << (21 if weight.is_cpu and self.size <= 256 else 26)  # candidates' weights; few stay in cache
        rows = max(1, at_once // (len(weight) * len(self.ratios) * self.size))
        return Quantized.join_rows([*map(self._round, weight.split(rows, 1))])

    def _round(self, weight: Tensor) -> Quantized:
        errors, (count, rows, _) = weight.mT.clone(memory_format=torch.contiguous_format), weight.shape
        places = torch.arange(rows, device=weight.device)
        codes, scales, zeros = [], [], []
        for block, root, within in zip(self.blocks, self.roots, self.within, strict=True):
            target = errors[:, block].baddbmm(self.between[:, block, : block.start], errors[:, : block.start])
            scale, zero = self.grid.candidates(target.mT, self.ratios)
            scale = scale.transpose(0, 1).reshape(count, -1, 1)
            zero = None if zero is None else zero.transpose(0, 1).reshape(count, -1, 1)
            trials = target.repeat(1, 1, len(self.ratios))  # each candidate as further rows
            tried = sweep_columns(trials, within, self.one_group, scale, zero, self.grid)
            losses = (root @ trials).square_().sum(1)
            best = places.add(losses.view(count, -1, rows).min(1, keepdim=True).indices, alpha=rows)
            codes.append(tried.view(torch.int8).gather(2, best.expand(-1, self.size, -1)).view(tried.dtype))
            scales.append(scale.gather(1, best.mT))
            errors[:, block].addcmul_(widened(codes[-1]), scales[-1].mT, value=-1)
            if zero is not None:
                zeros.append(zero.gather(1, best.mT))
                errors[:, block].addcmul_(zeros[-1].mT, scales[-1].mT)
        return self.grid.store(torch.cat(codes, 1).mT, torch.cat(scales, 2), torch.cat(zeros, 2) if zeros else None)
