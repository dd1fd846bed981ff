"""The keys and values that attention puts in its cache: where, and a way to see or change them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn

from quantkit.errors import QuantkitError
from quantkit.model.rehearsal import TOKENS, rehearsal
from quantkit.model.stream import StreamedModel
from quantkit.model.trace import trace

Tap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # keys and values, each [rows, heads, tokens, size]


def _argument(module: nn.Module) -> str | None:
    parameters = signature(module.forward).parameters
    return next((name for name in ("cache", "past_key_values", "layer_past") if name in parameters), None)


def attentions(model: StreamedModel, index: int) -> dict[str, str]:
    """The name on disk of each attention that takes a cache, by its name within the layer."""
    found = {}
    for name, module in model.layers[index].named_modules():
        keys = (
            model.names.stored.get(model.path(index, f"{name}.{child}.weight")) for child, _ in module.named_children()
        )
        if (
            "attention" in type(module).__name__.lower()
            and _argument(module)
            and (key := next(filter(None, keys), None))
        ):
            found[name] = key.rsplit(".", 2)[0]
    return found


class _Unknown(QuantkitError, AttributeError):
    pass


class _Cache:
    """Holds nothing, which is right for whole rows."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._tap(keys, values)

    def get_seq_length(self, *_: Any) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        raise _Unknown(f"This model keeps more than keys and values in its cache ({name}), so that cannot be rounded.")


def tapped(attention: nn.Module, tap: Tap) -> AbstractContextManager[Any]:
    cache = {_argument(attention): _Cache(tap)}
    return attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | cache), with_kwargs=True)


def require_plain_caches(model: StreamedModel) -> None:
    """Refuse a model in which engines would cache other numbers than the ones that can be watched here."""

    def refuse(reason: str) -> QuantkitError:
        return QuantkitError(f"--kv-cache cannot be calibrated for this model: {reason}. Leave it out.")

    def watch(seen: list[Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        seen += keys, values
        return keys, values

    if model.size("kv_lora_rank"):
        raise refuse("engines cache a latent vector in place of its keys and values")
    if not any(attentions(model, index) for index in range(len(model.layers))):
        raise refuse("it has no attention with a cache")
    with rehearsal(model, head=False) as calls:
        for index, (layer, call) in enumerate(zip(model.layers, calls, strict=True)):
            seen: dict[str, list[Tensor]] = {name: [] for name in attentions(model, index)}
            with ExitStack() as hooks:
                for name, tensors in seen.items():
                    hooks.enter_context(tapped(layer.get_submodule(name), partial(watch, tensors)))
                try:
                    trace(layer, call)
                except _Unknown:
                    raise refuse(f"layer {index} keeps more than keys and values in its cache") from None
            for name, tensors in seen.items():
                if [tensor.shape[::2] for tensor in tensors] != [(2, TOKENS)] * 2:
                    raise refuse(f"{model.path(index, name)} does not cache keys and values of its own")
