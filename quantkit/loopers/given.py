"""A layer whose codes are given, so that only its adapter is to be found."""

from typing import Any

from torch import Tensor

from quantkit.loopers.alignment import balanced, not_the_original
from quantkit.loopers.layer import Inputs, Layer
from quantkit.model.tree import InputGroup
from quantkit.plan import Plan
from quantkit.ranks import Ranks

MOST_ERROR = 0.95  # of a weight's own size. An unrelated matrix is off by about 1.4, and 1-bit codes by less than 0.8


class GivenLayer(Layer):
    """Its source is the original's, in the basis of the quantized model. Its tree has no absorbers and no experts."""

    def __init__(self, plan: Plan, index: int, tensors: dict[str, Tensor], ranks: Ranks) -> None:
        assert plan.given
        stored = plan.given.read_layer(index)
        super().__init__(plan, index, balanced(plan.probed[index], tensors, stored), ranks)
        self.stored = stored
        for name in self.tree.shapes:
            wanted = self.source[f"{name}.weight"].float()
            if (self._quantized(name) - wanted).norm() > MOST_ERROR * wanted.norm():
                raise not_the_original(plan.model, plan.given, f"their weights of {self.module(name)} are not alike")

    def solve(self, group: InputGroup, inputs: Inputs, chunk: slice = slice(None)) -> Any:
        self._adapt(group, self._target(group, inputs, chunk), inputs.hessian)

    def _quantized(self, name: str) -> Tensor:
        return self.stored[f"{name}.weight"].float()

    def report(self) -> list[dict[str, Any]]:
        errors = {self.module(name): pair.tolist() for name, pair in self._adapted_errors.items()}
        return [{"name": key, "error": before, "error_with_adapter": after} for key, (before, after) in errors.items()]
