"""The rounding of `--effort best`: errors are fed back across rows as well as columns, and scales are tried for real.

The loss is `trace(E' G E H)` for errors E, with G the Hessian of the outputs, as in YAQA. Rows are rounded in a few
slices, and each slice aims at what would cancel the errors of those before it. Within a slice, columns go a group at
a time: every candidate scale is swept, and the one with the least loss stays.
"""

import torch
from torch import Tensor

from quantkit.grids import IntGrid, Quantized
from quantkit.hardware import tensor_cores
from quantkit.processors.feedback import factorize, sweep_columns

SLICES = 16
# G is estimated from few, noisy gradients, so its diagonal grows by these shares of itself and of its mean.
OUTPUT_SHRINKAGE, OUTPUT_DAMPING = 0.3, 0.1


def group_order(energy: Tensor, groups: int) -> Tensor:
    """Columns by falling energy, as far as that keeps each group together."""
    peaks, within = energy.view(groups, -1).sort(dim=1, descending=True, stable=True)
    among = peaks[:, 0].argsort(descending=True, stable=True)
    return (among[:, None] * within.shape[1] + within[among]).flatten()


def round_two_sided(weight: Tensor, root: Tensor, order: Tensor, outputs: Tensor | None, grid: IntGrid) -> Quantized:
    """`root` factorizes the inputs' Hessian in `order`, which comes from `group_order`."""
    sweeper = _GroupSweep(root, grid)
    rows, size, feedback = _slices(weight, outputs)
    errors = weight[rows[:, None], order]  # each slice turns into its errors
    parts = []
    with tensor_cores():
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            target = errors[part]
            if feedback is not None:
                target = target.addmm(feedback[part, :start], errors[:start])
            parts.append(sweeper.round(target))
            errors[part] -= parts[-1].dequantize()
    solved, back = Quantized.stack(parts), rows.argsort()[:, None]
    groups = order[:: sweeper.size].argsort()
    zeros = None if solved.zeros is None else solved.zeros[back, groups]
    return Quantized(solved.codes[back, order.argsort()], solved.scales[back, groups], zeros)


def _slices(weight: Tensor, outputs: Tensor | None) -> tuple[Tensor, int, Tensor | None]:
    """The order of the rows, how many make a slice, and what each takes in of the errors of earlier slices."""
    if outputs is not None and outputs.ndim == 2:
        steps = torch.linalg.vector_norm(weight, dim=1)  # a row's errors are in proportion to its weights
        steps = (steps / steps.mean()).clamp_(min=1e-6)
        costs = outputs * steps * steps[:, None]
        energy = costs.diagonal()
        rows, size = energy.argsort(descending=True, stable=True), -(-len(weight) // SLICES)
        if (root := factorize(costs, rows, OUTPUT_SHRINKAGE * energy + OUTPUT_DAMPING * energy.mean())) is not None:
            return rows, size, _between_blocks(root, size).mul_(steps[rows, None]).div_(steps[rows])
    return torch.arange(len(weight), device=weight.device), len(weight), None


def _between_blocks(root: Tensor, size: int) -> Tensor:
    """How far a block's best values move for each error in the blocks before it. Uses up `root`."""
    for start in range(size, len(root), size):
        block = slice(start, start + size)
        root[block, :start] = torch.linalg.solve_triangular(root[block, block], root[block, :start], upper=False)
    return root


class _GroupSweep:
    def __init__(self, root: Tensor, grid: IntGrid) -> None:
        self.grid, self.size = grid, grid.group_size or len(root)
        self.ratios = torch.tensor(grid.search_ratios(), device=root.device)
        self.roots = [
            root[start : start + self.size, start : start + self.size] for start in range(0, len(root), self.size)
        ]
        self.within = [block / block.diagonal()[:, None] for block in self.roots]
        self.between = _between_blocks(root, self.size)
        self.one_group = torch.zeros(self.size, dtype=torch.int64, device=root.device)

    def round(self, weight: Tensor) -> Quantized:
        at_once = 1 << (21 if weight.is_cpu and self.size <= 256 else 26)  # candidates' weights; few stay in cache
        return Quantized.stack([*map(self._round, weight.split(max(1, at_once // (len(self.ratios) * self.size))))])

    def _round(self, weight: Tensor) -> Quantized:
        errors, rows = weight.T.clone(memory_format=torch.contiguous_format), len(weight)
        places = torch.arange(rows, device=weight.device)
        codes, scales, zeros = [], [], []
        for group, start in enumerate(range(0, len(errors), self.size)):
            block = slice(start, start + self.size)
            target = errors[block].addmm(self.between[block, :start], errors[:start])
            scale, zero = self.grid.candidates(target.T, self.ratios)
            scale, zero = scale.view(-1, 1), None if zero is None else zero.view(-1, 1)
            trials = target.repeat(1, len(self.ratios))  # each candidate as further rows
            tried = sweep_columns(trials, self.within[group], self.one_group, scale, zero, self.grid)
            losses = (self.roots[group] @ trials).square_().sum(0)
            best = places.add(losses.view(-1, rows).min(0).indices, alpha=rows)
            codes.append(tried.index_select(1, best))
            scales.append(scale.index_select(0, best))
            errors[block].addcmul_(codes[-1], scales[-1].T, value=-1)
            if zero is not None:
                zeros.append(zero.index_select(0, best))
                errors[block].addcmul_(zeros[-1].T, scales[-1].T)
        return self.grid.store(torch.cat(codes).T, torch.cat(scales, 1), torch.cat(zeros, 1) if zeros else None)
