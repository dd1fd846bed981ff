"""Finds each layer's module tree by watching it run, and proves each absorber by trying it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from quantkit.model import compat
from quantkit.model.rehearsal import TOKENS, Call, fresh, rehearsal
from quantkit.model.stream import StreamedModel, hidden_state
from quantkit.model.tree import Absorber, InputGroup, LayerTree
from quantkit.recipe import CONFIGS

MOST_DENSE = 0.25  # the share of a layer's matrices that may stay unquantized


def known_exceptions(model: StreamedModel) -> dict[str, Any]:
    return yaml.safe_load((CONFIGS / "models.yaml").read_bytes()).get(model.config.model_type, {})


def probe(model: StreamedModel) -> list[LayerTree]:
    """One tree for each layer. A layer built like an earlier one takes its tree, if the absorbers hold there too."""
    exceptions = known_exceptions(model)
    if reason := exceptions.get("refuse"):
        raise model.unsupported(reason)
    known: dict[str, LayerTree] = {}
    trees = []
    with rehearsal(model, head=False) as calls:
        for layer, call in zip(model.layers, calls, strict=True):
            build = repr(layer)
            tree = known.get(build)
            if tree is None or not _holds(tree.groups, layer, call, _run(layer, call)):
                tree = _probe_layer(model, layer, call, exceptions.get("dense", {}))
            known.setdefault(build, tree)
            trees.append(tree)
    linears = [model.path(index, name) for index, tree in enumerate(trees) for name in tree.shapes]
    if not linears:
        raise model.unsupported("its layers hold no Linears")
    if not compat.loads_packed(model.module, model.layers, linears):
        raise model.unsupported("transformers fails to load this architecture once its Linears are packed")
    return trees


def _run(layer: nn.Module, call: Call) -> Tensor:
    return hidden_state(layer(*map(fresh, call.args), **{key: fresh(value) for key, value in call.kwargs.items()}))


def _probe_layer(model: StreamedModel, layer: nn.Module, call: Call, keep_dense: dict[str, str]) -> LayerTree:
    seen: list[tuple[str, Tensor | None]] = []  # each call of a module with a weight, and a plain Linear's input
    outputs: dict[str, Tensor] = {}

    def record(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        plain = _is_plain_linear(module, args, output)
        seen.append((name, args[0] if plain else None))
        if plain:
            outputs[name] = output.clone()

    with ExitStack() as hooks:
        for name, module in layer.named_modules():
            if isinstance(getattr(module, "weight", None), nn.Parameter):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        expected = _run(layer, call)

    order = [name for name, _ in seen]
    reasons = {name: why for name in order for pattern, why in keep_dense.items() if fnmatchcase(name, pattern)}
    shared: dict[int, dict[str, int]] = {}
    for name, x in seen:
        if x is not None and order.count(name) == 1 and name not in reasons:
            shared.setdefault(id(x), {})[name] = layer.get_parameter(f"{name}.weight").shape[0]
    quantized = {name for linears in shared.values() for name in linears}

    matrices = {name: weight.numel() for name, weight in layer.named_parameters() if weight.ndim > 1}
    left = {name.removesuffix(".weight"): size for name, size in matrices.items()}
    left = {name: size for name, size in left.items() if name not in quantized}
    if sum(left.values()) > MOST_DENSE * sum(matrices.values()):
        raise model.unsupported(f"{max(left, key=left.__getitem__)} is not used as a plain Linear")

    groups = []
    for linears in shared.values():
        first = next(iter(linears))
        group = InputGroup(layer.get_parameter(f"{first}.weight").shape[1], linears)
        earlier = [name for name in reversed(order[: order.index(first)]) if order.count(name) == 1]
        guesses = (guess for name in earlier for guess in _guesses(model, layer, name, group.columns, quantized))
        trials = (replace(group, absorber=guess) for guess in guesses)
        groups.append(next((trial for trial in trials if _holds([trial], layer, call, expected)), group))
    dense = {name: reasons.get(name, "not used as a plain Linear") for name in left}
    once = {name: output for name, output in outputs.items() if order.count(name) == 1}
    return LayerTree(tuple(groups), dense, _writers(once, call, expected))


def _writers(outputs: dict[str, Tensor], call: Call, result: Tensor) -> dict[str, float]:
    """Explain what the layer added to its input as a weighted sum of its Linears' outputs. Empty if none does."""
    stream = call.args[0] if call.args else call.kwargs.get("hidden_states")
    outputs = {name: output for name, output in outputs.items() if output.numel() == result.numel()}
    if not outputs or not isinstance(stream, Tensor) or stream.shape != result.shape:
        return {}
    terms = torch.stack([output.flatten() for output in outputs.values()], 1).cpu().double()
    added = (result.cpu().double() - stream.cpu().double()).flatten()
    gains = terms.pinverse() @ added
    shares = gains.abs() * terms.norm(dim=0) / added.norm()
    if not (added - terms @ gains).norm() < 0.05 * added.norm():
        return {}
    return {
        name: float(f"{gain:.2g}") for name, gain, share in zip(outputs, gains, shares, strict=True) if share > 0.02
    }


