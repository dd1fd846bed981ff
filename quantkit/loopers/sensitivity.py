"""The backward pass of `--effort best`: which tokens and which outputs of each Linear the predictions depend on.

Noise is sent back from the logits with the covariance of the KL divergence's own Hessian. For the gradients g that
reach a group's outputs, a token then weighs `|g|` in the inputs' Hessian, and the outputs' is the sum of `g g' / |g|`.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import QuantkitError, gist
from quantkit.loopers.work import Work
from quantkit.model.activations import Activations, Batch, advance, bytes_per_token, logit_slices, make_batches
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup, LayerTree
from quantkit.plan import Plan
from quantkit.processors.statistics import Hessian
from quantkit.progress import Progress

BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}


class Sensitivity:
    """One layer's measurements."""

    def __init__(self, work: Work, index: int, model: StreamedModel) -> None:
        self._entries, self._model = work.sensitivity(index), model
        self._tokens = {name: e.read(model.device) for name, e in self._entries.items() if name.endswith(".tokens")}

    def token_weights(self, group: InputGroup, batch: Batch) -> Tensor:
        """What to multiply each token's inputs by, as a column."""
        return self._tokens[f"{group.first}.tokens"][batch.span, None].sqrt().to(self._model.dtype)

    def outputs(self, group: InputGroup) -> Tensor:
        return self._entries[f"{group.first}.outputs"].read(self._model.device).float()


def _keeps_whole(tree: LayerTree, group: InputGroup, width: int) -> bool:
    """The outputs of an MLP's wide side are close to independent, and their Hessian would be by far the largest."""
    return _rows(group) <= 3 * width or group.rows < max(other.rows for other in tree.groups)


def _rows(group: InputGroup) -> int:
    """Experts are measured together, at the output of their block."""
    return (group.second or group).rows


def _outlets(group: InputGroup) -> list[str]:
    return [group.inlet] if group.experts else list(group.linears)


def _stride(layers: int) -> int:
    return math.isqrt(layers - 1) + 1


def disk_needs(plan: Plan) -> tuple[int, int]:
    """The bytes that the measurements take, and the most hidden states of all rows that exist at once."""
    sizes = (_rows(g) ** 2 for tree in plan.trees for g in tree.groups if _keeps_whole(tree, g, plan.model.width))
    return 2 * sum(sizes), 2 * _stride(len(plan.trees))


