"""From a solved layer to its shard, with the channel factors folded in, and back."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantkit.formats import lora
from quantkit.formats.codec import Linear
from quantkit.loopers.layer import Layer, matrices
from quantkit.model.cache import attentions
from quantkit.model.names import Part
from quantkit.model.shards import Entry, require_finite
from quantkit.processors import Solution
from quantkit.processors.eora import LowRank
from quantkit.processors.folding import fold
from quantkit.processors.inputs import static_scale
from quantkit.schemes import FP8_CACHE
from quantkit.trellis import Trellises
from quantkit.turns import Turns


def unfolded(layer: Layer) -> dict[str, Tensor]:
    """What `restore` needs besides the shard to run the layer exactly as it ran when it was solved."""
    state = {f"{name}.{key}": part for name, fit in layer.adapters.items() for key, part in fit._asdict().items()}
    for name, chunks in layer.solved.items():
        if layer.treatment(name).grid.codebook:  # nothing is folded into a trellis
            continue
        state[f"{name}.scales"] = torch.cat([chunk.quantized.scales for chunk in chunks])
        if layer.treatment(name).grid.offsets:  # folding rounds these too
            state[f"{name}.zeros"] = torch.cat([chunk.quantized.zeros for chunk in chunks])
        if balances := [chunk.balance for chunk in chunks if chunk.balance is not None]:
            state[f"{name}.balance"] = torch.cat(balances)
    return state


def _folded(layer: Layer) -> dict[str, Tensor]:
    """The scales of every quantized Linear, each source tensor that has taken in factors, and the peaks."""
    state = unfolded(layer)
    result = {name: tensor for name, tensor in state.items() if name.endswith(".scales")}
    result |= {f"{name}.peaks": peaks / state.get(f"{name}.balance", 1) for name, peaks in layer.peaks.items()}
    for absorber, group in {group.absorber: group for group in layer.tree.every_group}.items():
        if absorber is None or (balance := state.get(f"{group.first}.balance")) is None:
            continue
        balance = balance if absorber.kind == "rows" else balance[:1]
        if absorber.kind == "rows":
            name, grid = f"{absorber.module}.scales", layer.treatment(absorber.module).grid
            result[name] = fold(absorber, result[name], balance, grid=grid)
            if (name := f"{absorber.module.rpartition('.')[0]}.v.peaks") in result:  # those rows are the values
                result[name] = result[name] / absorber.gathered(balance)
        for leaf, offset in (("bias", 0.0), ("weight", absorber.offset))[: 1 + (absorber.kind != "rows")]:
            if (name := f"{absorber.module}.{leaf}") in layer.source:
                values = result.get(name, layer.source[name])
                result[name] = fold(absorber, values.view(len(balance), -1), balance, offset).view_as(values)
        for name in (f"{rider}.weight" for rider in group.riders):
            result[name] = (layer.source[name] * balance).to(layer.source[name].dtype)
    return result


def adapter_tensors(layer: Layer) -> dict[str, Tensor]:
    """The layer's part of the adapter, with the channel factors folded in."""
    balances = {name: chunks[0].balance for name, chunks in layer.solved.items() if chunks[0].balance is not None}
    fits = {name: fit._replace(down=fit.down * balances.get(name, 1)) for name, fit in layer.adapters.items()}
    for group in layer.tree.groups:
        if (absorber := group.absorber) and absorber.module in fits and group.first in balances:
            fit = fits[absorber.module]
            fits[absorber.module] = fit._replace(up=fold(absorber, fit.up[None], balances[group.first])[0])
    model = layer.plan.model
    paths = {model.path(layer.index, name): fit for name, fit in fits.items()}
    return lora.named(paths, layer.plan.recipe.adapter_rank or 0, layer.plan.adapter_dtype)