def _is_plain_linear(module: nn.Module, args: tuple[Any, ...], output: Any) -> bool:
    """Whether the module computed `x W' + b` on one row for each token."""
    if not (isinstance(module, nn.Linear) and len(args) == 1 and isinstance(output, Tensor)):
        return False
    if args[0].shape[:-1] not in ((2, TOKENS), (2 * TOKENS,)) or args[0].shape[-1] != module.weight.shape[1]:
        return False
    plain = nn.functional.linear(args[0], module.weight, module.bias).float()
    return plain.shape == output.shape and bool((plain - output).norm() <= 0.02 * plain.norm())


def _guesses(
    model: StreamedModel, layer: nn.Module, name: str, columns: int, quantized: set[str]
) -> Iterator[Absorber]:
    weight = layer.get_parameter(f"{name}.weight")
    if weight.shape == (columns,):
        yield Absorber(name, "norm", columns)
        yield Absorber(name, "1+norm", columns)
    if name not in quantized:
        return
    rows = weight.shape[0]
    if rows >= columns:  # up, or V, alone or as the last or first part of a fused Linear
        yield from (Absorber(name, "rows", columns, start) for start in dict.fromkeys([rows - columns, 0]))
    heads = getattr(model.config, "num_attention_heads", None)
    if isinstance(heads, int) and heads and columns % heads == 0:
        run = columns // heads
        for repeat in (repeat for repeat in range(1, heads + 1) if heads % repeat == 0):
            values = columns // repeat
            if rows in (values, columns + 2 * values):  # V heads that several query heads share
                yield Absorber(name, "rows", run, rows - values, run, repeat)
            if rows == columns + 2 * values:  # Q, K and V interleaved head by head
                yield Absorber(name, "rows", run, (repeat + 1) * run, (repeat + 2) * run, repeat)


def _holds(groups: Iterable[InputGroup], layer: nn.Module, call: Call, expected: Tensor) -> bool:
    """Divide the absorbers' channels by powers of two and multiply the inputs back: no bit may change."""
    with ExitStack() as undo:
        for group in groups:
            if group.absorber:
                _rescale(group.absorber, group, layer, undo)
        return torch.equal(_run(layer, call), expected)


def _rescale(absorber: Absorber, group: InputGroup, layer: nn.Module, undo: ExitStack) -> None:
    module: Any = layer.get_submodule(absorber.module)
    channels = absorber.channels(group.columns, module.weight.device)
    reach = 10 if absorber.kind == "rows" else 1  # far enough to run into any clamp on the way
    powers = torch.randint(-reach, reach + 1, channels.shape, generator=torch.Generator().manual_seed(0))
    factors = module.weight.new_ones(len(module.weight))
    factors[channels] = (2.0**powers).to(factors)
    columns = absorber.spread(factors[channels])
    if absorber.kind == "rows":
        undo.enter_context(module.register_forward_hook(lambda _, __, output: output / factors.to(output)))
    else:
        for leaf, offset in (("weight", absorber.offset), ("bias", 0.0)):
            if isinstance(old := getattr(module, leaf, None), nn.Parameter):
                undo.callback(setattr, module, leaf, old)
                setattr(module, leaf, nn.Parameter((old + offset) / factors.to(old) - offset, requires_grad=False))
    for name in group.linears:
        linear = layer.get_submodule(name)
        undo.enter_context(linear.register_forward_pre_hook(lambda _, args: args[0] * columns.to(args[0])))