def measure(plan: Plan, work: Work, rows: list[Tensor], room: int, progress: Progress) -> None:
    """Measure every unfinished layer, unless that has been done.

    Only the input of every `stride`th layer is kept on the way up; the way down makes the others again.
    """
    model, total, lowest = plan.model, len(plan.trees), work.finished_layers()
    if all(work.has_sensitivity(index) for index in range(lowest, total)):
        return
    # A backward pass takes about three times the memory of a forward one.
    most = BATCH_TOKENS[model.device.type] * (4 if model.experts else 1)  # each expert gets only a few of them
    batches = make_batches(rows, min(most, work.split.batch_tokens // 4), model.device)
    room -= 4 * max(batch.ids.numel() for batch in batches) * bytes_per_token(model, batches[0].ids.shape[1])
    room -= model.vocabulary * model.width * model.dtype.itemsize
    stride, store = _stride(total), Activations(model, room, work.scratch)
    inputs = {0: store}

    def climb(start: int, stop: int, every: int) -> None:
        for index, tensors in model.read_layers(range(start, stop)):
            if stop == total:
                progress.stage("Running the original", index, total)
            advance(model, index, tensors, batches, inputs[index], inputs.setdefault(index + 1, store.sibling()))
            if index % every:
                inputs.pop(index).clear()

    climb(0, total, stride)
    gradients = inputs.pop(total)
    with _backward(model):
        _seed(model, batches, gradients, plan.recipe.seed, progress)
        for index, tensors in model.read_layers(range(total - 1, lowest - 1, -1)):
            progress.stage("Measuring sensitivity", total - 1 - index, total - lowest)
            climb(max(inputs), index, 1)
            measured = _Measurement(model, index, plan.trees[index], tensors).run(batches, inputs[index], gradients)
            inputs.pop(index).clear()
            work.save_sensitivity(index, measured)
    for states in (gradients, *inputs.values()):
        states.clear()
    work.flush()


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
            f"The backward pass of {kind} failed with '{gist(error)}'. Use --effort balanced."
        ) from error
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _seed(model: StreamedModel, batches: list[Batch], states: Activations, seed: int, progress: Progress) -> None:
    """Turn the last layer's outputs into their gradients.

    For random signs s and `e = sqrt(p) s`, the vector `e - p sum(e)` has the covariance `diag(p) - p p'`. That is a
    sampled label's too, but this spreads over all likely tokens at once.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    signs = (torch.randint(2, (1 << 22,), generator=generator) * 2.0 - 1).to(model.device)
    with model.with_head():
        for number, batch in enumerate(batches):
            progress.stage("Scoring the original", number, len(batches))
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


def _row_sizes(weight: Tensor) -> Tensor:
    """Squared, and for experts their mean."""
    matrices = weight.view(-1, *weight.shape[-2:])
    return torch.stack([matrix.norm(dim=1, dtype=torch.float32) for matrix in matrices]).square_().mean(0)


class _Measurement:
    def __init__(self, model: StreamedModel, index: int, tree: LayerTree, tensors: dict[str, Tensor]) -> None:
        self.model, self.index, self.tree, self.tensors = model, index, tree, tensors
        self.reached: dict[str, Tensor] = {}
        # A row's errors are in proportion to its weights, so its gradient counts by their size.
        weights = ([tensors[f"{name}.weight"] for name in (group.second or group).linears] for group in tree.groups)
        self.sizes = [torch.cat([*map(_row_sizes, each)]) for each in weights]
        self.tokens: list[list[Tensor]] = [[] for _ in tree.groups]
        self.outputs: list[Any] = [
            Hessian(_rows(group), model.device) if _keeps_whole(tree, group, model.width) else torch.zeros_like(size)
            for group, size in zip(tree.groups, self.sizes, strict=True)
        ]

    def run(self, batches: list[Batch], inputs: Activations, gradients: Activations) -> dict[str, Tensor]:
        """Takes `gradients` from the layer's output to its input."""
        with self.model.holding(self.index, self.tensors) as layer, ExitStack() as hooks:
            for name in chain(*map(_outlets, self.tree.groups)):
                hooks.enter_context(layer.get_submodule(name).register_forward_hook(partial(self._watch, name)))
            for number, batch in enumerate(batches):
                state = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs[number]]
                with torch.enable_grad():
                    outputs = self.model.run_layer(self.index, batch.ids, [tensor.clone() for tensor in state])
                # Of all that the last layer hands over, only the hidden state has a gradient.
                pairs = [pair for pair in zip(outputs, gradients[number], strict=False) if pair[0].requires_grad]
                if pairs:
                    torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
                gradients[number] = [torch.zeros_like(t) if t.grad is None else t.grad for t in state]
                self._add(batch)
        return self._results()

    def _watch(self, name: str, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:  # in the first layer
            output = output.detach().requires_grad_().clone()
        self.reached[name] = output.new_zeros(()).expand_as(output)  # stays so if it only steers a discrete choice
        output.register_hook(partial(self.reached.__setitem__, name))
        return output

    def _add(self, batch: Batch) -> None:
        for place, group in enumerate(self.tree.groups):
            gradient = torch.cat([batch.tokens(self.reached.pop(name)) for name in _outlets(group)], 1)
            squares = gradient.float().square()
            self.tokens[place].append(norms := (squares @ self.sizes[place]).sqrt_())
            shares = torch.where(norms > 0, 1 / norms, 0.0)
            if isinstance(self.outputs[place], Hessian):
                self.outputs[place].add(gradient.mul_(shares.sqrt_()[:, None]))
            else:
                self.outputs[place] += shares @ squares

    def _results(self) -> dict[str, Tensor]:
        """Scaled to a mean of 1. With few tokens, or no finite gradient, all tokens and outputs come to count alike."""
        results: dict[str, Tensor] = {}
        for group, tokens, sums in zip(self.tree.groups, map(torch.cat, self.tokens), self.outputs, strict=True):
            outputs = sums.finish()[0] if isinstance(sums, Hessian) else sums
            diagonal = outputs.diagonal() if outputs.ndim == 2 else outputs
            trust = len(tokens) / (len(tokens) + self.model.width)
            outputs *= trust / diagonal.mean()
            diagonal += 1 - trust
            tokens = tokens * (trust / tokens.mean()) + (1 - trust)
            if not (tokens.isfinite().all() & outputs.isfinite().all()):
                tokens, outputs = torch.ones_like(tokens), outputs.new_ones(len(outputs))
            results |= {f"{group.first}.tokens": tokens, f"{group.first}.outputs": outputs.bfloat16()}
        return results
