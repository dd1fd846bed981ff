"""compressed-tensors, which holds every grid."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import torch

from quantkit.formats.codec import Codec, Packed, Plain
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable, modules_with
from quantkit.grids import Grid
from quantkit.model.shards import Entry
from quantkit.schemes import FP8_CACHE, name_of

PACKED = "pack-quantized"
_FLOATS = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
_CONTAINERS = (PACKED, "int-quantized", "float-quantized", "naive-quantized", *_FLOATS.values())


def _container(grid: Grid) -> str:
    if grid.floating:
        return _FLOATS.get(name_of(grid), "float-quantized")
    return "int-quantized" if grid.bits == 8 and grid.inputs and not grid.group_size else PACKED


def _is_mx(grid: Grid) -> bool:
    return name_of(grid).startswith("mx")


def _arguments(grid: Grid, of_inputs: bool) -> Config:
    """As few keys as will do: the engines pin older releases of the library, which refuse unknown ones."""
    nvfp4, kind = grid.scale_format == "e4m3", "float" if grid.floating else "int"
    dynamic = of_inputs and ("local" if nvfp4 else not grid.static)
    arguments: Config = {"num_bits": grid.bits, "type": kind, "symmetric": grid.symmetric, "dynamic": dynamic}
    if grid.block_rows is None:
        return arguments | {"strategy": "tensor"}
    if grid.block_rows > 1:
        return arguments | {"strategy": "block", "block_structure": [grid.block_rows, grid.group_size]}
    if not grid.group_size:
        return arguments | {"strategy": "token" if of_inputs else "channel"}
    arguments |= {"strategy": "tensor_group" if nvfp4 else "group", "group_size": grid.group_size}
    return arguments | (
        {"scale_dtype": "torch.float8_e4m3fn" if nvfp4 else "torch.uint8"} if nvfp4 or _is_mx(grid) else {}
    )


def _grid(arguments: Config, of_inputs: bool, mx: bool = False) -> Grid:
    """The inverse of `_arguments`."""
    bits, kind, size = arguments.get("num_bits", 8), arguments.get("type", "int"), arguments.get("group_size") or 0
    strategy = arguments.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
    if bits not in {"int": range(2, 9), "float": (4, 8)}.get(kind, ()):
        raise Unreadable(f"{kind} codes of {bits} bits")
    tiles: Config = {"tensor": (None, None), "attn_head": (None, None), "channel": (1, None), "token": (1, None)}
    tiles |= {"group": (1, size), "tensor_group": (1, size), "block": arguments.get("block_structure")}
    if not tiles.get(strategy):
        raise Unreadable(f"the strategy {strategy}")
    grid = Grid(bits, tiles[strategy][1], arguments.get("symmetric", True), block_rows=tiles[strategy][0])
    grid = replace(grid, floating=kind == "float", static=of_inputs and arguments.get("dynamic") is not True)
    if grid.floating and size == 32 and strategy == "group" and (mx or "uint8" in str(arguments.get("scale_dtype"))):
        return replace(grid, scale_format="ue8m0")
    return replace(grid, scale_format="e4m3") if strategy == "tensor_group" else grid


class CompressedTensors(Format):
    name, holds, methods = "compressed-tensors", "groups of adjacent columns", ("compressed-tensors",)
    mixes, cache_scales, scalar = True, ("k_scale", "v_scale"), (1,)

    def takes(self, grid: Grid) -> bool:
        return not grid.shuffled

    def codec(self, grid: Grid, container: str | None = None) -> Codec:
        container, nvfp4 = container or _container(grid), grid.scale_format == "e4m3"
        return (Packed if container == PACKED else Plain)(
            grid,
            codes="weight_packed" if container.endswith(PACKED) else "weight",
            input_scale="input_global_scale" if nvfp4 else "input_scale",
            scale_dtype=torch.uint8 if _is_mx(grid) else grid.dtype,
            scale_axes="NG" if grid.block_rows else "1",
            scalar=self.scalar,
            divides=nvfp4,
        )

    def config(self, declaration: Declaration) -> Config:
        """With several grids every module is named, because SGLang would let a catch-all override the names."""
        targets = declaration.targets
        groups = {
            f"group_{number}": {
                "targets": names if len(targets) > 1 else ["Linear"],
                "format": _container(grid),
                "weights": _arguments(grid, False),
                "input_activations": grid.inputs and _arguments(grid.inputs, True),
            }
            for number, (grid, names) in enumerate(targets.items())
        }
        first, *others = set(map(_container, targets))
        return {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": "mixed-precision" if others else first,
            "config_groups": groups,
            "ignore": declaration.ignore,
        } | ({"kv_cache_scheme": _arguments(FP8_CACHE, True)} if declaration.cache else {})

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        transforms = ((declared.get("transform_config") or {}).get("config_groups") or {}).values()
        if any(not site["location"].startswith("weight") for each in transforms for site in each["apply"]):
            raise Unreadable("transforms that run with the model")
        if (declared.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Unreadable("sparse weights")
        targets: dict[str, Codec] = {}
        for group in (declared.get("config_groups") or {}).values():
            container = group.get("format") or declared.get("format")
            if container not in _CONTAINERS:
                raise Unreadable(f"the format {container}")
            if group.get("output_activations") or not group.get("weights"):
                raise Unreadable("quantized outputs or attention")
            mx, inputs = container.startswith("mx"), group.get("input_activations")
            grid = replace(_grid(group["weights"], False, mx), inputs=_grid(inputs, True, mx) if inputs else None)
            targets |= dict.fromkeys(group["targets"], self.codec(grid, container))
        patterns = sorted(target for target in targets if target.startswith("re:"))
        only = [*targets][: len(set(targets.values())) == 1]  # names in memory may differ from those on disk
        for module in chain(modules_with("weight_packed", tensors), modules_with("weight", tensors)):
            # The library's order: the name itself, then patterns, then the class.
            classes = ["Embedding"] * ("embed" in module.rpartition(".")[2]) + ["Linear"]
            matches = chain([module], (pattern for pattern in patterns if re.match(pattern[3:], module)), classes, only)
            if (codec := next((targets[match] for match in matches if match in targets), None)) is None:
                raise Unreadable(f"a config that gives no scheme for {module}")
            shuffled = f"{module}.{codec.groups}" in tensors
            yield module, replace(codec, grid=replace(codec.grid, shuffled=True)) if shuffled else codec

    def cache(self, declared: Config, has_scales: bool) -> Grid | None:
        return _grid(declared["kv_cache_scheme"], True) if declared.get("kv_cache_scheme") else None
