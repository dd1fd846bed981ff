"""The layer-by-layer loop: split the calibration rows to fit in memory, then solve and commit each layer."""

import time
from functools import partial

import torch
from torch import Tensor

from quantkit.hardware import GIB, device_memory
from quantkit.loopers import sensitivity
from quantkit.loopers.capture import Capture, reference_width
from quantkit.loopers.layer import Layer
from quantkit.loopers.work import Work
from quantkit.model.activations import Activations, Batch, advance, bytes_per_token, make_batches
from quantkit.plan import Plan
from quantkit.progress import Progress

# Snapshots of the hidden states are spaced out to average this rate, which costs a few percent of the time.
# A resumed run gets from the last snapshot to its first unfinished layer by running the layers between.
SNAPSHOT_BYTES_PER_SECOND = 20e6
ONE_PASS_PADDING = 2.5  # several batches take this many times the work of one, so up to here padding is cheaper
SMALL_BATCH = 16384  # tokens; beyond a few batches, larger ones save no passes


def run(plan: Plan, work: Work, rows: list[Tensor], max_memory: float | None, progress: Progress) -> None:
    model, length, tokens = plan.model, max(map(len, rows)), sum(map(len, rows))
    room = device_memory(model.device, max_memory) - _solver_bytes(plan)
    per_token, streams = bytes_per_token(model, length), 1 + plan.corrects_drift
    if plan.corrects_drift:  # the references, and the residual stream beside them
        per_token += (max(map(reference_width, plan.trees)) + 2 * model.width) * model.dtype.itemsize
    if not work.batch_tokens:
        # A power of two, so that small changes in free memory do not change the split, and with it the bytes.
        fits = 1 << (max(room // per_token, 1).bit_length() - 1)
        if 4 * fits < tokens:
            spare = room - streams * tokens * model.width * model.dtype.itemsize
            fits = min(fits, SMALL_BATCH, 1 << (max(spare // per_token, 4096).bit_length() - 1))
        work.batch_tokens = max(length, min(fits, 1 << int(ONE_PASS_PADDING * tokens).bit_length()))
    while True:
        batches = make_batches(rows, work.batch_tokens, model.device, ONE_PASS_PADDING)
        largest = max(batch.ids.numel() for batch in batches)
        try:
            if plan.measures_sensitivity:
                sensitivity.measure(plan, work, rows, room, progress)
            return _loop(plan, work, batches, Activations(model, room - largest * per_token, work.scratch), progress)
        except torch.OutOfMemoryError:
            if largest <= length and room <= 0:
                raise
        work.flush()
        work.batch_tokens, room = max(length, largest // 2), room // 2 if largest > length else 0
        progress.note(f"Out of memory. Going on with batches of at most {work.batch_tokens:,} tokens.")


def _solver_bytes(plan: Plan) -> int:
    """Four copies of a layer, a few of the largest Hessian and of its weights in float32, and some slack."""
    groups = {(group.columns, group.rows) for tree in plan.trees for group in tree.groups}
    layer = max(sum(rows * columns for rows, columns in tree.shapes.values()) for tree in plan.trees)
    solver = (5 if plan.corrects_drift else 3) * 4 * max(columns * (columns + rows) for columns, rows in groups)
    needed = 4 * layer * plan.model.dtype.itemsize + solver
    return needed + (GIB // 2 if plan.model.device.type == "cuda" else 0)


def _loop(plan: Plan, work: Work, batches: list[Batch], hidden: Activations, progress: Progress) -> None:
    model, total, finished = plan.model, len(plan.trees), work.finished_layers()
    if finished == total:
        return
    original = hidden.sibling() if plan.corrects_drift else None
    streams = [hidden, original] if original else [hidden]
    start = work.load_snapshot(streams, len(batches), finished)
    numbers = len(streams) * sum(batch.ids.numel() for batch in batches) * model.width
    interval, saved = numbers * model.dtype.itemsize / SNAPSHOT_BYTES_PER_SECOND, time.monotonic()
    for index, tensors in model.read_layers(range(start, total)):
        layer = Layer(plan, index, tensors)
        if index < finished:
            progress.stage("Catching up", index - start, finished - start)
            advance(model, index, layer.source | layer.restore(work.layer_tensors(index)), batches, hidden)
            if original:
                advance(model, index, layer.source, batches, original)
            continue
        progress.stage("Quantizing", index, total)
        measured = sensitivity.Sensitivity(work, index, model) if plan.measures_sensitivity else None
        Capture(layer, batches, hidden, original, measured).run()
        modules = layer.report()
        work.commit_layer(index, layer.packed(), layer.unfolded(), partial(progress.layer_finished, index), modules)
        del layer
        if index + 1 < total and time.monotonic() - saved > interval:
            work.save_snapshot(streams, len(batches), index + 1)
            saved = time.monotonic()
