"""`quantkit.inspect`: what a checkpoint holds and how quantkit would treat it."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from quantkit import engines, rules
from quantkit.errors import ENGINES, QuantkitError, UnsupportedModel
from quantkit.formats.compressed_tensors import CompressedTensors
from quantkit.formats.contents import read_contents, sizes
from quantkit.formats.declaration import Declaration
from quantkit.hardware import working_on
from quantkit.model.checkpoint import open_checkpoint
from quantkit.model.probe import probe
from quantkit.model.tree import LayerTree
from quantkit.plan import as_stored, quantized_shapes, stream
from quantkit.recipe import build_recipe
from quantkit.schemes import count_schemes
from quantkit.tables import describe


def inspect(model: str | Path, *, trust_remote_code: bool = False) -> dict[str, Any]:
    """Sizes, bits per weight, the module tree, and which engines load it or its default result.

    No layer's weights are read.
    """
    checkpoint = open_checkpoint(model)
    contents = read_contents(checkpoint, trust_remote_code)
    dense, format, grids = contents.dense(), contents.format or CompressedTensors(), contents.grids
    measured = sizes(checkpoint, contents)
    bits = measured.pop("bits_per_weight")
    result: dict[str, Any] = {
        "model": checkpoint.name,
        "model_type": checkpoint.config.get("model_type"),
        "shards": len(checkpoint.shards),
        **measured,
        "quantization": None,
        "unsupported": None,
        "tree": [],
        "engines": {},
    }
    if grids:
        schemes = count_schemes(grids.values())
        result["quantization"] = {
            "format": format.name,
            **{key: value for key, value in schemes[0].items() if key != "linears"},
            "kv_cache": contents.cache and ("fp8" if contents.cache.is_fp8 else f"{contents.cache.bits} bits"),
            "schemes": schemes,
            "bits_per_weight": bits,
            "tables": [],
            "notes": [],
        }
    with working_on(device := torch.device("cpu")):
        try:
            trees = probe(streamed := stream(dense, device, trust_remote_code))
        except UnsupportedModel as error:
            return result | {"unsupported": str(error)}
        with suppress(QuantkitError):  # no default group size fits, which `quantize` explains
            if grids:
                declaration = as_stored(streamed, trees, contents)
                result["quantization"]["tables"] = [*map(describe, declaration.tables)]
            else:
                treatments = rules.assign(build_recipe(None, {}), streamed, trees, streamed.dtype, format)[0]
                grids = {key: treatment.grid for key, treatment in treatments.items()}
                declaration = Declaration(streamed, trees, grids, quantized_shapes(streamed, trees), False)
            if declaration.shapes:  # GPT-2 as other tools quantize it has none of OPT's names
                result["engines"] = engines.describe(engines.verdicts(declaration, format))
    if result["quantization"]:
        failures = {name: verdict["reason"] for name, verdict in result["engines"].items() if verdict["loads"] is False}
        result["quantization"]["notes"] = [
            f"{ENGINES[name]} will not load it: {why}." for name, why in failures.items()
        ]
    return result | {"tree": _describe(trees)}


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
                    "experts": group.experts,
                }
                for group in trees[indices[0]].every_group
            ],
            "dense": trees[indices[0]].dense,
            "writers": trees[indices[0]].writers,
        }
        for indices in layers.values()
    ]
