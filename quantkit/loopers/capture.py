"""Running a layer on the calibration rows, and solving each group of Linears as its inputs arrive."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.loopers.experts import ExpertSolver
from quantkit.loopers.layer import Inputs, Layer
from quantkit.loopers.peaks import pool_peaks, watching
from quantkit.loopers.routes import Arrivals
from quantkit.loopers.sensitivity import Sensitivity
from quantkit.model.activations import PIECE, Activations, Batch, middle_token
from quantkit.model.handover import State
from quantkit.model.tree import InputGroup, LayerTree
from quantkit.processors.drift import Drift, relevance, sink_emphasis
from quantkit.processors.statistics import Hessian, sample_step


class _Leave(Exception):
    """Takes a batch out of the layer."""


def writes_stream(tree: LayerTree, group: InputGroup) -> bool:
    return len(group.linears) == 1 and group.first in tree.writers


def reference_width(tree: LayerTree) -> int:
    """How many numbers for each token are kept of the original layer's run."""
    return sum(group.rows if writes_stream(tree, group) else group.columns for group in tree.groups)


class Capture:
    """Each group sees inputs made by the quantized groups before it.

    The last batch to reach a group has it solved and goes on; the others come again. One batch takes one pass.
    With `original`, the hidden states of the unquantized model, each visit follows a run of the unquantized layer.
    That leaves a reference for each group: its input or, if it adds to the residual stream, the stream after it.
    """

    def __init__(
        self, layer: Layer, batches: list[Batch], hidden: Activations, original: Activations | None,
        sensitivity: Sensitivity | None, solver_numbers: int,
    ) -> None:  # fmt: skip
        self.layer, self.tree, self.model, self.index = layer, layer.tree, layer.plan.model, layer.index
        self.batches, self.hidden, self.original, self.sensitivity = batches, hidden, original, sensitivity
        self.solver_numbers, self.arrivals = solver_numbers, Arrivals(batches, hidden.sibling())
        self.follows_stream = layer.plan.corrects_drift and bool(self.tree.writers)  # a trial too, for its sinks
        self.exact = self.model.cast(self.index, layer.source)
        self.running = self.exact | self.model.cast(self.index, layer.stored)
        self.pending: list[InputGroup] = []
        self.queue = deque(range(len(batches)))
        self.references: dict[str, Tensor] = {}
        self.advanced: set[int] = set()  # batches whose original has passed the layer
        self.stream: Any = None
        self._start_group()

    def _start_group(self) -> None:
        self.hessian: Hessian | None = None
        self.drift: Drift | None = None
        self.tokens: list[Tensor] = []
        self.arrived = 0

    def run(self) -> None:
        for group in self.tree.groups:
            if self.layer.needs_inputs(group):
                self.pending.append(group)
            else:
                self.layer.round(group)
                self.running |= self.layer.decoded(group)
        with self.model.holding(self.index, self.running):
            while self.queue:
                number = self.queue[0]
                if self.original is not None and number not in self.advanced:
                    self._run_original(number, self.original)
                try:
                    with self._hooks(self._arrive, None), watching(self.layer, self.batches[number]):
                        self.hidden[number] = self._forward(number, self.hidden)
                    self.queue.popleft()
                except _Leave:
                    self.queue.rotate(-1)
        if self.pending:
            raise self.model.unsupported(f"the data did not reach every Linear of layer {self.index}")
        pool_peaks(self.layer)

    def _forward(self, number: int, states: Activations) -> State:
        state = states[number]
        # Before the first layer both streams are the same, so any common start will do.
        followed = state and self.follows_stream
        self.stream = self.batches[number].tokens(state[0]).clone() if followed else 0
        try:
            return self.model.run_layer(self.index, self.batches[number].ids, state)
        finally:
            self.stream = None

    @contextmanager
    def _hooks(self, before: Callable[..., None], after: Callable[[str], None] | None) -> Iterator[None]:
        """Call `before` with each pending group's input, and `after` once a writer has added to the stream."""

        def add(name: str, _: nn.Module, args: Any, output: Tensor) -> None:
            if self.pending:
                output = self.batches[self.queue[0]].tokens(output)
                self.stream = (output * self.tree.writers[name]).add_(self.stream)
                if after:
                    after(name)

        module = self.model.layers[self.index].get_submodule
        with ExitStack() as hooks:
            for group in self.pending:
                hooks.enter_context(module(group.inlet).register_forward_pre_hook(partial(before, group)))
            for name in self.tree.writers if self.follows_stream else ():
                hooks.enter_context(module(name).register_forward_hook(partial(add, name)))
            yield

    def _run_original(self, number: int, original: Activations) -> None:
        """Keep references for the groups that this visit can reach. The batch moves on once those include the last."""
        others = len(self.batches) - 1
        wanted = {group.first: group for group in self.pending[: 1 + (self.arrived == others) if others else None]}
        last = len(wanted) == len(self.pending)
        self.references = {}

        def keep(name: str, reference: Tensor) -> None:
            self.references[name] = reference
            if not last and len(self.references) == len(wanted):
                raise _Leave

        def before(group: InputGroup, _: nn.Module, args: tuple[Any, ...]) -> None:
            if group.first in wanted and not writes_stream(self.tree, group):
                x = self.batches[number].tokens(args[0])
                keep(group.first, x.new_empty(0) if group.experts else x.clone())  # experts get no drift correction

        def after(name: str) -> None:
            if name in wanted and writes_stream(self.tree, wanted[name]):
                keep(name, self.stream)

        self.model.put(self.index, self.exact)
        with self._hooks(before, after), suppress(_Leave):
            original[number] = self._forward(number, original)
            self.advanced.add(number)
        self.model.put(self.index, self.running)

    def _arrive(self, group: InputGroup, linear: Any, args: tuple[Any, ...]) -> None:
        tokens = self.batches[self.queue[0]].tokens
        if group.experts:
            self._route(group, *map(tokens, args))
        else:
            self._accumulate(group, linear, tokens(args[0]))
        self.arrived += 1
        if self.arrived < len(self.batches):
            raise _Leave
        outputs = self.sensitivity.outputs(group) if self.sensitivity else None
        if group.second:
            ExpertSolver(self.layer, group, group.second, self.arrivals).run(self.solver_numbers, outputs)
            self.arrivals.clear()
        elif self.hessian:
            ranks = self.layer.ranks
            sample = torch.cat(ranks.gather(torch.cat(self.tokens)))[None].float() if self.tokens else None
            if self.drift:
                ranks.sum_(self.drift.sums)
            self.layer.solve(group, Inputs(ranks.sum_(self.hessian.finish()), self.drift, outputs, sample=sample))
        self._start_group()
        self.running |= (solved := self.layer.decoded(group))
        self.model.put(self.index, solved)
        self.pending.remove(group)

    def _route(self, group: InputGroup, x: Tensor, chosen: Tensor, gains: Tensor) -> None:
        batch = self.batches[self.queue[0]]
        weights = self.sensitivity.token_weights(group, batch) if self.sensitivity else None
        self.arrivals.add(batch, x=x, chosen=chosen, gains=gains, weights=weights)

    def _accumulate(self, group: InputGroup, linear: Any, x: Tensor) -> None:
        number, writer = self.queue[0], writes_stream(self.tree, group)
        batch = self.batches[number]
        self.hessian = self.hessian or Hessian(group.columns, self.model.device)
        if self.layer.balances_inputs(group):
            step = sample_step(self.batches[-1].span.stop * self.layer.ranks.size)
            self.tokens.append(x[-batch.span.start % step :: step].clone())
        weights = self.sensitivity.token_weights(group, batch) if self.sensitivity else None
        if weights is None and not writer and isinstance(self.stream, Tensor):
            weights = sink_emphasis(self.stream).to(x.dtype)
        if self.original is None:
            self.hessian.add(x if weights is None else x * weights)
            return
        self.drift = self.drift or Drift(linear.weight[None], of_outputs=writer)
        reference = self.references.pop(group.first)
        if writer:  # what the Linear would have to put out to bring the stream back to the original's
            reference = (reference - self.stream).div_(self.tree.writers[group.first])
        shares = (
            relevance(self.stream, bool(self.model.experts)) if writer and isinstance(self.stream, Tensor) else None
        )
        middle = middle_token(batch.lengths)  # batches of one row take turns
        for start, stop in pairwise([*range(0, middle, PIECE), *range(middle, len(x), PIECE), len(x)]):
            part = x[start:stop]
            miss = reference[start:stop] - (nn.functional.linear(part, linear.weight, linear.bias) if writer else part)
            if shares is not None:
                miss *= shares[start:stop]
            miss = miss.to(part.dtype)  # some models keep their stream in float32
            if weights is not None:
                part, miss = part * weights[start:stop], miss.mul_(weights[start:stop])
            self.hessian.add(part)
            self.drift.add((self.layer.ranks.rank + number + (start >= middle)) % 2, part, miss)
