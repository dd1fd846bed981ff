"""One layer on its way from source tensors to packed ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats import compressed_tensors
from quantkit.model.shards import Entry
from quantkit.model.stream import require_finite
from quantkit.model.tree import InputGroup
from quantkit.plan import Plan
from quantkit.processors import Problem, Solution, Treatment
from quantkit.processors.awq import awq
from quantkit.processors.drift import Drift, most_strength
from quantkit.processors.folding import fold, storable
from quantkit.processors.gptq import gptq
from quantkit.processors.rtn import rtn
from quantkit.processors.statistics import relative_error, temper


class Layer:
    """Channel factors are folded only in `packed`. Until then the layer runs with its own norms, and with each
    quantized weight divided by its factors, so that inputs computed before a solve stay valid after it."""

    def __init__(self, plan: Plan, index: int, tensors: dict[str, Tensor]) -> None:
        self.plan, self.index, self.tree = plan, index, plan.trees[index]
        self.source = tensors
        self.solved: dict[str, Solution] = {}
        self._errors: dict[str, Tensor] = {}
        self._strengths: dict[str, Tensor | None] = {}

    def module(self, name: str) -> str:
        """A Linear's name on disk."""
        return self.plan.model.linear_key(self.index, name)

    def treatment(self, name: str) -> Treatment:
        return self.plan.treatments[self.module(name)]

    def solve(
        self,
        group: InputGroup,
        hessian: Tensor | None = None,
        drift: Drift | None = None,
        outputs: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Quantize a group of Linears, and give the weights to run the layer with."""
        weights = [self.source[f"{name}.weight"] for name in group.linears]
        target, strength = torch.cat(weights) if len(weights) > 1 else weights[0], None
        treatment, recipe = self.treatment(group.first), self.plan.recipe
        if hessian is None or self.plan.sample is None:
            solution = Solution("rtn", rtn(target, treatment.grid))
        else:
            if drift is not None:
                target, strength = drift.correct(target, hessian, most_strength(recipe.effort, treatment.grid.bits))
            tempered = temper(hessian, self.plan.sample.tokens)
            problem = Problem(target, tempered, treatment.grid, recipe.damping or 0.0, self._storable(group), outputs)
            solution = awq(problem) if treatment.method == "awq" else gptq(problem, recipe.effort)
        start, running = 0, {}
        for name, count in group.linears.items():
            self.solved[name] = replace(solution, quantized=solution.quantized.rows(start, start + count))
            approximation = self.solved[name].weight()
            self._errors[name] = relative_error(target[start : start + count], approximation, hessian)
            self._strengths[name] = strength
            running[f"{name}.weight"] = approximation.to(self.plan.model.dtype)
            start += count
        return running

    def _storable(self, group: InputGroup) -> Callable[[Tensor], Tensor] | None:
        if (absorber := group.absorber) is None:
            return None
        earlier = self.solved.get(absorber.module)
        return partial(
            storable, absorber, earlier.quantized.scales if earlier else self.source[f"{absorber.module}.weight"]
        )

    def packed(self) -> dict[str, Tensor]:
        """The layer's shard."""
        kept = {name: tensor for name, tensor in self.source.items() if name.removesuffix(".weight") not in self.solved}
        scales = {name: solution.quantized.scales for name, solution in self.solved.items()}
        for group in self.tree.groups:
            absorber, balance = group.absorber, self.solved[group.first].balance
            if absorber is None or balance is None:
                continue
            if absorber.module in scales:
                scales[absorber.module] = fold(absorber, scales[absorber.module], balance)
            for name, offset in ((f"{absorber.module}.weight", absorber.offset), (f"{absorber.module}.bias", 0.0)):
                if name in kept:
                    kept[name] = fold(absorber, kept[name], balance, offset)
        key = partial(self.plan.model.key, self.index)
        made = {key(name): tensor for name, tensor in kept.items() if tensor is not self.source[name]}
        for name, solution in self.solved.items():
            bits = self.treatment(name).grid.bits
            encoded = compressed_tensors.encode(solution.quantized.with_scales(scales[name]), bits)
            made |= {f"{self.module(name)}.{suffix}": tensor for suffix, tensor in encoded.items()}
        require_finite(made)
        return {key(name): tensor for name, tensor in kept.items()} | made

    def report(self) -> list[dict[str, Any]]:
        errors = {name: float(error) for name, error in self._errors.items()}
        for name, error in errors.items():
            if not error < float("inf"):
                raise QuantkitError(f"Quantizing {self.module(name)} gave NaN or Inf. Check that the model is intact.")
        return [
            {
                "name": self.module(name),
                "shape": list(solution.quantized.codes.shape),
                "method": solution.method,
                **self.treatment(name).grid.settings(),
                "error": errors[name],
                "drift_strength": None if (strength := self._strengths[name]) is None else float(strength),
                "balanced": solution.balance is not None,
                "fallback": solution.fallback,
            }
            for name, solution in self.solved.items()
        ]

    def unfolded(self) -> dict[str, Tensor]:
        """What `restore` needs besides the shard to run the layer exactly as it ran when it was solved."""
        state = {f"{name}.scales": solution.quantized.scales for name, solution in self.solved.items()}
        return state | {f"{name}.balance": s.balance for name, s in self.solved.items() if s.balance is not None}

    def restore(self, stored: dict[str, Entry]) -> dict[str, Tensor]:
        """The weights that `solve` gave, from the layer's shard and its `unfolded` state."""
        device, running = self.plan.model.device, {}
        for name, shape in self.tree.shapes.items():
            grid = self.treatment(name).grid
            parts = (stored[f"{self.module(name)}.{suffix}"] for suffix in compressed_tensors.layout(*shape, grid))
            quantized = compressed_tensors.decode(grid.bits, *(part.read(device) for part in parts))
            balance = stored[f"{name}.balance"].read(device) if f"{name}.balance" in stored else None
            quantized = quantized.with_scales(stored[f"{name}.scales"].read(device))
            solution = Solution(self.treatment(name).method, quantized, balance)
            running[f"{name}.weight"] = solution.weight().to(self.plan.model.dtype)
        return running
