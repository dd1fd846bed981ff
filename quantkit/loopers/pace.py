"""How long a trellis will take without Triton, from a few tiles and one matrix product."""

import time
from collections.abc import Callable
from math import prod

import torch

from quantkit import kernels
from quantkit.errors import duration
from quantkit.kernels import trellis
from quantkit.plan import Plan
from quantkit.rings import padded

_SIDE = 1024


def warning(plan: Plan, finished: int) -> str | None:
    """For a run that has `finished` layers behind it."""
    model, grid = plan.model, next(iter(plan.declaration.grids.values()))
    if not (grid.codebook and plan.sample and kernels.on(model.device) is kernels.twins):
        return None
    groups = [(max(group.experts, 1), group) for tree in plan.trees[finished:] for group in tree.every_group]
    left = 1 - finished / len(plan.trees)
    heads = [task.table.shape for task in plan.tables.tasks if task.table.codec.grid.codebook]
    weights = sum(prod(map(padded, shape)) for shape in plan.declaration.shapes.values()) * left
    tiles = (weights + sum(prod(map(padded, shape)) for shape in heads)) / 256
    some = torch.linspace(-1, 1, 256, device=model.device).expand(2 if model.device.type == "cpu" else 64, -1)
    search = _seconds(lambda: trellis.search(some, grid.bits, "mul1")) / len(some)

    # A token passes a Linear some 2.5 times and adds to its Hessian. All that doubles for drift, and for gradients.
    active = max(model.size("num_experts_per_tok"), 1)
    products = sum(min(count, active) * group.columns * (2.5 * group.rows + group.columns) for count, group in groups)
    products *= plan.sample.tokens * (1 + plan.corrects_drift + plan.measures_sensitivity + plan.recipe.has_target)
    square = torch.ones(_SIDE, _SIDE, dtype=model.dtype, device=model.device)
    seconds = tiles * search + products * _seconds(lambda: square @ square) / _SIDE**3
    return f"Without a GPU and Triton, exl3 is slow. This run will take about {duration(seconds)}."


def _seconds(task: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        task().cpu()
        times.append(time.perf_counter() - began)
    return sorted(times)[2]
