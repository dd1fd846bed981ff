"""Solving a mixture of experts: the tokens that reach it are kept, and its experts are solved a chunk at a time.

Only a chunk's Hessians exist at once. Those of all experts can be several times larger than their weights.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from quantkit.loopers.layer import Inputs, Layer
from quantkit.model.activations import PIECE, Activations, Batch, middle_token
from quantkit.model.tree import InputGroup
from quantkit.processors import Solution
from quantkit.processors.drift import Drift
from quantkit.processors.statistics import Hessian

X = dict(kv.split("=") for kv in os.environ.get("X", "").split())
# An expert with fewer tokens than this for each column borrows the rest from all tokens, at this share of the weight.
LEAST_TOKENS, BORROWED_WEIGHT = float(X.get("least", 2)), float(X.get("borrow", 0.5))


class Arrivals:
    """What a block of experts was given, with a row for each token."""

    def __init__(self, batches: list[Batch], store: Activations) -> None:
        self._batches, self._store = batches, store
        self.tables: dict[str, Tensor] = {}

    def add(self, batch: Batch, **rows: Tensor | None) -> None:
        """`x`, `chosen` and `gains` are the block's arguments. `original` is what x is in the unquantized model,
        `gap` what the block should add to make up for the residual stream, and `weights` each token's importance."""
        for name, tensor in rows.items():
            if tensor is not None and len(self._batches) == 1:
                self.tables[name] = tensor
            elif tensor is not None:
                if name not in self.tables:
                    self.tables[name] = self._store.table(self._batches[-1].span.stop, tensor)
                self.tables[name][batch.span] = tensor

    def rows(self, name: str, tokens: Tensor) -> Tensor:
        table = self.tables[name]
        return table.index_select(0, tokens.to(table.device)).to(tokens.device)

    def middle(self) -> int:
        return middle_token(torch.cat([batch.lengths for batch in self._batches]))

    def clear(self) -> None:
        self.tables = {}
        self._store.clear()


@dataclass(frozen=True)
class _Routes:
    """Some tokens of one expert, and a column for each of their properties."""

    tokens: Tensor
    gains: Tensor  # routing weights
    emphasis: Tensor  # what the statistics multiply them by
    shares: Tensor  # of the token's gap, for this expert to make up