def packed(layer: Layer) -> dict[str, Tensor]:
    """The layer's shard."""
    model, format, folded = layer.plan.model, layer.plan.format, _folded(layer)
    require_finite({model.path(layer.index, name): tensor for name, tensor in folded.items()})
    shard: dict[str, Tensor] = {}
    for name, tensor in layer.source.items():
        (module, _, leaf), path = name.rpartition("."), model.path(layer.index, name)
        if module in layer.solved and leaf == "weight":
            shard |= _encoded(layer, module, folded)
        elif key := model.names.stored.get(path):
            shard[key] = folded.get(name, tensor)
        elif module in layer.solved and tensor.ndim == 2:  # the experts' biases
            biases = folded.get(name, tensor)
            shard |= {f"{part.key}.{leaf}": biases[part.place] for part in model.parts(layer.index, module)}
        else:  # loading rearranged it
            shard |= {key: model.checkpoint.tensors[key].read() for key in model.names.sources[path]}
    for name, key in attentions(model, layer.index).items() if layer.plan.recipe.kv_cache else ():
        for kind, leaf in zip("kv", format.cache_scales or (), strict=True):
            shard[f"{key}.{leaf}"] = format.as_scalar(static_scale(folded[f"{name}.{kind}.peaks"].max(), FP8_CACHE))
    return format.gathered(shard)


def _encoded(layer: Layer, name: str, folded: dict[str, Tensor]) -> dict[str, Tensor]:
    """Linears that share an input get the same scale for it, and so do all experts: engines take the largest anyway."""
    solutions, grid, input_scale = matrices(layer.solved[name]), layer.treatment(name).grid, None
    if grid.inputs and grid.inputs.static:
        first = next(group.first for group in layer.tree.every_group if name in group.linears)
        input_scale = static_scale(folded[f"{first}.peaks"].max(), grid.inputs)
    codec, tensors = layer.plan.format.codec(grid), dict[str, Tensor]()
    for part in layer.plan.model.parts(layer.index, name):
        solution, place = solutions[part.matrix]
        if isinstance(weight := solution.quantized[place, part.place[1]], Trellises):
            (weight,) = weight.linears.values()
        else:
            weight = replace(weight, scales=folded[f"{name}.scales"][part.place])
        linear = Linear(weight, input_scale, turns=solution.turns and solution.turns[place])
        tensors |= {f"{part.key}.{leaf}": tensor for leaf, tensor in codec.encode(linear).items()}
    return tensors


def restore(layer: Layer, stored: dict[str, Entry]) -> None:
    """Give the layer the solutions that it had, from its shard and its `unfolded` state."""
    model, format = layer.plan.model, layer.plan.format
    stored = format.scattered(stored)

    def state(name: str) -> Any:
        return stored[name].read(model.device) if name in stored else None

    def read(name: str, part: Part) -> Linear[Any]:
        codec, shape = format.codec(layer.treatment(name).grid), layer.plan.declaration.shapes[part.key]
        tensors = {leaf: stored[f"{part.key}.{leaf}"].read(model.device) for leaf in codec.layout(shape)}
        return codec.decode(tensors, shape)

    for name, (rows, _) in layer.tree.shapes.items():
        if f"{name}.up" in stored:
            layer.adapters[name] = LowRank(*(state(f"{name}.{key}") for key in LowRank._fields))
        if layer.plan.given:
            continue
        parts = model.parts(layer.index, name)
        if layer.treatment(name).grid.codebook:
            layer.solved[name] = [Solution(Trellises.of((part.rows, read(name, part).weight) for part in parts))]
            continue
        scales, zeros, turns = state(f"{name}.scales"), state(f"{name}.zeros"), dict[int, Turns]()
        whole = read(name, parts[0]).weight.empty_stack(len(scales), rows)
        for part in parts:
            whole[part.place] = (linear := read(name, part)).weight
            turns |= {part.matrix: linear.turns} if linear.turns else {}
        whole = replace(whole, scales=scales, zeros=whole.zeros if zeros is None else zeros)
        stack = Turns.stack([*turns.values()]) if turns else None
        layer.solved[name] = [Solution(whole, state(f"{name}.balance"), turns=stack)]
