"""From a solved layer to its shard, with the channel factors folded in, and back."""

import torch
from torch import Tensor

from quantkit.formats import compressed_tensors
from quantkit.grids import Quantized
from quantkit.loopers.layer import Layer, matrices
from quantkit.model.shards import Entry, require_finite
from quantkit.processors import Solution
from quantkit.processors.folding import fold


def unfolded(layer: Layer) -> dict[str, Tensor]:
    """What `restore` needs besides the shard to run the layer exactly as it ran when it was solved."""
    state = {}
    for name, chunks in layer.solved.items():
        state[f"{name}.scales"] = torch.cat([chunk.quantized.scales for chunk in chunks])
        if balances := [chunk.balance for chunk in chunks if chunk.balance is not None]:
            state[f"{name}.balance"] = torch.cat(balances)
    return state


def _folded(layer: Layer) -> dict[str, Tensor]:
    """The scales of every quantized Linear, and each source tensor that has taken in factors."""
    state = unfolded(layer)
    result = {name: tensor for name, tensor in state.items() if name.endswith(".scales")}
    for absorber, group in {group.absorber: group for group in layer.tree.every_group}.items():
        if absorber is None or (balance := state.get(f"{group.first}.balance")) is None:
            continue
        balance = balance if absorber.kind == "rows" else balance[:1]
        if absorber.kind == "rows":
            result[f"{absorber.module}.scales"] = fold(absorber, result[f"{absorber.module}.scales"], balance)
        for leaf, offset in (("bias", 0.0), ("weight", absorber.offset))[: 1 + (absorber.kind != "rows")]:
            if (name := f"{absorber.module}.{leaf}") in layer.source:
                values = result.get(name, layer.source[name])
                result[name] = fold(absorber, values.view(len(balance), -1), balance, offset).view_as(values)
        for name in (f"{rider}.weight" for rider in group.riders):
            result[name] = (layer.source[name] * balance).to(layer.source[name].dtype)
    return result


def packed(layer: Layer) -> dict[str, Tensor]:
    """The layer's shard."""
    model, folded = layer.plan.model, _folded(layer)
    require_finite({model.path(layer.index, name): tensor for name, tensor in folded.items()})
    shard: dict[str, Tensor] = {}
    for name, tensor in layer.source.items():
        (module, _, leaf), path = name.rpartition("."), model.path(layer.index, name)
        if module in layer.solved and leaf == "weight":
            shard |= _encoded(layer, module, folded[f"{module}.scales"])
        elif key := model.names.stored.get(path):
            shard[key] = folded.get(name, tensor)
        elif module in layer.solved and tensor.ndim == 2:  # the experts' biases
            biases = folded.get(name, tensor)
            shard |= {f"{part.key}.{leaf}": biases[part.place] for part in model.parts(layer.index, module)}
        else:  # loading rearranged it
            shard |= {key: model.checkpoint.tensors[key].read() for key in model.names.sources[path]}
    return shard


def _encoded(layer: Layer, name: str, scales: Tensor) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    solutions, bits = matrices(layer.solved[name]), layer.treatment(name).grid.bits
    for part in layer.plan.model.parts(layer.index, name):
        solution, place = solutions[part.matrix]
        quantized = solution.quantized[place, part.place[1]].with_scales(scales[part.place])
        tensors |= {f"{part.key}.{leaf}": tensor for leaf, tensor in compressed_tensors.encode(quantized, bits).items()}
    return tensors


def restore(layer: Layer, stored: dict[str, Entry]) -> None:
    """Give the layer the solutions that it had, from its shard and its `unfolded` state."""
    model = layer.plan.model
    for name, (rows, columns) in layer.tree.shapes.items():
        grid, scales = layer.treatment(name).grid, stored[f"{name}.scales"].read(model.device)
        codes = scales.new_empty(len(scales), rows, columns, dtype=torch.int8)
        whole = Quantized(codes, scales.clone(), None if grid.symmetric else torch.empty_like(scales, dtype=torch.int8))
        for part in model.parts(layer.index, name):
            keys = (f"{part.key}.{leaf}" for leaf in compressed_tensors.layout(len(part.rows), columns, grid))
            whole[part.place] = compressed_tensors.decode(grid.bits, *(stored[key].read(model.device) for key in keys))
        balance = stored[f"{name}.balance"].read(model.device) if f"{name}.balance" in stored else None
        layer.solved[name] = [Solution(whole.with_scales(scales), balance)]
