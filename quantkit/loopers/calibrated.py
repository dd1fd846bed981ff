"""The layer-by-layer loop: run the calibration rows through a layer, solving each group as its inputs arrive."""

import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import QuantkitError
from quantkit.hardware import GIB, device_memory
from quantkit.loopers.layer import Layer
from quantkit.loopers.work import Work
from quantkit.model.activations import Activations, Batch, advance, bytes_per_token, make_batches
from quantkit.model.tree import InputGroup
from quantkit.plan import Plan
from quantkit.processors.statistics import Hessian
from quantkit.progress import Progress

# Snapshots of the hidden states are spaced out to average this rate, which costs a few percent of the time.
# A resumed run gets from the last snapshot to its first unfinished layer by running the layers between.
SNAPSHOT_BYTES_PER_SECOND = 20e6
ONE_PASS_PADDING = 2.5  # several batches take this many times the work of one, so up to here padding is cheaper
SMALL_BATCH = 16384  # tokens; beyond a few batches, larger ones save no passes


def run(plan: Plan, work: Work, rows: list[Tensor], max_memory: float | None, progress: Progress) -> None:
    model, length, tokens = plan.model, max(map(len, rows)), sum(map(len, rows))
    room = device_memory(model.device, max_memory) - _solver_bytes(plan)
    per_token = bytes_per_token(model, length)
    if not work.batch_tokens:
        # A power of two, so that small changes in free memory do not change the split, and with it the bytes.
        fits = 1 << (max(room // per_token, 1).bit_length() - 1)
        if 4 * fits < tokens:
            spare = room - tokens * model.width * model.dtype.itemsize
            fits = min(fits, SMALL_BATCH, 1 << (max(spare // per_token, 4096).bit_length() - 1))
        work.batch_tokens = max(length, min(fits, 1 << int(ONE_PASS_PADDING * tokens).bit_length()))
    while True:
        batches = make_batches(rows, work.batch_tokens, model.device, ONE_PASS_PADDING)
        largest = max(batch.ids.numel() for batch in batches)
        try:
            return _loop(plan, work, batches, Activations(model, room - largest * per_token, work.scratch), progress)
        except torch.OutOfMemoryError:
            if largest <= length and room <= 0:
                raise
        work.flush()
        work.batch_tokens, room = max(length, largest // 2), room // 2 if largest > length else 0
        progress.note(f"Out of memory. Going on with batches of at most {work.batch_tokens:,} tokens.")


def _solver_bytes(plan: Plan) -> int:
    """Four copies of a layer, three of the largest Hessian and of its weights in float32, and some slack."""
    groups = {(group.columns, sum(group.linears.values())) for tree in plan.trees for group in tree.groups}
    layer = max(sum(rows * columns for rows, columns in tree.shapes.values()) for tree in plan.trees)
    needed = 4 * layer * plan.model.dtype.itemsize + max(12 * columns * (columns + rows) for columns, rows in groups)
    return needed + (GIB // 2 if plan.model.device.type == "cuda" else 0)


def _loop(plan: Plan, work: Work, batches: list[Batch], hidden: Activations, progress: Progress) -> None:
    model, total, finished = plan.model, len(plan.trees), work.finished_layers()
    if finished == total:
        return
    start = work.load_snapshot(hidden, finished)
    interval = sum(b.ids.numel() for b in batches) * model.width * model.dtype.itemsize / SNAPSHOT_BYTES_PER_SECOND
    saved = time.monotonic()
    for index, tensors in model.read_layers(start):
        layer = Layer(plan, index, tensors)
        if index < finished:
            progress.stage("Catching up", index - start, finished - start)
            advance(model, index, layer.source | layer.restore(work.layer_tensors(index)), batches, hidden)
            continue
        progress.stage("Quantizing", index, total)
        _Calibration(layer, batches).run(hidden)
        modules = layer.report()
        work.commit_layer(index, layer.packed(), layer.unfolded(), partial(progress.layer_finished, index), modules)
        del layer
        if index + 1 < total and time.monotonic() - saved > interval:
            work.save_snapshot(hidden, len(batches), index + 1)
            saved = time.monotonic()


class _Wait(Exception):
    """Takes a batch out of the layer until the others have reached the same group."""


class _Calibration:
    """Solves a layer inside its forward, so that each group sees inputs made by the quantized groups before it.

    The last batch to reach a group has it solved and goes on; the others come again. One batch takes one pass.
    """

    def __init__(self, layer: Layer, batches: list[Batch]) -> None:
        self.layer, self.batches, self.model = layer, batches, layer.plan.model
        self.queue = deque(range(len(batches)))
        self.hessian: Hessian | None = None
        self.arrived = 0

    def run(self, hidden: Activations) -> None:
        index = self.layer.index
        with self.model.holding(index, self.layer.source) as module, ExitStack() as hooks:
            for group in self.layer.tree.groups:
                first = module.get_submodule(next(iter(group.linears)))
                hooks.enter_context(first.register_forward_pre_hook(partial(self._arrive, group)))
            while self.queue:
                number = self.queue[0]
                try:
                    output = self.model.run_layer(index, self.batches[number].ids, hidden[number])
                except _Wait:
                    self.queue.rotate(-1)
                else:
                    hidden[self.queue.popleft()] = output
                    del output
        if len(self.layer.solved) != len(self.layer.tree.shapes):
            raise self.model.unsupported(f"the data did not reach every Linear of layer {index}")

    def _arrive(self, group: InputGroup, _: nn.Module, args: tuple[Any, ...]) -> None:
        first = next(iter(group.linears))
        if first in self.layer.solved:
            return
        self.hessian = self.hessian or Hessian(group.columns, self.model.device)
        self.hessian.add(self.batches[self.queue[0]].tokens(args[0]))
        self.arrived += 1
        if self.arrived < len(self.batches):
            raise _Wait
        hessian, self.hessian, self.arrived = self.hessian.finish(), None, 0
        if not hessian.diagonal().isfinite().all():
            raise QuantkitError(f"The input of {self.layer.module(first)} holds NaN or Inf. Check the model.")
        self.model.put(self.layer.index, self.layer.solve(group, hessian))
