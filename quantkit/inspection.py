"""`quantkit.inspect`: what a checkpoint holds and how quantkit would treat it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from quantkit.errors import UnsupportedModel
from quantkit.formats import compressed_tensors
from quantkit.grids import count_schemes
from quantkit.hardware import working_on
from quantkit.model.checkpoint import open_checkpoint
from quantkit.model.probe import probe
from quantkit.model.tree import LayerTree
from quantkit.plan import stream


def inspect(model: str | Path, *, trust_remote_code: bool = False) -> dict[str, Any]:
    """Sizes, bits per weight and the module tree. No layer's weights are read."""
    checkpoint = open_checkpoint(model)
    dense = compressed_tensors.dense_view(checkpoint)
    size, weights = sum(e.nbytes for e in checkpoint.tensors.values()), sum(e.numel for e in dense.tensors.values())
    result: dict[str, Any] = {
        "model": checkpoint.name,
        "model_type": checkpoint.config.get("model_type"),
        "shards": len(checkpoint.shards),
        "bytes": size,
        "weights": weights,
        "bits_per_weight_overall": 8 * size / max(weights, 1),
        "quantization": None,
        "unsupported": None,
        "tree": [],
    }
    if checkpoint.config.get("quantization_config") and (grids := compressed_tensors.declared_grids(checkpoint)):
        schemes = count_schemes(grids.values())
        packed = sum(entry.nbytes for name, entry in checkpoint.tensors.items() if name not in dense.tensors)
        decoded = sum(entry.numel for name, entry in dense.tensors.items() if name not in checkpoint.tensors)
        result["quantization"] = {
            "format": "compressed-tensors",
            **{key: value for key, value in schemes[0].items() if key != "linears"},
            "schemes": schemes,
            "bits_per_weight": 8 * packed / max(decoded, 1),
            "notes": compressed_tensors.engine_warnings(grids.values()),
        }
    with working_on(device := torch.device("cpu")):
        try:
            result["tree"] = _describe(probe(stream(dense, device, trust_remote_code)))
        except UnsupportedModel as error:
            result["unsupported"] = str(error)
    return result


def _describe(trees: list[LayerTree]) -> list[dict[str, Any]]:
    """One entry for each distinct tree, with the layers that have it."""
    layers = defaultdict(list)
    for index, tree in enumerate(trees):
        layers[repr(tree)].append(index)
    return [
        {
            "layers": indices,
            "groups": [
                {
                    "linears": {name: [rows, group.columns] for name, rows in group.linears.items()},
                    "absorber": group.absorber and {"module": group.absorber.module, "kind": group.absorber.kind},
                }
                for group in trees[indices[0]].groups
            ],
            "dense": trees[indices[0]].dense,
            "writers": trees[indices[0]].writers,
        }
        for indices in layers.values()
    ]
