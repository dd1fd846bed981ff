"""Finds each layer's module tree by watching it run."""

from dataclasses import replace
from fnmatch import fnmatchcase
from math import prod

import torch
from torch import Tensor, nn

from quantkit.model import compat
from quantkit.model.absorbers import find_absorbers, holds
from quantkit.model.exceptions import known_exceptions
from quantkit.model.rehearsal import Call, rehearsal
from quantkit.model.stream import StreamedModel
from quantkit.model.trace import Trace, replaced, trace
from quantkit.model.tree import InputGroup, LayerTree, with_seconds

MOST_DENSE = 0.25  # the share of a layer's matrices that may stay unquantized for want of a way to quantize them
NARROW = 128
# Linears that engines join, so that a narrow one cannot stay dense alone.
FUSED = (
    ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("in_proj_b", "in_proj_a"),
)  # fmt: skip


def probe(model: StreamedModel) -> list[LayerTree]:
    """One tree for each layer. A layer built like an earlier one takes its tree, if the absorbers hold there too."""
    if reason := known_exceptions(model).get("refuse"):
        raise model.unsupported(reason)
    known: dict[str, LayerTree] = {}
    trees = []
    with rehearsal(model, head=False) as calls:
        for index, (layer, call) in enumerate(zip(model.layers, calls, strict=True)):
            build, seen = repr([layer, *(weight.shape for weight in layer.parameters())]), trace(layer, call)
            tree = known.get(build)
            if tree is None or not holds(tree.every_group, layer, call, seen):
                tree = _probe_layer(model, index, call, seen)
            known.setdefault(build, tree)
            trees.append(tree)
    if not any(tree.groups for tree in trees):
        raise model.unsupported("its layers hold no Linears")
    return trees


def _probe_layer(model: StreamedModel, index: int, call: Call, seen: Trace) -> LayerTree:
    layer = model.layers[index]
    chosen = _dense_by_choice(model, index, call, seen)
    sharing: dict[int, list[str]] = {}
    for name in seen.plain:
        if name not in chosen and model.names.packable(model.path(index, name)):
            sharing.setdefault(id(seen.inputs[name][0]), []).append(name)
    groups = [_group(layer, names) for names in sharing.values()]
    for name in seen.inputs:
        if block := model.experts.get(model.path(index, name)):
            first, second = (_group(layer, [f"{name}.{stack}"], block.count) for stack in block.names)
            groups.append(replace(first, second=second))
    groups.sort(key=lambda group: list(seen.inputs).index(group.inlet))

    tables = {name for name, module in layer.named_modules() if isinstance(module, nn.Embedding)}
    sizes = {
        name.removesuffix(".weight"): prod(entry.shape)
        for name, entry in model.layer_entries(index).items()
        if len(entry.shape) > 1 and model.path(index, name) in model.parameters and not name.endswith("bias")
    }
    quantized = {name for group in with_seconds(groups) for name in group.linears}
    reasons = {
        name: "transformers rearranges it while loading" if name in seen.plain else "not used as a plain Linear"
        for name in sizes
        if name not in quantized | chosen.keys() | tables
    }
    if sum(map(sizes.__getitem__, reasons)) > MOST_DENSE * sum(sizes[name] for name in sizes.keys() - tables):
        worst = max(reasons, key=sizes.__getitem__)
        raise model.unsupported(f"{worst} cannot be quantized ({reasons[worst]})")
    reasons |= dict.fromkeys(tables, "an embedding table") | chosen
    dense = {name: reasons[name] for name in sizes if name in reasons}
    return LayerTree(tuple(find_absorbers(model, index, groups, call, seen)), dense, _writers(call, seen))


def _group(layer: nn.Module, names: list[str], experts: int = 0) -> InputGroup:
    shapes = {name: layer.get_parameter(f"{name}.weight").shape for name in names}
    return InputGroup(shapes[names[0]][-1], {name: shape[-2] for name, shape in shapes.items()}, experts=experts)


def _dense_by_choice(model: StreamedModel, index: int, call: Call, seen: Trace) -> dict[str, str]:
    """The matrices that could be quantized and should not: why."""
    layer, reasons = model.layers[index], {}
    shapes = {name: layer.get_parameter(f"{name}.weight").shape for name in seen.plain}
    for name, (_, columns) in shapes.items():
        rows = sum(shapes[other][0] for other in _fused_with(name) if other in shapes)
        if _narrow(rows, 64, model.width) or _narrow(columns, 32, model.width):
            reasons[name] = "too narrow for the engines' kernels"
        if compat.kept_in_float32(model.module, model.path(index, f"{name}.weight")):
            reasons[name] = "the model keeps it in float32"
        for pattern, why in known_exceptions(model)["dense"].items():
            if fnmatchcase(name, pattern):
                reasons[name] = why
    blocks = [name for name in seen.inputs if model.path(index, name) in model.experts]
    for name, weight in list(layer.named_parameters()) if blocks else ():
        if weight.ndim == 2 and not name.endswith("bias"):
            with replaced(layer, name, -weight):
                other = trace(layer, call)
            if any(_only_routing_differs(seen.inputs[block], other.inputs[block]) for block in blocks):
                reasons[name.removesuffix(".weight")] = "it routes tokens to experts"
    return reasons


def _fused_with(name: str) -> list[str]:
    parent, _, leaf = name.rpartition(".")
    leaves = next((leaves for leaves in FUSED if leaf in leaves), (leaf,))
    return [f"{parent}.{each}" if parent else each for each in leaves]


def _narrow(size: int, tile: int, width: int) -> bool:
    """A side so short that kernels cannot tile it, on one GPU or on several, and that saves next to nothing."""
    return size <= NARROW and (16 * size <= width or (2 * size <= width and size % tile > 0))


def _only_routing_differs(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> bool:
    same = list(map(torch.equal, first, second))
    return same[0] and not all(same)


def _writers(call: Call, seen: Trace) -> dict[str, float]:
    """Explain what the layer added to its input as a weighted sum of its Linears' outputs. Empty if none does.

    Each token is fitted on its own. An output whose gain varies, such as a gated shared expert's, is left out.
    """
    stream, result = call.args[0] if call.args else call.kwargs.get("hidden_states"), seen.results[0]
    outputs = {name: output for name, output in seen.sums.items() if output.numel() == result.numel()}
    if not outputs or not isinstance(stream, Tensor) or stream.shape != result.shape:
        return {}
    width = result.shape[-1]
    terms = torch.stack([output.reshape(-1, width) for output in outputs.values()], 2).cpu().double()
    added = (result.cpu().double() - stream.cpu().double()).reshape(-1, width, 1)
    gains = terms.pinverse() @ added
    if not (added - terms @ gains).norm() < 0.05 * added.norm():
        return {}
    spreads, means = torch.std_mean(gains[..., 0], 0)
    sure = (means.abs() * terms.norm(dim=(0, 1)) > 0.02 * added.norm()) & (spreads < 0.15 * means.abs())
    return {name: float(f"{gain:.2g}") for name, gain, writes in zip(outputs, means, sure, strict=True) if writes}
