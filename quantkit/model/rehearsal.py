"""A short run on stand-in weights, which shows before any real work whether a model can be streamed.

Every layer borrows the same random numbers, so this reads no layer from disk and needs the memory of one weight.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError, gist
from quantkit.model.experts import Stacked
from quantkit.model.handover import Handover, State, mappings_in, tensors_in
from quantkit.model.stream import StreamedModel

TOKENS = 7


@dataclass(frozen=True)
class Call:
    """What the model gave a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def fresh(self) -> "Call":
        """With copies of what a layer may change in place."""
        kwargs = {name: _cloned(value) for name, value in self.kwargs.items()}
        return Call(tuple(map(_cloned, self.args)), kwargs | mappings_in(kwargs))


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


class _AtHead(Exception):
    pass


@contextmanager
def rehearsal(model: StreamedModel, head: bool) -> Iterator[list[Call]]:
    """Load the outer weights and check the model. Inside, every layer holds stand-ins and can be called."""
    model.check_tensors()
    model.load_outer(head)
    with ExitStack() as stack:
        for index, tensors in enumerate(_stand_ins(model)):
            stack.enter_context(model.holding(index, tensors))
        try:
            yield _check(model)
        except (QuantkitError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise model.unsupported(f"a trial run, layer by layer, failed with '{gist(error)}'") from error


def _stand_ins(model: StreamedModel) -> Iterator[dict[str, Tensor]]:
    shapes = {
        f"{name}.{leaf}": torch.Size((1, *weight.shape[1:])) if isinstance(module, Stacked) else weight.shape
        for name, module in model.layers.named_modules(prefix=model.prefix)
        for leaf, weight in module.named_parameters(recurse=False)
        if weight.is_floating_point()
    }
    generator = torch.Generator(model.device).manual_seed(0)
    size, widest = max(map(torch.Size.numel, shapes.values())), max(shape[-1] for shape in shapes.values() if shape)
    noise = torch.empty(size + 1024, dtype=model.dtype, device=model.device)
    period = torch.randn(min(len(noise), 1_000_003), generator=generator, device=model.device) * widest**-0.5
    for part in noise.split(len(period)):
        part.copy_(period[: len(part)])
    # Eighths stay exact in bfloat16 when halved, doubled or added to 1.
    eighths = (torch.randint(4, 13, (widest + 1024,), generator=generator, device=model.device) / 8).to(model.dtype)
    for index in range(len(model.layers)):
        tensors = {}
        for place, (name, entry) in enumerate(model.layer_entries(index).items()):
            if (shape := shapes.get(model.path(index, name))) is None:
                tensors[name] = entry.read(model.device)
                continue
            pool = noise if len(shape) > 1 or name.endswith("bias") else eighths
            tensors[name] = pool[place % 16 * 64 :][: shape.numel()].view(shape)
        yield tensors


def trial_ids(model: StreamedModel) -> Tensor:
    return torch.randint(model.vocabulary, (2, TOKENS), generator=torch.Generator().manual_seed(0))


def _check(model: StreamedModel) -> list[Call]:
    ids = trial_ids(model)
    other = ids.clone()
    other[:, -1] = (ids[:, -1] + 1) % model.vocabulary
    calls, expected = _plain_forward(model, ids)
    _, changed = _plain_forward(model, other)
    # Padding follows the tokens and gets no mask, which is exact only if no token looks ahead.
    # A model that routes its own tokens may round the others differently when the last goes elsewhere.
    if not torch.allclose(expected[:, :-1], changed[:, :-1], rtol=0, atol=1e-5 * float(expected.abs().max())):
        raise model.unsupported("it is not causal: a token's state depends on later tokens")
    shape = tensors_in(model.handovers[-1].output)[0].shape
    axes = [axis for axis in range(len(shape)) if shape[axis : axis + 2] == ids.shape]
    if not axes:
        raise model.unsupported("its layers do not pass on a state for each token")
    model.row_axis = axes[0]
    # Some layers return attention weights and the like, which would be costly to keep for nothing.
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        if torch.equal(_replay(model, ids, other), expected):
            return calls
    model.handovers = [replace(handover, linked=True) for handover in model.handovers]
    if not torch.equal(_replay(model, ids, other), expected):
        raise model.unsupported("its layers depend on each other through more than their arguments and results")
    return calls


def _replay(model: StreamedModel, ids: Tensor, other: Tensor) -> Tensor:
    """`other` runs each layer after `ids`, so whatever a layer keeps for later ones in secret is stale."""
    state: State = []
    decoy: State = []
    for index in range(len(model.layers)):
        state, decoy = model.run_layer(index, ids, state), model.run_layer(index, other.flip(1), decoy)
    result, other_result = (head_input(model, partial(model.logits, ids, each[0])) for each in (state, decoy))
    if torch.equal(result, other_result):
        raise model.unsupported("its logits do not come from its main stack of layers")
    return result


def _plain_forward(model: StreamedModel, ids: Tensor) -> tuple[list[Call], Tensor]:
    calls: list[Call] = []
    model.handovers = []

    def watch(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if index != len(calls):
            raise model.unsupported("text does not pass through each of its layers once, in order")
        calls.append(Call(args, kwargs).fresh())
        output = forward(*args, **kwargs)
        filled = {name: content for name, content in mappings_in(kwargs).items() if not calls[0].kwargs.get(name)}
        model.handovers.append(Handover(output, filled))
        return output

    result = head_input(model, lambda: model.forward(ids, watch))
    if len(calls) != len(model.layers):
        raise model.unsupported("text does not pass through all of its layers")
    return calls, result


def head_input(model: StreamedModel, forward: Callable[[], Any]) -> Tensor:
    """Run a forward up to the head, whose weights need not be loaded."""

    def leave(_: Any, args: tuple[Tensor, ...]) -> None:
        raise _AtHead(args[0])

    try:
        with model.head.register_forward_pre_hook(leave):
            forward()
    except _AtHead as reached:
        return reached.args[0]
    raise model.unsupported("its logits do not come from its head")
