"""Running a layer on the calibration rows, and solving each group of Linears as its inputs arrive."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from quantkit.errors import QuantkitError
from quantkit.loopers.layer import Layer
from quantkit.loopers.sensitivity import Sensitivity
from quantkit.model.activations import Activations, Batch
from quantkit.model.tree import InputGroup, LayerTree
from quantkit.processors.drift import Drift
from quantkit.processors.statistics import Hessian

PIECE = 16384  # tokens at a time, where a step needs a copy of them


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
        sensitivity: Sensitivity | None,
    ) -> None:  # fmt: skip
        self.layer, self.tree, self.model, self.index = layer, layer.tree, layer.plan.model, layer.index
        self.batches, self.hidden, self.original, self.sensitivity = batches, hidden, original, sensitivity
        self.exact = self.model.cast(self.index, layer.source)
        self.running = dict(self.exact)
        self.pending: list[InputGroup] = []
        self.queue = deque(range(len(batches)))
        self.references: dict[str, Tensor] = {}
        self.advanced: set[int] = set()  # batches whose original has passed the layer
        self.stream: Any = None
        self._start_group()

    def _start_group(self) -> None:
        self.hessian: Hessian | None = None
        self.drift: Drift | None = None
        self.arrived = 0

    def run(self) -> None:
        for group in self.tree.groups:
            if self.layer.treatment(group.first).method == "rtn":
                self.running |= self.layer.solve(group)
            else:
                self.pending.append(group)
        with self.model.holding(self.index, self.running):
            while self.queue:
                number = self.queue[0]
                if self.original is not None and number not in self.advanced:
                    self._run_original(number, self.original)
                try:
                    with self._hooks(self._arrive, None):
                        self.hidden[number] = self._forward(number, self.hidden)
                    self.queue.popleft()
                except _Leave:
                    self.queue.rotate(-1)
        if self.pending:
            raise self.model.unsupported(f"the data did not reach every Linear of layer {self.index}")

    def _forward(self, number: int, states: Activations) -> Tensor:
        state = states[number]
        # Before the first layer both streams are the same, so any common start will do.
        self.stream = 0 if state is None or self.original is None else self.batches[number].tokens(state).clone()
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
                hooks.enter_context(module(group.first).register_forward_pre_hook(partial(before, group)))
            for name in self.tree.writers if self.original is not None else ():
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
                keep(group.first, self.batches[number].tokens(args[0]).clone())

        def after(name: str) -> None:
            if name in wanted and writes_stream(self.tree, wanted[name]):
                keep(name, self.stream)

        self.model.put(self.index, self.exact)
        with self._hooks(before, after), suppress(_Leave):
            original[number] = self._forward(number, original)
            self.advanced.add(number)
        self.model.put(self.index, self.running)

    def _arrive(self, group: InputGroup, linear: Any, args: tuple[Any, ...]) -> None:
        self._accumulate(group, linear, self.batches[self.queue[0]].tokens(args[0]))
        self.arrived += 1
        if self.arrived < len(self.batches) or self.hessian is None:
            raise _Leave
        hessian, drift = self.hessian.finish(), self.drift
        self._start_group()
        if not hessian.diagonal().isfinite().all():
            raise QuantkitError(f"The input of {self.layer.module(group.first)} holds NaN or Inf. Check the model.")
        outputs = self.sensitivity.outputs(group) if self.sensitivity else None
        solved = self.layer.solve(group, hessian, drift, outputs)
        self.running |= solved
        self.model.put(self.index, solved)
        self.pending.remove(group)

    def _accumulate(self, group: InputGroup, linear: Any, x: Tensor) -> None:
        number, writer = self.queue[0], writes_stream(self.tree, group)
        batch = self.batches[number]
        self.hessian = self.hessian or Hessian(group.columns, self.model.device)
        if self.original is None:
            self.hessian.add(x)
            return
        self.drift = self.drift or Drift(linear.weight, of_outputs=writer)
        reference = self.references.pop(group.first)
        if writer:  # what the Linear would have to put out to bring the stream back to the original's
            reference = (reference - self.stream).div_(self.tree.writers[group.first])
        weights = self.sensitivity.token_weights(group, batch) if self.sensitivity else None
        # The halves share no row, since a row's tokens are not independent. Batches of one row take turns.
        starts = batch.lengths.cumsum(0) - batch.lengths
        middle = int(starts[(2 * starts - len(x)).abs().argmin()])
        for start, stop in pairwise([*range(0, middle, PIECE), *range(middle, len(x), PIECE), len(x)]):
            part = x[start:stop]
            miss = reference[start:stop] - (nn.functional.linear(part, linear.weight, linear.bias) if writer else part)
            if weights is not None:
                part, miss = part * weights[start:stop], miss.mul_(weights[start:stop])
            self.hessian.add(part)
            self.drift.add((number + (start >= middle)) % 2, part, miss)
