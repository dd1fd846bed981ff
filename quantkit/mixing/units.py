"""The sets of Linears that must have one width, and the widths that each can have."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from quantkit import rules
from quantkit.engines.limits import OBJECTIONS, Matrix
from quantkit.grids import Grid
from quantkit.model.tree import InputGroup, with_seconds
from quantkit.plan import Plan
from quantkit.schemes import ENGINE_GROUPS, TRELLIS

Member = tuple[int, InputGroup]  # with its layer


@dataclass(frozen=True)
class Unit:
    members: list[Member]
    sizes: dict[Grid, int]  # the bytes that it takes in each grid that is open to it
    now: int  # in the plan


def units(plan: Plan, keeps_groups: bool) -> list[Unit]:
    """Of the Linears whose bits no rule sets. With `keeps_groups`, only the bits vary."""
    model, format, shapes, engine = plan.model, plan.format, plan.declaration.shapes, _engine(plan)
    changed = rules.changes(plan.recipe, model, plan.probed)

    @cache
    def size(grid: Grid, shape: tuple[int, ...]) -> int:
        return sum(entry.nbytes for entry in format.codec(grid).layout(shape).values())

    def runs(grid: Grid, group: InputGroup, sides: set[tuple[int, ...]]) -> bool:
        down, across = format.multiples(grid)
        if any(rows % down or columns % across or columns % (grid.group_size or 1) for rows, columns in sides):
            return False
        matrix = Matrix(group, grid, False, model, format.name)
        return bool(grid.codebook) or engine not in OBJECTIONS or not any(OBJECTIONS[engine](matrix, 1))

    found = []
    for members in _tied(plan, engine):
        keys = [
            (each, [part.key for name in each.linears for part in model.parts(index, name)])
            for index, group in members
            for each in with_seconds([group])
        ]
        every = [key for _, own in keys for key in own]
        given = {setting for key in every for setting in changed[key]}
        if "bits" not in given:
            first = plan.declaration.grids[every[0]]
            sides = [(group, {shapes[key] for key in own}) for group, own in keys]
            grids = filter(format.takes, _variants(first, keeps_groups or "group_size" in given))
            able = [grid for grid in grids if all(runs(grid, *each) for each in sides)] or [first]
            counts = Counter(shapes[key] for key in every).items()
            sizes = {grid: sum(size(grid, shape) * count for shape, count in counts) for grid in able}
            found.append(Unit(members, sizes, sum(size(plan.declaration.grids[key], shapes[key]) for key in every)))
    return found


def _engine(plan: Plan) -> str:
    """Whose limits count."""
    return plan.recipe.engine or ("transformers" if plan.verdicts["vllm"].loads is False else "vllm")


def _tied(plan: Plan, engine: str) -> list[list[Member]]:
    """The servers join the Linears of one input. transformers mixes neither experts nor in every format."""
    all_alike = not plan.format.mixes or (engine == "transformers" and plan.format.name != "compressed-tensors")
    sets: dict[Hashable, list[Member]] = defaultdict(list)
    for index, group in plan.declaration.groups:
        grid = plan.declaration.grid_of(index, group)
        if rules.runs_apart(plan.recipe, plan.format, grid) and not group.experts:
            for name, rows in group.linears.items():
                sets[index, name].append((index, replace(group, linears={name: rows})))
        elif plan.recipe.method != TRELLIS and (all_alike or (group.experts and engine == "transformers")):
            sets[grid].append((index, group))
        else:
            joined = next(each for each in plan.probed[index].groups if group.first in each.linears)
            sets[index, joined.first, grid].append((index, group))
    return list(sets.values())


def _variants(grid: Grid, keeps_groups: bool) -> Iterator[Grid]:
    """One scale for each channel costs more KL than its bytes would gain, and far more where there are outliers."""
    for bits in (4, 8) if grid.inputs else range(1 if grid.codebook else 2, 9):
        sizes = [grid.group_size] if keeps_groups or grid.codebook else ENGINE_GROUPS
        for size in [None] if grid.inputs and bits == 8 else sizes:
            yield replace(grid, bits=bits, group_size=size)
