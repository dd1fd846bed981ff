"""Mixed widths to a target: the rules that give the least KL within a size."""

from collections import defaultdict
from itertools import groupby
from math import ceil, floor, inf, log2
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats import lora
from quantkit.grids import Grid
from quantkit.loopers.backward import outlets
from quantkit.loopers.output import most_bytes_beside_tensors
from quantkit.mixing.knapsack import choose
from quantkit.mixing.units import Unit, units
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.tree import InputGroup, with_seconds
from quantkit.plan import Plan
from quantkit.processors.exl3 import ERRORS
from quantkit.recipe import Recipe, Rule
from quantkit.schemes import PAROQUANT, PER_CHANNEL, TRELLIS, name_of

TRIAL_BITS = 4
# The KL of integers of 2 to 8 bits beside that of 4, and how it grows when a group doubles.
INTEGERS = [28, 4.3, 1, 0.26, 0.067, 0.017, 0.0045]
GROUP_GROWTH = 1.22
HEDGE = 0.15  # of a usual weight's sensitivity, added to each: other text needs some of what the data leaves idle


def provisional(recipe: Recipe) -> Recipe:
    """For a target, the one width at which the model is checked and measured."""
    if not recipe.has_target:
        return recipe
    if recipe.scheme not in (None, TRELLIS, "w4a8", "w8a8"):
        raise QuantkitError(f"A target needs exl3 or an integer scheme. {recipe.scheme} has only one width.")
    if recipe.format in ("qqq", PAROQUANT):
        raise QuantkitError(f"The format {recipe.format} has only one width, so it takes no target.")
    scheme = "w4a8" if recipe.scheme == "w8a8" else recipe.scheme
    return recipe.model_copy(update={"bits": TRIAL_BITS, "scheme": scheme})


class Mix:
    """Refuses a target that is out of reach."""

    def __init__(self, plan: Plan, wanted: Recipe, source: Checkpoint, summary: dict[str, Any]) -> None:
        self.plan, self.units = plan, units(plan, keeps_groups=wanted.group_size is not None)
        self.bits, self.size = wanted.target_bits, wanted.target_size
        open_now = sum(unit.now for unit in self.units)
        least, most = (sum(pick(unit.sizes.values()) for unit in self.units) for pick in (min, max))
        coded, weights = plan.coded_bytes - open_now, plan.coded_weights
        folder = plan.sizes["output_bytes"] - open_now + _beside_tensors(plan, source, summary)
        self.budget = min(most, self.size - folder if self.size else floor((self.bits or 0) * weights / 8) - coded)
        if self.budget < least:
            raise QuantkitError(
                f"The target is out of reach. The smallest possible size is {_rounded_up(folder + least)}, "
                f"at {ceil(800 * (coded + least) / weights) / 100} bits for each quantized weight.{_advice(plan)}"
            )
        self.most_bytes = folder + self.budget

    def describe(self, losses: dict[str, float]) -> dict[str, Any]:
        return {"bits": self.bits, "bytes": self.size and int(self.size), "sensitivity": self._trusted(losses)}

    def rules(self, losses: dict[str, float]) -> list[Rule]:
        """Short names come first: a pattern also matches the longer names that hold it."""
        losses, layers = self._trusted(losses), defaultdict(list)
        hedge = HEDGE * sum(losses.values()) / self.plan.coded_weights
        sizes = [[*unit.sizes.values()] for unit in self.units]
        costs = [[self._loss(unit, grid, losses, hedge) for grid in unit.sizes] for unit in self.units]
        for unit, place in zip(self.units, choose(sizes, costs, self.budget), strict=True):
            for index, group in unit.members:
                names = tuple(name for each in with_seconds([group]) for name in each.linears)
                layers[names, [*unit.sizes][place]].append(index)
        order = sorted(layers, key=lambda key: (key[0][0].count("."), key[0], key[1].bits, key[1].group_size or inf))
        return [Rule(match=[*names], layers=_spans(layers[names, grid]), **_width(grid)) for names, grid in order]

    def _trusted(self, losses: dict[str, float]) -> dict[str, float]:
        """A module without a finite gradient, such as one that steers a discrete choice, counts as a usual one."""
        measured = sorted(loss for loss in losses.values() if 0 < loss < inf) or [1.0]
        return {name: loss if 0 < loss < inf else measured[len(measured) // 2] for name, loss in losses.items()}

    def _loss(self, unit: Unit, grid: Grid, losses: dict[str, float], hedge: float) -> float:
        total = 0.0
        for index, group in unit.members:
            weights = sum(each.rows * each.columns * max(each.experts, 1) for each in with_seconds([group]))
            measured = sum(losses[self.plan.model.path(index, name)] for name in outlets(group))
            tried = self.plan.declaration.grid_of(index, group)
            total += (measured + hedge * weights) * _error(grid, group) / _error(tried, group)
        return total


def _error(grid: Grid, group: InputGroup) -> float:
    if grid.codebook:
        return ERRORS[grid.bits - 1]
    return INTEGERS[grid.bits - 2] * GROUP_GROWTH ** log2(grid.group_size or group.columns)


def _beside_tensors(plan: Plan, source: Checkpoint, summary: dict[str, Any]) -> int:
    declaration, codec = plan.declaration, plan.format.codec
    kinds = {(declaration.grids[key], shape) for key, shape in declaration.shapes.items()}
    leaves = {leaf for grid, shape in kinds for leaf in codec(grid).layout(shape)} - {"weight"}
    leaves |= {f"{lora.PREFIX}{leaf}" for leaf in lora.LEAVES if plan.recipe.adapter_rank}
    tensors = [*plan.model.checkpoint.tensors, *(f"{key}.{leaf}" for key in declaration.shapes for leaf in leaves)]
    return most_bytes_beside_tensors(source, tensors, [*declaration.shapes], [summary, plan.configs])


def _rounded_up(size: int) -> str:
    unit, scale = ("GB", 10**9) if size >= 10**9 else ("MB", 10**6)
    return f"{ceil(100 * size / scale) / 100}{unit}"


def _advice(plan: Plan) -> str:
    if plan.recipe.method == TRELLIS:
        return " Fewer --head-bits would lower it." * ((plan.recipe.head_bits or 0) > 1)
    return " --method exl3 goes lower" + (", and so does --embedding-bits." if not plan.recipe.embeddings else ".")


def _width(grid: Grid) -> dict[str, Any]:
    """As a rule says it."""
    groups = {} if grid.codebook else {"group_size": grid.group_size or PER_CHANNEL}
    return ({"scheme": name_of(grid)} if grid.inputs else {"bits": grid.bits}) | groups


def _spans(layers: list[int]) -> list[str]:
    runs = ([layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