def _routes(arrivals: Arrivals, layer: Layer, group: InputGroup, weighs_inputs: bool) -> list[list[_Routes]]:
    """The routes of each expert's first half and second half in turn, in pieces."""
    device, dtype = layer.plan.model.device, layer.plan.model.dtype
    chosen, gains = arrivals.tables["chosen"].to(device), arrivals.tables["gains"].to(device).float()
    (total, each), experts = chosen.shape, torch.arange(group.experts, device=device)
    shares = (
        gains.sum(1, keepdim=True).expand_as(gains) * 0 + 1 / each
        if weighs_inputs
        else gains / gains.square().sum(1, keepdim=True).clamp(min=1e-30)
    )
    real = chosen.flatten() < group.experts  # higher numbers stand for no expert
    tokens = torch.arange(total, device=device).repeat_interleave(each)[real]
    chosen, gains, shares = chosen.flatten()[real], gains.flatten()[real], shares.flatten()[real]
    counts = torch.bincount(chosen, minlength=group.experts)
    for stack in (group, group.second or group):
        layer.tokens[stack.first] = counts.tolist()

    lacking = (min(total, int(LEAST_TOKENS * group.columns)) - counts).clamp_(min=0)
    borrower = experts.repeat_interleave(lacking)
    place = torch.arange(len(borrower), device=device) - (lacking.cumsum(0) - lacking)[borrower]
    tokens = torch.cat([tokens, (place * total // lacking[borrower] + borrower) % total])
    typical = gains.square().mean().sqrt().expand(len(borrower))
    power = float(X.get("power", 1))
    emphasis = torch.cat([gains.abs() / gains.abs().mean(), torch.ones_like(typical)]) ** (
        0 if weighs_inputs else power
    )
    emphasis[len(chosen) :] *= BORROWED_WEIGHT
    if "weights" in arrivals.tables:
        emphasis *= arrivals.rows("weights", tokens)[:, 0]
    columns = torch.stack([torch.cat([gains, typical]), emphasis, torch.cat([shares, 0 * typical])], 1).to(dtype)

    halves, order = (2 * torch.cat([chosen, borrower]) + (tokens >= arrivals.middle())).sort(stable=True)
    sizes = torch.bincount(halves, minlength=2 * group.experts).tolist()
    return [
        [
            _Routes(part, *rest.split(1, 1))
            for part, rest in zip(*(t.split(PIECE) for t in half), strict=True)
            if len(part)
        ]
        for half in zip(tokens[order].split(sizes), columns[order].split(sizes), strict=True)
    ]


class ExpertSolver:
    def __init__(self, layer: Layer, group: InputGroup, arrivals: Arrivals) -> None:
        assert group.second
        self.layer, self.arrivals, self.first, self.second = layer, arrivals, group, group.second
        self.model = layer.plan.model
        self.block = self.model.experts[self.model.path(layer.index, group.inlet)]
        self.routes = _routes(arrivals, layer, group, self.block.layout.weighs_inputs)
        self.drifts = "original" in arrivals.tables

    def run(self, most_numbers: int, outputs: Tensor | None) -> None:
        """`most_numbers` bounds a chunk's weights and Hessians. `outputs` is the Hessian of the block's output."""
        if self.first.absorber:
            pooled = Hessian(self.first.columns, self.model.device)
            for part in self.arrivals.tables["x"].split(PIECE):
                pooled.add(part.to(self.model.device))
            self.layer.share_factors(self.first, pooled.finish())
            del pooled
        size = max(1, most_numbers // (self.first.columns * (self.first.columns + self.first.rows)))
        size = -(-self.first.experts // -(-self.first.experts // size))
        for start in range(0, self.first.experts, size):
            chunk = slice(start, min(start + size, self.first.experts))
            solution = self.layer.solve(self.first, self._first_inputs(chunk), chunk)
            self.layer.solve(self.second, self._second_inputs(chunk, solution, outputs), chunk)

    def _statistics(self, group: InputGroup, chunk: slice) -> tuple[Hessian, Drift | None]:
        weights = self.layer.weights(group)[chunk]
        drift = Drift(weights, of_outputs=True) if self.drifts else None
        return Hessian(group.columns, self.model.device, len(weights)), drift

    def _pieces(self, expert: int) -> Iterator[tuple[int, _Routes, Tensor]]:
        for half in (0, 1):
            for routes in self.routes[2 * expert + half]:
                yield half, routes, self._read("x", routes)

    def _read(self, table: str, routes: _Routes) -> Tensor:
        return self.block.inputs(self.arrivals.rows(table, routes.tokens), routes.gains)

    def _first_inputs(self, chunk: slice) -> Inputs:
        hessian, drift = self._statistics(self.first, chunk)
        for place, expert in enumerate(range(chunk.start, chunk.stop)):
            for half, routes, x in self._pieces(expert):
                weighted = x * routes.emphasis
                hessian.add(weighted, place)
                if drift:
                    miss = self._read("original", routes).sub_(x).mul_(routes.emphasis)
                    drift.add(half, weighted, linear(miss, self.block.first.weight[expert]), place)
        return Inputs(hessian.finish(), drift)

    def _second_inputs(self, chunk: slice, first: Solution, outputs: Tensor | None) -> Inputs:
        hessian, drift = self._statistics(self.second, chunk)
        activate, biases = self.block.layout.activate, self.block.first.bias
        for place, expert in enumerate(range(chunk.start, chunk.stop)):
            weight, bias = first.weight(place).to(self.model.dtype), None if biases is None else biases[expert]
            for half, routes, x in self._pieces(expert):
                inner = activate(linear(x, weight, bias))
                weighted = inner * routes.emphasis
                hessian.add(weighted, place)
                if drift:
                    exact = activate(self.block.first(self._read("original", routes), expert))
                    miss = linear(exact - inner, self.block.second.weight[expert])
                    if "gap" in self.arrivals.tables and "nogap" not in X:
                        miss.addcmul_(self.arrivals.rows("gap", routes.tokens), routes.shares)
                    drift.add(half, weighted, miss.mul_(routes.emphasis), place)
        return Inputs(hessian.finish(), drift, outputs)
