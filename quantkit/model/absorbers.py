"""Guesses which module can absorb the channel factors of an input, and proves each guess by trying it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.model.rehearsal import Call
from quantkit.model.stream import StreamedModel
from quantkit.model.trace import Trace, replaced, trace
from quantkit.model.tree import Absorber, InputGroup, with_seconds


def find_absorbers(
    model: StreamedModel, index: int, groups: list[InputGroup], call: Call, seen: Trace
) -> list[InputGroup]:
    """The groups, each with the first absorber that holds for all readers of its input together."""
    layer, quantized = model.layers[index], {name for group in with_seconds(groups) for name in group.linears}
    matrices = {
        name.removesuffix(".weight"): weight.shape[1]
        for name, weight in layer.named_parameters()
        if weight.ndim == 2 and not name.endswith("bias")
    }
    dense = {name: columns for name, columns in matrices.items() if name not in quantized}

    def changeable(name: str) -> bool:
        return name in quantized or model.path(index, f"{name}.weight") in model.names.stored

    def proven(family: list[InputGroup], guesses: Iterable[Absorber], riders: tuple[str, ...] = ()) -> list[InputGroup]:
        trials = ([replace(group, absorber=guess, riders=riders) for group in family] for guess in guesses)
        return next((trial for trial in trials if holds(trial, layer, call, seen)), family)

    found: dict[str, InputGroup] = {}
    for group in (group for group in groups if group.first not in found):
        x = seen.inputs[group.inlet][0]
        readers = {name for name, args in seen.inputs.items() if args and _same(args[0], x)}
        family = [other for other in groups if other.inlet in readers]
        riders = tuple(name for name in dense if name in readers and dense[name] == group.columns)
        # A matrix that is used without being called may read the input too, and matter only on long rows.
        hidden = any(columns == group.columns and name not in seen.inputs for name, columns in dense.items())
        earlier = [name for name in takewhile(group.first.__ne__, seen.inputs) if changeable(name)]
        guesses = [_norms(layer, name, group.columns) for name in reversed(earlier)]
        if len(family) == 1 and not riders and not group.experts:
            rows = (_rows(model, layer, name, group.columns) for name in reversed(earlier) if name in quantized)
            guesses += rows
        if not hidden and all(map(changeable, riders)):
            family = proven(family, chain(*guesses), riders)
        found |= {member.first: member for member in family}
    for name, group in found.items():
        if second := group.second:
            up = model.parts(index, name)[-1].rows
            run = 1 if up.step > 1 else len(up)
            found[name] = replace(group, second=proven([second], [Absorber(name, "rows", run, up.start, up.step)])[0])
    return [found[group.first] for group in groups]


def _same(value: Any, x: Tensor) -> bool:
    """Also as a view, or in another type."""
    if not isinstance(value, Tensor) or (value.numel(), value.shape[-1:]) != (x.numel(), x.shape[-1:]):
        return False
    return torch.equal(value.flatten().float(), x.flatten().float())


def _norms(layer: nn.Module, name: str, columns: int) -> Iterator[Absorber]:
    if layer.get_parameter(f"{name}.weight").shape == (columns,):
        yield Absorber(name, "norm", columns)
        yield Absorber(name, "1+norm", columns)


def _rows(model: StreamedModel, layer: nn.Module, name: str, columns: int) -> Iterator[Absorber]:
    rows, *others = layer.get_parameter(f"{name}.weight").shape
    if len(others) > 1:
        return
    if rows >= columns:  # up, or V, alone or as the last or first part of a fused Linear
        yield from (Absorber(name, "rows", columns, start) for start in dict.fromkeys([rows - columns, 0]))
    if (heads := model.size("num_attention_heads")) and columns % heads == 0:
        run = columns // heads
        if rows > columns and rows % heads == 0:  # K and V head by head, in latent attention
            yield Absorber(name, "rows", run, rows // heads - run, rows // heads)
        for repeat in (repeat for repeat in range(1, heads + 1) if heads % repeat == 0):
            values = columns // repeat
            if rows in (values, columns + 2 * values):  # V heads that several query heads share
                yield Absorber(name, "rows", run, rows - values, run, repeat)
            if rows == columns + 2 * values:  # Q, K and V interleaved head by head
                yield Absorber(name, "rows", run, (repeat + 1) * run, (repeat + 2) * run, repeat)


def holds(groups: list[InputGroup], layer: nn.Module, call: Call, expected: Trace) -> bool:
    """Divide the absorbers' channels by powers of two and multiply the inputs back: no bit may change, in what the
    layer hands over or in any matrix's output, be it a router's."""
    with ExitStack() as undo:
        columns: dict[Absorber, Tensor] = {}
        for group in groups:
            if absorber := group.absorber:
                if absorber not in columns:
                    columns[absorber] = _rescale(absorber, group, layer, undo)
                for linear in map(layer.get_submodule, group.linears):
                    undo.enter_context(linear.register_forward_pre_hook(_multiplying(columns[absorber])))
        results = trace(layer, call).results
    return len(results) == len(expected.results) and all(map(torch.equal, results, expected.results))


def _multiplying(factors: Tensor) -> Any:
    return lambda _, args: (args[0] * factors.to(args[0]), *args[1:])


def _rescale(absorber: Absorber, group: InputGroup, layer: nn.Module, undo: ExitStack) -> Tensor:
    """Gives the factors that the group's input was divided by."""
    module: Any = layer.get_submodule(absorber.module)
    channels = absorber.channels(group.columns, module.weight.device)
    reach = 10 if absorber.kind == "rows" else 1  # far enough to run into any clamp on the way
    powers = torch.randint(-reach, reach + 1, channels.shape, generator=torch.Generator().manual_seed(0))
    factors = module.weight.new_ones(module.weight.shape[-2 if absorber.kind == "rows" else 0])
    factors[channels] = (2.0**powers).to(factors)
    columns = absorber.spread(factors[channels])
    if absorber.kind == "rows":
        undo.enter_context(module.register_forward_hook(lambda _, __, output: output / factors.to(output)))
    else:
        for leaf, offset in (("weight", absorber.offset), ("bias", 0.0)):
            if isinstance(old := getattr(module, leaf, None), nn.Parameter):
                new = (old + offset) / factors.to(old) - offset
                undo.enter_context(replaced(layer, f"{absorber.module}.{leaf}", new))
    for name in (f"{rider}.weight" for rider in group.riders):
        old = layer.get_parameter(name)
        undo.enter_context(replaced(layer, name, old * columns.to(old)))
    return columns
