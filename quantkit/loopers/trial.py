"""What each Linear's errors cost in KL: every layer is quantized by itself, and its errors meet the gradients.

Half of the rows calibrate and the others score, since errors look too small on the tokens that they were fitted to.
"""

from dataclasses import replace
from itertools import accumulate, chain
from math import isfinite

import torch
from torch import Tensor
from torch.nn.functional import linear

from quantkit.hardware import power_of_two
from quantkit.loopers.backward import Reached, Step, batch_tokens, descend, outlets
from quantkit.loopers.calibrated import room_beside_solver
from quantkit.loopers.capture import Capture
from quantkit.loopers.layer import Layer
from quantkit.loopers.work import Work
from quantkit.model.activations import bytes_per_token, make_batches
from quantkit.model.stream import Weight
from quantkit.model.tree import InputGroup
from quantkit.plan import Plan, in_float32
from quantkit.progress import Progress

SCORED_TOKENS = 32768  # and at least 8 rows
PLAUSIBLE = 2.0  # nats. A usable model loses far less at 4 bits


def measure(plan: Plan, work: Work, max_memory: float | None, progress: Progress) -> dict[str, float]:
    """The KL for each token that a Linear, or a block of experts, causes at the plan's width. By name in memory.

    Where keys share a huge offset, as Pythia's do, attention's gradient is a difference that bfloat16 turns to noise.
    """
    losses = _measure(plan, work, max_memory, progress)
    if plan.model.dtype == torch.float32 or sum(filter(isfinite, losses.values())) < PLAUSIBLE:
        return losses
    progress.note("This model's gradients are too noisy in bfloat16, so they are measured again in float32.")
    return _measure(in_float32(plan), work, max_memory, progress)


def _measure(plan: Plan, work: Work, max_memory: float | None, progress: Progress) -> dict[str, float]:
    assert plan.sample
    model, fitted, others = plan.model, plan.sample.rows[::2], plan.sample.rows[1::2] or plan.sample.rows
    scored = others[: max(sum(total <= SCORED_TOKENS for total in accumulate(map(len, others))), 8, work.ranks.size)]
    recipe = plan.recipe.model_copy(
        update={"effort": "balanced" if plan.corrects_drift else "fast", "adapter_rank": None}
    )
    plan = replace(plan, recipe=recipe, sample=replace(plan.sample, rows=fitted), trial=True)
    room, numbers = min(work.ranks.gather(room_beside_solver(plan, max_memory)))
    fits = power_of_two(room // (8 * bytes_per_token(model, max(map(len, fitted + scored)))))
    most = min(fits, batch_tokens(model))
    first, second = (make_batches(work.ranks.share(rows), most, model.device) for rows in (fitted, scored))
    losses, tokens = dict[str, float](), sum(map(len, scored))
    for step in descend(plan, work, first + second, len(first), room, progress):
        layer = Layer(plan, step.index, step.tensors, work.ranks)
        Capture(layer, first, step.inputs, None, None, numbers).run()
        sums = _sums(step, layer)
        for name, total in sums.items():
            losses[model.path(step.index, name)] = float(work.ranks.sum_(total)) / (2 * tokens)
        del layer
    return dict(reversed(losses.items()))


def _sums(step: Step, layer: Layer) -> dict[str, Tensor]:
    """A row's tokens meet the same errors, so they add up before squaring. Outputs have errors of their own."""
    names = list(chain(*map(outlets, layer.tree.groups)))
    sums = {name: torch.zeros((), device=step.model.device) for name in reversed(names)}
    for reached in step.passes(names):
        batch = reached.batch
        for group in layer.tree.groups:
            weights = layer.decoded(group)
            for name in outlets(group):
                change = batch.tokens(_change(step, reached, group, name, weights)).float()
                rows = change.mul_(batch.tokens(reached.gradients[name])).split(batch.lengths.tolist())
                sums[name] += torch.stack([row.sum(0) for row in rows]).square_().sum()
    return sums


def _change(step: Step, reached: Reached, group: InputGroup, name: str, weights: dict[str, Weight]) -> Tensor:
    """Of an outlet's output, with these weights."""
    model, arguments = step.model, reached.arguments[name]
    if not group.experts:
        error = weights[f"{name}.weight"] - step.tensors[f"{name}.weight"]
        return linear(arguments[0], error.to(arguments[0].dtype))
    block = model.layers[step.index].get_submodule(name)
    model.put(step.index, weights)
    changed = block(*arguments)
    model.put(step.index, {key: step.tensors[key] for key in weights})
    return changed - block(*arguments)
