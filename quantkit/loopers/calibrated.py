"""The layer-by-layer loop: split the calibration rows to fit in memory, then solve and commit each layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantkit.hardware import GIB, device_memory, host_memory, power_of_two
from quantkit.loopers import backward, sensitivity
from quantkit.loopers.capture import Capture, reference_width
from quantkit.loopers.given import GivenLayer
from quantkit.loopers.layer import Layer
from quantkit.loopers.packing import adapter_tensors, packed, restore, unfolded
from quantkit.loopers.snapshots import Snapshots
from quantkit.loopers.work import Split, Work
from quantkit.model.activations import Activations, Batch, advance, bytes_per_token, make_batches, state_width
from quantkit.plan import Plan
from quantkit.progress import Progress

HALF = torch.finfo(torch.float16).max
ONE_PASS_PADDING = 2.5  # several batches take this many times the work of one, so up to here padding is cheaper
SMALL_BATCH = 16384  # tokens; beyond a few batches, larger ones save no passes
MOST_SOLVER_NUMBERS = {"cpu": 1 << 24, "cuda": 1 << 29}  # larger chunks of experts are no faster

Final = Callable[[list[Batch], Activations], Tensor]


def run(
    plan: Plan, work: Work, max_memory: float | None, progress: Progress, final: Final | None = None
) -> Tensor | None:
    """Gives what `final` makes of the last layer's outputs. Each rank takes a share of the rows."""
    assert plan.sample
    model, ranks, length = plan.model, work.ranks, max(map(len, plan.sample.rows))
    rows = ranks.share(plan.sample.rows)
    tokens = max(ranks.gather(sum(map(len, rows))))
    room, numbers = min(ranks.gather(room_beside_solver(plan, max_memory, work.split.solver_numbers)))
    per_token, streams = bytes_per_token(model, length), 1 + plan.corrects_drift
    if plan.corrects_drift:  # the references, and the residual stream beside them
        per_token += (max(map(reference_width, plan.trees)) + 2 * model.width) * model.dtype.itemsize
    if not work.split.batch_tokens:
        fits = power_of_two(room // per_token)
        if 4 * fits < tokens:
            spare = room - streams * tokens * state_width(model) * model.dtype.itemsize
            fits = min(fits, SMALL_BATCH, power_of_two(max(spare // per_token, 4096)))
        work.remember(split=Split(max(length, min(fits, 1 << int(ONE_PASS_PADDING * tokens).bit_length())), numbers))
    while True:
        batches = make_batches(rows, work.split.batch_tokens, model.device, ONE_PASS_PADDING)
        largest = max(ranks.gather(max(batch.ids.numel() for batch in batches)))
        try:
            with ranks.together():
                if plan.measures_sensitivity:
                    sensitivity.measure(plan, work, rows, room, progress)
                spare = room - largest * per_token
                return _loop(plan, work, batches, Activations(model, spare, work.scratch), progress, final)
        except torch.OutOfMemoryError:
            if largest <= length and room <= 0 and work.split.solver_numbers <= 1:
                raise
        work.agree()
        numbers, room = (work.split.solver_numbers // 2, room // 2) if largest > length else (1, 0)
        work.remember(split=Split(max(length, largest // 2), max(numbers, 1)))
        progress.note(f"Out of memory. Going on with batches of at most {work.split.batch_tokens:,} tokens.")


def disk_needs(plan: Plan, tokens: int) -> int:
    """Bytes in the work folder besides the result."""
    model, grids, spare = plan.model, plan.declaration.grids, host_memory() // 2
    shapes = plan.declaration.shapes.items()
    kept_for_group = {grid: grid.dtype.itemsize + 4 * grid.offsets for grid in set(grids.values())}  # zeros too
    needed = sum(rows * grids[key].groups(columns) * kept_for_group[grids[key]] for key, (rows, columns) in shapes)
    needed += 3 * plan.adapter_bytes  # once more as it is, and once in float32
    state = tokens * state_width(model) * model.dtype.itemsize
    hidden = state * (1 + plan.corrects_drift)
    measured = sensitivity.disk_needs(plan) if plan.measures_sensitivity else 0
    kept = backward.most_states(len(plan.trees)) if plan.measures_sensitivity or plan.recipe.has_target else 0
    # Two snapshots while one replaces the other, and the hidden states themselves if memory cannot hold them.
    needed += measured + max(hidden * (3 if hidden > spare else 2), kept * state - spare)
    return needed + max(state * bool(model.experts) + hidden - spare, 0)  # the experts' tokens


def room_beside_solver(plan: Plan, max_memory: float | None, numbers: int = 0) -> tuple[int, int]:
    """The bytes that are left for hidden states and batches, and how many numbers of experts to solve at once."""
    room = device_memory(plan.model.device, max_memory) - _solver_bytes(plan)
    numbers = numbers or _solver_numbers(plan, room)
    return room - numbers * _copies(plan) * 4, numbers


def _copies(plan: Plan) -> int:
    """How many times the solver holds a Hessian and its weights in float32."""
    return 5 if plan.corrects_drift else 3


def _solver_bytes(plan: Plan) -> int:
    """The layer, the next one and the codes; the largest group's solver; and some slack. Dense weights are also held
    decoded."""
    model, groups = plan.model, [group for tree in plan.trees for group in tree.every_group]
    dense = max(sum(group.rows * group.columns for group in tree.groups if not group.experts) for tree in plan.trees)
    layers = (3 + 2 * bool(model.layers_ahead)) * model.layer_bytes // 2 + 3 * dense * model.dtype.itemsize // 2
    solver = _copies(plan) * 4 * max(group.columns * (group.columns + group.rows) for group in groups)
    return layers + solver + (GIB // 2 if model.device.type == "cuda" else 0)


def _solver_numbers(plan: Plan, room: int) -> int:
    """How many weights and Hessian entries of experts to solve at once."""
    if not any(group.experts for tree in plan.trees for group in tree.groups):
        return 1
    return min(power_of_two(room // (3 * 4 * _copies(plan))), MOST_SOLVER_NUMBERS[plan.model.device.type])


def _loop(
    plan: Plan, work: Work, batches: list[Batch], hidden: Activations, progress: Progress, final: Final | None
) -> Tensor | None:
    model, total, finished = plan.model, len(plan.trees), work.finished_layers()
    if finished == total and not final:
        return None
    original = hidden.sibling() if plan.corrects_drift else None
    snapshots = Snapshots(work, model, [hidden, original] if original else [hidden], batches)
    start, watches_range = snapshots.load(finished), plan.format.half_kernels
    for index, tensors in model.read_layers(range(start, total)):
        layer = (GivenLayer if plan.given else Layer)(plan, index, tensors, work.ranks)
        if index < finished:
            progress.stage("Catching up", index - start, finished - start)
            restore(layer, work.layer_tensors(index))
            advance(model, index, layer.source | layer.stored | layer.decoded(*layer.tree.groups), batches, hidden)
            if original:
                advance(model, index, layer.source, batches, original)
            del layer
            continue
        progress.stage("Quantizing", index, total)
        measured = sensitivity.Sensitivity(work, index, model) if plan.measures_sensitivity else None
        Capture(layer, batches, hidden, original, measured, work.split.solver_numbers).run()
        if watches_range and any(hidden[number][0].abs().max() > HALF for number in range(len(batches))):
            watches_range = False
            progress.note(f"The output of layer {index} overflows float16, which some kernels for this format use.")
        if work.ranks.leads:
            modules, shard = layer.report(), {} if plan.given else packed(layer)
            state = unfolded(layer) | adapter_tensors(layer)
            work.commit_layer(index, shard, state, partial(progress.layer_finished, index), modules)
            del shard, state
        del layer
        if index + 1 < total:
            snapshots.save_if_due(index + 1)
    return final(batches, hidden) if final else None
