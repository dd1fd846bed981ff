"""A backward pass, one layer at a time, of noise with the covariance of the KL divergence's own Hessian.

For its gradient g at some module's output, a small change d of that output costs a KL of `E (g . d)^2 / 2`.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import QuantkitError, gist
from quantkit.loopers.work import Work
from quantkit.model.activations import Activations, Batch, advance, bytes_per_token, logit_slices
from quantkit.model.prefetch import Tensors
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup
from quantkit.plan import Plan
from quantkit.progress import Progress


def outlets(group: InputGroup) -> list[str]:
    """Experts are measured together, at the output of their block."""
    return [group.inlet] if group.experts else list(group.linears)


def _stride(layers: int) -> int:
    return math.isqrt(layers - 1) + 1


def most_states(layers: int) -> int:
    """How many hidden states of all rows exist at once."""
    return 2 * _stride(layers)


def batch_tokens(model: StreamedModel) -> int:
    """At most. Each expert gets only a few of them."""
    return {"cpu": 4096, "cuda": 16384}[model.device.type] * (4 if model.experts else 1)


@dataclass(frozen=True)
class Reached:
    """What one batch gave each module that was watched."""

    batch: Batch
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of its output
    arguments: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    def watch(self, name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:  # in the first layer
            output = output.detach().requires_grad_().clone()
        self.arguments[name] = args
        self.gradients[name] = output.new_zeros(()).expand_as(output)  # stays so if it only steers a discrete choice
        output.register_hook(partial(self.gradients.__setitem__, name))
        return output


@dataclass(frozen=True)
class Step:
    """A layer on the way down."""

    model: StreamedModel
    index: int
    tensors: Tensors
    inputs: Activations
    gradients: Activations
    scored: dict[int, Batch]

    def passes(self, names: Iterable[str]) -> Iterator[Reached]:
        """Takes each batch's gradient from the layer's output to its input. The model holds the layer meanwhile."""
        with self.model.holding(self.index, self.tensors) as layer:
            modules = {name: layer.get_submodule(name) for name in names}
            for number, batch in self.scored.items():
                reached = Reached(batch)
                with _backward(self.model), ExitStack() as hooks:
                    for name, module in modules.items():
                        hooks.enter_context(module.register_forward_hook(partial(reached.watch, name)))
                    self._pass(number, batch)
                yield reached
                reached.gradients.clear()
                reached.arguments.clear()

    def _pass(self, number: int, batch: Batch) -> None:
        state = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in self.inputs[number]]
        with torch.enable_grad():
            outputs = self.model.run_layer(self.index, batch.ids, [tensor.clone() for tensor in state])
        # Of all that the last layer hands over, only the hidden state has a gradient.
        pairs = [pair for pair in zip(outputs, self.gradients[number], strict=False) if pair[0].requires_grad]
        if pairs:
            torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
        self.gradients[number] = [torch.zeros_like(t) if t.grad is None else t.grad for t in state]


def descend(
    plan: Plan, work: Work, batches: list[Batch], first_scored: int, room: int, progress: Progress
) -> Iterator[Step]:
    """The unfinished layers, from the last. Batches before `first_scored` only go up.

    Only the input of every `stride`th layer is kept on the way up; the way down makes the others again.
    """
    model, total, lowest = plan.model, len(plan.trees), work.finished_layers()
    scored, length = dict(list(enumerate(batches))[first_scored:]), max(batch.ids.shape[1] for batch in batches)
    # A backward pass takes about three times the memory of a forward one.
    room -= 4 * max(batch.ids.numel() for batch in batches) * bytes_per_token(model, length)
    room -= model.vocabulary * model.width * model.dtype.itemsize
    inputs = {0: (store := Activations(model, room, work.scratch))}

    def climb(start: int, stop: int, every: int) -> None:
        for index, tensors in model.read_layers(range(start, stop)):
            if stop == total:
                progress.stage("Running the original", index, total)
            advance(model, index, tensors, batches, inputs[index], inputs.setdefault(index + 1, store.sibling()))
            if index % every:
                inputs.pop(index).clear()

    climb(0, total, _stride(total))
    gradients = inputs.pop(total)
    with _backward(model):
        _seed(model, scored, gradients, plan.recipe.seed + work.ranks.rank, progress)
    for index, tensors in model.read_layers(range(total - 1, lowest - 1, -1)):
        progress.stage("Measuring sensitivity", total - 1 - index, total - lowest)
        climb(max(inputs), index, 1)
        yield Step(model, index, tensors, inputs[index], gradients, scored)
        inputs.pop(index).clear()
    for states in (gradients, *inputs.values()):
        states.clear()


@contextmanager
def _backward(model: StreamedModel) -> Iterator[None]:
    """Attention's backward pass on a GPU adds in another order each time, unless it is told not to."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # its own thread would warn that it has no CUDA context
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        kind = model.config.model_type
        raise QuantkitError(
            f"The backward pass of {kind} failed with '{gist(error)}'. Only --effort best and targets need one."
        ) from error
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _seed(model: StreamedModel, batches: dict[int, Batch], states: Activations, seed: int, progress: Progress) -> None:
    """Turn the last layer's outputs into their gradients.

    For random signs s and `e = sqrt(p) s`, the vector `e - p sum(e)` has the covariance `diag(p) - p p'`. That is a
    sampled label's too, but this spreads over all likely tokens at once.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    signs = (torch.randint(2, (1 << 22,), generator=generator) * 2.0 - 1).to(model.device)
    with model.with_head():
        for done, (number, batch) in enumerate(batches.items()):
            progress.stage("Scoring the original", done, len(batches))
            hidden = states[number][0]
            gradient = torch.zeros_like(hidden)
            for row, length in enumerate(batch.lengths.tolist()):
                for part in logit_slices(model, length):
                    with torch.enable_grad():
                        state = model.piece(hidden, row, part).requires_grad_()
                        logits = model.logits(batch.ids[None, row, part], state.clone())[0]
                    chances, windows = logits.softmax(-1, torch.float32), signs.unfold(0, logits.shape[1], 1)
                    picks = torch.randint(len(windows), (len(logits),), generator=generator).to(model.device)
                    noise = windows.index_select(0, picks).mul_(chances.sqrt())
                    noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1)
                    model.piece(gradient, row, part).copy_(
                        torch.autograd.grad(logits, state, noise.to(logits.dtype))[0]
                    )
            states[number] = [gradient]
