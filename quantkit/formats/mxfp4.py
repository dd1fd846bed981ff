"""The `mxfp4` container of gpt-oss: only its experts, fused, with gate and up in alternate rows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.codec import Codec, Plain
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, modules_with
from quantkit.grids import Grid
from quantkit.model.shards import Derived, Entry, Stored
from quantkit.schemes import name_of, named

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SUFFIXES = {"weight": "blocks", "weight_scale": "scales", "bias": "bias"}


class Mxfp4(Format):
    name, holds, methods = "mxfp4", "mxfp4, weights only", ("mxfp4",)
    only_experts = True

    def takes(self, grid: Grid) -> bool:
        return name_of(grid) == "mxfp4" and grid.inputs is None

    def objection(self, declaration: Declaration) -> str | None:
        model = declaration.model
        experts = {
            part.key
            for path, block in model.experts.items()
            for name in block.names
            for part in model.names.parts(f"{path}.{name}")
        }
        if model.config.model_type != "gpt_oss" or declaration.grids.keys() != experts:
            return "anything but all the experts of gpt-oss"
        return super().objection(declaration)

    def codec(self, grid: Grid) -> Codec:
        return Plain(grid, scale_dtype=torch.uint8)

    def config(self, declaration: Declaration) -> Config:
        return {"quant_method": "mxfp4", "modules_to_not_convert": declaration.skipped}

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        return ((module, self.codec(named("mxfp4", "none"))) for module in modules_with("weight", tensors))

    def scattered(self, tensors: dict[str, Entry]) -> dict[str, Entry]:
        result = dict(tensors)
        for match in filter(None, (re.fullmatch(r"(.*)\.(gate_up_proj|down_proj)_blocks", name) for name in tensors)):
            (block, stack), sizes = match.groups(), (*tensors[match[0]].shape, 0, 0, 0)
            for (leaf, suffix), shape in zip(_SUFFIXES.items(), ((*sizes[:3], 16), sizes[:3], sizes[:2]), strict=True):
                entry = result.pop(name := f"{block}.{stack}_{suffix}", None)
                if not isinstance(entry, Stored) or entry.shape != shape:
                    raise QuantkitError(f"The model lacks {name} of shape {shape}. Copy the whole model again.")
                ways = len(_PARTS[stack])
                own = (shape[1] // ways, prod(shape[2:]))[: len(shape) - 1]
                for expert in range(shape[0]):
                    matrix = replace(entry, shape=shape[1:], offset=entry.offset + expert * entry.nbytes // shape[0])
                    for way, part in enumerate(_PARTS[stack]):
                        rows = partial(_rows, slice(way, None, ways), own)
                        result[f"{block}.{expert}.{part}.{leaf}"] = Derived(own, entry.dtype, (matrix,), rows)
        return result

    def gathered(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        result, blocks = {}, defaultdict[str, set[int]](set)
        for name, tensor in shard.items():
            if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.\w+\.\w+", name):
                blocks[match[1]].add(int(match[2]))
            else:
                result[name] = tensor
        for (block, experts), (stack, parts), (leaf, suffix) in product(
            blocks.items(), _PARTS.items(), _SUFFIXES.items()
        ):
            matrices = ([shard[f"{block}.{expert}.{part}.{leaf}"] for part in parts] for expert in sorted(experts))
            fused = torch.stack([torch.stack(halves, 1).flatten(0, 1) for halves in matrices])
            result[f"{block}.{stack}_{suffix}"] = fused.unflatten(2, (-1, 16)) if leaf == "weight" else fused
        return result


def _rows(rows: slice, shape: tuple[int, ...], matrix: Tensor) -> Tensor:
    return matrix[rows].reshape(shape)
