"""One run of a layer, with what each of its modules was given and gave."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from quantkit.model.experts import Stacked
from quantkit.model.handover import mappings_in, tensors_in
from quantkit.model.rehearsal import TOKENS, Call


@dataclass
class Trace:
    """Its dicts hold the modules with weights that ran once, in the order that they finished."""

    inputs: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    plain: list[str] = field(default_factory=list)  # those that computed `x W' + b` on one row for each token
    sums: dict[str, Tensor] = field(default_factory=dict)  # the outputs of those and of experts
    results: list[Tensor] = field(default_factory=list)  # all that the layer hands over, then every matrix's output


def trace(layer: nn.Module, call: Call) -> Trace:
    seen, calls = Trace(), Counter[str]()
    products: list[Tensor] = []

    def record(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        calls[name] += 1
        seen.inputs[name] = args
        if plain := _is_plain_linear(module, args, output):
            seen.plain.append(name)
        if plain or _holds_experts(module):
            seen.sums[name] = output.clone()
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
            products.extend(tensor.clone() for tensor in tensors_in(output))

    with ExitStack() as hooks:
        for name, module in layer.named_modules():
            if isinstance(getattr(module, "weight", None), nn.Parameter) or _holds_experts(module):
                hooks.enter_context(module.register_forward_hook(partial(record, name), prepend=True))
        call = call.fresh()
        seen.results = tensors_in((layer(*call.args, **call.kwargs), mappings_in(call.kwargs))) + products
    for name in (name for name, count in calls.items() if count > 1):
        del seen.inputs[name]
        seen.sums.pop(name, None)
    seen.plain = [name for name in seen.plain if name in seen.inputs]
    return seen


def _holds_experts(module: nn.Module) -> bool:
    return any(isinstance(child, Stacked) for child in module.children())


def _is_plain_linear(module: nn.Module, args: tuple[Any, ...], output: Any) -> bool:
    if not (isinstance(module, nn.Linear) and len(args) == 1 and isinstance(output, Tensor)):
        return False
    *axes, columns = args[0].shape
    if [size for size in axes if size > 1] not in ([2, TOKENS], [2 * TOKENS]) or columns != module.weight.shape[1]:
        return False
    bias = None if module.bias is None else module.bias.to(args[0].dtype)
    plain = nn.functional.linear(args[0], module.weight.to(args[0].dtype), bias).float()
    return plain.shape == output.shape and bool((plain - output).norm() <= 0.02 * plain.norm())


@contextmanager
def replaced(layer: nn.Module, name: str, value: Tensor) -> Iterator[None]:
    """The layer with another value for one parameter."""
    path, _, leaf = name.rpartition(".")
    owner, old = layer.get_submodule(path), layer.get_parameter(name)
    setattr(owner, leaf, nn.Parameter(value, requires_grad=False))
    try:
        yield
    finally:
        setattr(owner, leaf, old)
