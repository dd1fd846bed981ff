"""One layer on its way from source tensors to quantized ones."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.model.stream import Weight
from quantkit.model.tree import Absorber, InputGroup, with_seconds
from quantkit.plan import Plan
from quantkit.processors import ROUNDED, Problem, Solution, Treatment
from quantkit.processors.awq import awq
from quantkit.processors.drift import Drift, most_strength
from quantkit.processors.eora import LowRank, eora
from quantkit.processors.exl3 import exl3
from quantkit.processors.folding import storable
from quantkit.processors.gptq import gptq
from quantkit.processors.paroquant import paroquant
from quantkit.processors.rtn import rtn
from quantkit.processors.statistics import diagonal, energy, sample_step, steady, temper
from quantkit.ranks import ALONE, Ranks
from quantkit.schemes import settings

ROUNDED_AT_ONCE = 1 << 25  # weights of experts
SAMPLE_ROWS = 8192  # of all experts, to choose the factors that they share


@dataclass(frozen=True)
class Inputs:
    """What was measured for some matrices of a group."""

    hessian: Tensor
    drift: Drift | None = None
    outputs: Tensor | None = None
    tokens: Tensor | None = None  # of each expert, as their weights make them count
    sample: Tensor | None = None  # some of the tokens, where the channel factors must suit them too


class Decoded:
    """Solved experts, each decoded when it is needed: a second dense copy might not fit."""

    def __init__(self, chunks: list[Solution], dtype: torch.dtype) -> None:
        self._matrices, self._dtype = matrices(chunks), dtype

    def __len__(self) -> int:
        return len(self._matrices)

    def __getitem__(self, expert: int) -> Tensor:
        solution, place = self._matrices[expert]
        return solution.weight(place).to(self._dtype)


def matrices(chunks: list[Solution]) -> list[tuple[Solution, int]]:
    return [(solution, place) for solution in chunks for place in range(len(solution.quantized))]


def _energies(solution: Solution, target: Tensor, hessian: Tensor | None) -> Tensor:
    """Of each row's error and of the row. Without a Hessian, a CPU is faster on pieces that stay in cache."""
    step = max(1, (1 << 19) // target[:, 0].numel()) if hessian is None and target.is_cpu else target.shape[1]
    pieces = []
    for rows in ((slice(None), slice(start, start + step)) for start in range(0, target.shape[1], step)):
        wanted, weight = target[rows].float(), replace(solution, quantized=solution.quantized[rows]).weight()
        pieces.append(torch.stack([energy(weight.sub_(wanted), hessian), energy(wanted, hessian)], -1))
    return torch.cat(pieces, 1)


class Layer:
    """Channel factors are folded only when the layer is packed. Until then it runs with its own norms, and with each
    quantized weight divided by its factors, so that inputs computed before a solve stay valid after it."""

    def __init__(self, plan: Plan, index: int, tensors: dict[str, Tensor], ranks: Ranks = ALONE) -> None:
        self.plan, self.index, self.tree, self.ranks = plan, index, plan.trees[index], ranks
        self.source = tensors
        self.solved: dict[str, list[Solution]] = defaultdict(list)  # experts come in several chunks
        self.tokens: dict[str, list[int]] = {}  # for each expert of a stack
        self.peaks: dict[str, Tensor] = {}  # of the channels of inputs, keys and values
        self.adapters: dict[str, LowRank] = {}  # for the weights as they run here, without channel factors
        self.stored: dict[str, Tensor] = {}  # tensors that run in place of the source's from the start
        self._adapted_errors: dict[str, Tensor] = {}
        self._factors: dict[Absorber | None, Tensor | None] = {}
        self._energies: dict[str, list[Tensor]] = defaultdict(list)  # of each row's error, and of the row
        self._strengths: dict[str, list[Tensor]] = defaultdict(list)

    def module(self, name: str) -> str:
        """A Linear's name on disk, or that of the first expert's."""
        return self.plan.model.parts(self.index, name)[0].key

    def treatment(self, name: str) -> Treatment:
        return self.plan.treatments[self.module(name)]

    def weights(self, group: InputGroup) -> Tensor:
        """The group's source weights, as a stack of matrices."""
        weights = [self.source[f"{name}.weight"] for name in group.linears]
        return (torch.cat(weights) if len(weights) > 1 else weights[0]).view(-1, group.rows, group.columns)

    def needs_inputs(self, group: InputGroup) -> bool:
        adapted = self.plan.recipe.adapter_rank and not group.experts
        return bool(adapted) or not self.treatment(group.first).rounds_to_nearest

    def round(self, group: InputGroup) -> None:
        """Quantize a group without data."""
        for each in with_seconds([group]):
            for weight in self.weights(each).split(max(1, ROUNDED_AT_ONCE // (each.rows * each.columns))):
                quantized = rtn(weight, self.treatment(each.first).grid, self._linears(each))
                self._keep(each, Solution(quantized), weight, None)

    def _linears(self, group: InputGroup) -> list[slice]:
        """The rows of each Linear on disk, in a matrix of the group."""
        starts = zip(group.linears, accumulate(group.linears.values(), initial=0), strict=False)
        parts = ((start, part) for name, start in starts for part in self.plan.model.parts(self.index, name)[:2])
        return [slice(start + p.rows.start, start + p.rows[-1] + 1, p.rows.step) for start, p in parts if not p.matrix]

    def _absorber(self, group: InputGroup) -> Absorber | None:
        """FP8 errs in proportion to each number, so factors gain it nothing. Shared scales take in none. A trellis and
        ParoQuant have scales of their own for the inputs."""
        absorber, grid = group.absorber, (treatment := self.treatment(group.first)).grid
        if absorber and absorber.kind == "rows" and self.treatment(absorber.module).grid.block_rows != 1:
            return None
        return None if grid.is_fp8 or grid.codebook or grid.rounds or treatment.rounds_to_nearest else absorber

    def balances_inputs(self, group: InputGroup) -> bool:
        return bool(self._absorber(group) and self.treatment(group.first).grid.inputs)

    def lacks_factors(self, group: InputGroup) -> bool:
        return self._absorber(group) is not None and group.absorber not in self._factors

    def share_factors(self, group: InputGroup, pooled: Inputs) -> None:
        """Choose the one set of factors that the norm before a group of experts can take in, from all tokens."""
        rows = self.weights(group).flatten(0, 1)
        sample = rows[None, :: sample_step(len(rows), SAMPLE_ROWS)]  # odd, which suits gate and up rows that alternate
        self._factors[group.absorber] = self._process(group, sample, pooled).balance

    def _target(self, group: InputGroup, inputs: Inputs, chunk: slice) -> Tensor:
        """The weights to come near."""
        if not diagonal(inputs.hessian).isfinite().all():
            raise QuantkitError(f"The input of {self.module(group.first)} holds NaN or Inf. Check the model.")
        target = self.weights(group)[chunk]
        if inputs.drift is not None:
            most = most_strength(self.plan.recipe.effort, self.treatment(group.first).grid.bits)
            target, strength = inputs.drift.correct(target, inputs.hessian, most)
            for name in group.linears:
                self._strengths[name].append(strength)
        return target

    def solve(self, group: InputGroup, inputs: Inputs, chunk: slice = slice(None)) -> Any:
        """Quantize a group, or its next chunk of experts. Gives the `Solution`."""
        target = self._target(group, inputs, chunk)
        if (factors := self._factors.get(group.absorber)) is None:
            solution = self._process(group, target, inputs)
            if group.absorber and group.absorber.kind != "rows":
                self._factors[group.absorber] = solution.balance
        else:  # another reader of the same norm has chosen
            scaled = replace(inputs, hessian=(inputs.hessian / factors).div_(factors.T))
            solution = self._process(replace(group, absorber=None), target * factors, scaled)
            solution = replace(solution, balance=factors.expand(len(target), -1))
        self._keep(group, solution, target, inputs.hessian)
        if self.plan.recipe.adapter_rank and not group.experts:
            self._adapt(group, target, inputs.hessian)
        return solution

    def pool(self, group: InputGroup) -> None:
        """Once each rank has solved its run of a group's experts, give every rank all of them."""
        for name in group.linears:
            shares = self.ranks.gather((self.solved[name], self._energies[name]))
            self.solved[name], self._energies[name] = ([*chain(*lists)] for lists in zip(*shares, strict=True))

    def _adapt(self, group: InputGroup, target: Tensor, hessian: Tensor) -> None:
        """Fit an adapter to what each Linear still misses of the target."""
        recipe, damped = self.plan.recipe, self._tempered(hessian)[0]
        for name, wanted in zip(group.linears, target[0].float().split([*group.linears.values()]), strict=True):
            miss = wanted - self._quantized(name)
            self.adapters[name] = fit = eora(miss, damped, recipe.adapter_rank or 0, recipe.damping or 0.0)
            energies = torch.stack([energy(each, hessian[0]).sum() for each in (miss, miss - fit.product(), wanted)])
            self._adapted_errors[name] = (energies[:2].clamp(min=0) / energies[2].clamp(min=1e-30)).sqrt()

    def _quantized(self, name: str) -> Tensor:
        """The float32 weight of a Linear that is solved, without its adapter."""
        return self.solved[name][0].weight(0)

    def _tempered(self, hessian: Tensor) -> Tensor:
        return temper(hessian, self.plan.sample.tokens if self.plan.sample else 0)

    def _process(self, group: InputGroup, target: Tensor, inputs: Inputs) -> Solution:
        treatment, recipe = self.treatment(group.first), self.plan.recipe
        if treatment.rounds_to_nearest:  # only the adapter needs the inputs
            return Solution(rtn(self.weights(group), treatment.grid, self._linears(group)))
        tempered = self._tempered(inputs.hessian)
        if inputs.tokens is not None:
            tempered = steady(tempered, inputs.tokens)
        fit = self._storable(group)
        problem = Problem(
            target,
            tempered,
            treatment.grid,
            recipe.damping or 0.0,
            fit,
            inputs.outputs,
            inputs.sample,
            self._linears(group),
            ALONE if group.experts else self.ranks,  # those are shared out whole
        )
        if treatment.grid.codebook:
            return exl3(problem, recipe.effort, recipe.seed, self.plan.trial)
        if treatment.grid.rounds:
            return paroquant(problem, recipe.effort)
        return awq(problem) if treatment.method == "awq" else gptq(problem, recipe.effort)

    def _storable(self, group: InputGroup) -> Callable[[Tensor], Tensor] | None:
        if (absorber := self._absorber(group)) is None:
            return None
        if earlier := self.solved.get(absorber.module):
            return partial(storable, absorber, earlier[-1].quantized.scales, grid=self.treatment(absorber.module).grid)
        return partial(storable, absorber, self.source[f"{absorber.module}.weight"][None], exact=bool(group.riders))

    def _keep(self, group: InputGroup, solution: Solution, target: Tensor, hessian: Tensor | None) -> None:
        start = 0
        for name, count in group.linears.items():
            rows = slice(None), slice(start, start + count)
            self.solved[name].append(part := replace(solution, quantized=solution.quantized[rows]))
            self._energies[name].append(_energies(part, target[rows], hessian))
            start += count

    def decoded(self, *groups: InputGroup) -> dict[str, Weight]:
        """The weights to run these groups with, once they are solved."""
        weights, dtype = dict[str, Weight](), self.plan.model.dtype
        for group in with_seconds(groups):
            for name in group.linears:
                if group.experts:
                    weights[f"{name}.weight"] = Decoded(self.solved[name], dtype)
                else:
                    weight, fit = self._quantized(name), self.adapters.get(name)
                    weights[f"{name}.weight"] = (weight + fit.product() if fit else weight).to(dtype)
        return weights

    def report(self) -> list[dict[str, Any]]:
        """An entry for each Linear on disk."""
        entries = []
        for name, chunks in self.solved.items():
            treatment, solutions = self.treatment(name), matrices(chunks)
            energies = torch.cat(self._energies[name]).cpu().numpy()
            strengths = torch.cat(self._strengths[name]).tolist() if name in self._strengths else None
            for part in self.plan.model.parts(self.index, name):
                (solution, place), (missed, whole) = solutions[part.matrix], energies[part.place].sum(0).tolist()
                if not abs(missed + whole) < float("inf"):
                    raise QuantkitError(f"Quantizing {part.key} gave NaN or Inf. Check that the model is intact.")
                rounded = solution.fallbacks.get(place) == ROUNDED
                entry = {
                    "name": part.key,
                    "shape": list(self.plan.declaration.shapes[part.key]),
                    "method": "rtn" if rounded else treatment.method,
                    **settings(treatment.grid),
                    "error": (max(missed, 0) / max(whole, 1e-30)) ** 0.5,
                    "drift_strength": strengths and strengths[part.matrix],
                    "balanced": solution.balance is not None and not rounded,
                    "fallback": solution.fallbacks.get(place),
                }
                if name in self.adapters:
                    entry["error_with_adapter"] = float(self._adapted_errors[name][1])
                entries.append(entry | ({"tokens": self.tokens[name][part.matrix]} if name in self.tokens else {}))
        return entries
