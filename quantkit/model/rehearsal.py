"""A short run on stand-in weights, which shows before any real work whether a model can be streamed.

Every layer borrows the same random numbers, so this reads no layer from disk and needs the memory of one weight.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError, gist
from quantkit.model.stream import StreamedModel

TOKENS = 7
_EXPERTS = ("expert", "moe")


@dataclass(frozen=True)
class Call:
    """What the model gave a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _AtHead(Exception):
    pass


@contextmanager
def rehearsal(model: StreamedModel, head: bool) -> Iterator[list[Call]]:
    """Load the outer weights and check the model. Inside, every layer holds stand-ins and can be called."""
    for name, module in model.layers.named_modules(prefix=model.prefix):
        if any(word in f"{name.rpartition('.')[2]} {type(module).__name__}".lower() for word in _EXPERTS):
            raise model.unsupported(f"{name} is a mixture of experts")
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
    shapes = [parameter.shape for parameter in model.layers.parameters()]
    generator = torch.Generator(model.device).manual_seed(0)
    size, widest = max(shape.numel() for shape in shapes), max(shape[-1] for shape in shapes if shape)
    noise = torch.empty(size + 1024, dtype=model.dtype, device=model.device)
    period = torch.randn(min(len(noise), 1_000_003), generator=generator, device=model.device) * widest**-0.5
    for part in noise.split(len(period)):
        part.copy_(period[: len(part)])
    # Eighths stay exact in bfloat16 when halved, doubled or added to 1.
    eighths = (torch.randint(4, 13, (widest + 1024,), generator=generator, device=model.device) / 8).to(model.dtype)
    for index in range(len(model.layers)):
        tensors = {}
        for place, (name, entry) in enumerate(model.layer_entries(index).items()):
            if model.path(index, name) not in model.parameters:
                tensors[name] = entry.read(model.device)
                continue
            pool = noise if len(entry.shape) > 1 or name.endswith("bias") else eighths
            tensors[name] = pool[place % 16 * 64 :][: entry.numel].view(entry.shape)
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
    if not torch.equal(expected[:, :-1], changed[:, :-1]):
        raise model.unsupported("it is not causal: a token's state depends on later tokens")
    # `other` ran last and runs again midway, so whatever a layer keeps for later ones, outside its output, is stale.
    hidden: Any = None
    for index in range(len(model.layers)):
        before, hidden = hidden, model.run_layer(index, ids, hidden)
        if index in (0, len(model.layers) // 2):
            model.run_layer(index, other.flip(1), None if before is None else before.flip(1))
    if hidden.shape[:-1] != ids.shape:
        raise model.unsupported("its layers do not pass on one vector for each token")
    if not torch.equal(head_input(model, lambda: model.logits(ids, hidden)), expected):
        raise model.unsupported("its layers pass on more than their hidden state")
    return calls


def _plain_forward(model: StreamedModel, ids: Tensor) -> tuple[list[Call], Tensor]:
    calls: list[Call] = []

    def watch(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if index != len(calls):
            raise model.unsupported("its layers do not run once each, in order")
        calls.append(Call(tuple(map(fresh, args)), {key: fresh(value) for key, value in kwargs.items()}))
        output = forward(*args, **kwargs)
        model.extras[index] = None if isinstance(output, Tensor) else (None,) * (len(output) - 1)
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
        with model.module.get_output_embeddings().register_forward_pre_hook(leave):
            forward()
    except _AtHead as reached:
        return reached.args[0]
    raise model.unsupported("its logits do not come from its head")


def fresh(value: Any) -> Any:
    """A copy of a tensor argument, since some layers change their input in place."""
    return value.clone() if isinstance(value, Tensor) else value
