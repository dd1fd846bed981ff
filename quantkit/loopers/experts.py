"""Solving a mixture of experts a chunk at a time, from the tokens that reached it.

Only one chunk's Hessians exist at once. Those of all experts can be several times larger than their weights. For the
same reason, ranks exchange the tokens and not the Hessians, and each solves some experts from all of them.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from quantkit.loopers.layer import Inputs, Layer
from quantkit.loopers.routes import Arrivals, Routes, worth
from quantkit.model.activations import PIECE
from quantkit.model.tree import InputGroup
from quantkit.processors import Solution
from quantkit.processors.statistics import Hessian, sample_step

SAMPLE_TOKENS = 256  # of each expert


class ExpertSolver:
    """Experts get no drift correction, which measures worse on a real model than leaving it to the other Linears."""

    def __init__(self, layer: Layer, first: InputGroup, second: InputGroup, arrivals: Arrivals) -> None:
        self.layer, self.model, self.arrivals = layer, layer.plan.model, arrivals
        self.first, self.second = first, second
        self.block = self.model.experts[self.model.path(layer.index, first.inlet)]
        arrivals.pool(layer.ranks)
        self.routes, counts = arrivals.routes(first.experts, self.block.layout.weighs_inputs, self.model.device)
        self.worth = torch.stack([*map(worth, self.routes)])
        layer.tokens |= {first.first: counts, second.first: counts}

    def run(self, most_numbers: int, outputs: Tensor | None) -> None:
        """`most_numbers` bounds a chunk's weights and Hessians. `outputs` is the Hessian of the block's output."""
        if self.layer.lacks_factors(self.first):
            self.layer.share_factors(self.first, self._pooled())
        each = max(group.columns * (group.columns + group.rows) for group in (self.first, self.second))
        experts, size, ranks = range(self.first.experts), max(1, most_numbers // each), self.layer.ranks
        own = experts[len(experts) * ranks.rank // ranks.size : len(experts) * (ranks.rank + 1) // ranks.size]
        for start in own[::size]:
            chunk = slice(start, min(start + size, own.stop))
            solution = self.layer.solve(self.first, self._first_inputs(experts[chunk]), chunk)
            self.layer.solve(self.second, self._second_inputs(experts[chunk], solution, outputs), chunk)
        self.layer.pool(self.first)
        self.layer.pool(self.second)

    def _pooled(self) -> Inputs:
        table, device = self.arrivals.tables["x"], self.model.device
        hessian = Hessian(self.first.columns, device)
        for part in table.split(PIECE):
            hessian.add(part.to(device))
        if not self.layer.balances_inputs(self.first):
            return Inputs(hessian.finish())
        return Inputs(hessian.finish(), sample=table[None, :: sample_step(len(table))].to(device, torch.float32))

    def _read(self, routes: Routes) -> Tensor:
        return self.block.inputs(self.arrivals.rows("x", routes.tokens), routes.gains)

    def _first_inputs(self, experts: range) -> Inputs:
        hessian = Hessian(self.first.columns, self.model.device, len(experts))
        for place, expert in enumerate(experts):
            for routes in self.routes[expert]:
                hessian.add(self._read(routes) * routes.emphasis, place)
        return Inputs(hessian.finish(), None, None, self.worth[experts.start : experts.stop])

    def _second_inputs(self, experts: range, first: Solution, outputs: Tensor | None) -> Inputs:
        columns, device, biases = self.second.columns, self.model.device, self.block.first.bias
        hessian, sample = Hessian(columns, device, len(experts)), None
        if self.layer.balances_inputs(self.second):
            sample = torch.zeros(len(experts), SAMPLE_TOKENS, columns, device=device)
        for place, expert in enumerate(experts):
            weight, bias = first.weight(place).to(self.model.dtype), None if biases is None else biases[expert]
            for routes in self.routes[expert]:
                inner = self.block.layout.activate(linear(self._read(routes), weight, bias)) * routes.emphasis
                hessian.add(inner, place)
                if sample is not None and routes is self.routes[expert][0]:
                    some = inner[:: sample_step(len(inner), SAMPLE_TOKENS)][:SAMPLE_TOKENS]
                    sample[place, : len(some)] = some
        return Inputs(hessian.finish(), None, outputs, self.worth[experts.start : experts.stop], sample)
