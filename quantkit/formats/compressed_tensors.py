"""compressed-tensors, which holds every grid."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import torch
from torch import nn

from quantkit.formats.codec import Codec, Packed, Plain
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable, modules_with
from quantkit.formats.table import excepting, picks
from quantkit.grids import Grid
from quantkit.model.ends import End, ends_of, module_names
from quantkit.model.shards import Entry
from quantkit.schemes import FP8_CACHE, name_of

PACKED = "pack-quantized"
_FLOATS = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
_CONTAINERS = (PACKED, "int-quantized", "float-quantized", "naive-quantized", *_FLOATS.values())
_GROUPS = {"input": "group_table", "output": "group_head"}  # they sort last: readers take the first for the usual one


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


def group_of(codec: Codec, targets: list[str]) -> Config:
    grid, container = codec.grid, _container(codec.grid)
    return {
        "targets": targets,
        "format": "int-quantized" if container == PACKED and not isinstance(codec, Packed) else container,
        "weights": _arguments(grid, False),
        "input_activations": grid.inputs and _arguments(grid.inputs, True),
    }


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


def _other_embeddings(declaration: Declaration) -> set[str]:
    """Such as those of positions, by their names in memory and on disk."""
    model = declaration.model
    paths = {
        path
        for path, module in model.module.named_modules()
        if isinstance(module, nn.Embedding) and module is not model.embedding
    }
    keys = (key for path in paths for key in model.names.sources.get(f"{path}.weight", ()))
    return paths | {key.removesuffix(".weight") for key in keys}


class CompressedTensors(Format):
    name, holds, methods = (
        "compressed-tensors",
        "integers, FP8 and FP4 in groups of adjacent columns",
        ("compressed-tensors",),
    )
    mixes, cache_scales, scalar = True, ("k_scale", "v_scale"), (1,)

    def takes(self, grid: Grid) -> bool:
        return not (grid.shuffled or grid.codebook or grid.name or grid.rounds)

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
            f"group_{number}": group_of(self.codec(grid), names if len(targets) > 1 else ["Linear"])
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

    def table_codec(self, ends: tuple[End, ...], grid: Grid, bytewise: bool, config: Config) -> Codec | None:
        return self.codec(grid, "int-quantized" if bytewise and grid.bits == 8 and not grid.floating else None)

    def with_tables(self, declared: Config, declaration: Declaration) -> Config:
        model, groups = declaration.model, dict(declared["config_groups"])
        ignore, modules = list(declared.get("ignore") or ()), module_names(model)
        others = _other_embeddings(declaration)
        by_class = not others & declaration.grids.keys()

        def without(entries: list[str], end: End) -> list[str]:
            entries = [entry for entry in entries if entry != "Embedding" or end.part == "output" or not by_class]
            return [*filter(None, (excepting(entry, end, modules) for entry in entries))]

        for table in declaration.new_tables:
            for end in table.ends:
                groups = {name: group | {"targets": without(group["targets"], end)} for name, group in groups.items()}
                groups.pop(_GROUPS[end.part], None)
            for end in table.declared:
                ignore, targets = without(ignore, end), [*dict.fromkeys([end.key, end.path, f"re:{end.pattern}"])]
                if end.part == "input" and isinstance(table.codec, Packed) and by_class:  # vLLM's may have no name
                    targets.append("Embedding")
                    ignore += sorted(others - {*ignore})
                groups[_GROUPS[end.part]] = group_of(table.codec, targets)
        head = ends_of(model)[-1]
        if not any(end.part == "output" for table in declaration.tables for end in table.declared):
            names = dict.fromkeys([head.key, head.path])
            ignore += [name for name in names if not any(picks(entry, [name]) for entry in ignore)]
        groups = {name: group for name, group in groups.items() if group["targets"]}
        if any(group.get("format") not in (None, declared.get("format")) for group in groups.values()):
            groups = {name: g | {"format": g.get("format") or declared["format"]} for name, g in groups.items()}
            declared = declared | {"format": "mixed-precision"}
        return declared | {"config_groups": groups, "ignore": ignore}

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        transforms = ((declared.get("transform_config") or {}).get("config_groups") or {}).values()
        if any(not site["location"].startswith("weight") for each in transforms for site in each["apply"]):
            raise Unreadable("transforms that run with the model")
        if (declared.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Unreadable("sparse weights")
        targets: dict[str, Codec] = {}
        tables: dict[str, Codec] = {}
        for name, group in (declared.get("config_groups") or {}).items():
            container = group.get("format") or declared.get("format")
            if container not in _CONTAINERS:
                raise Unreadable(f"the format {container}")
            if group.get("output_activations") or not group.get("weights"):
                raise Unreadable("quantized outputs or attention")
            mx, inputs = container.startswith("mx"), group.get("input_activations")
            grid = replace(_grid(group["weights"], False, mx), inputs=_grid(inputs, True, mx) if inputs else None)
            found = dict.fromkeys(group["targets"], self.codec(grid, container))
            (tables if name in _GROUPS.values() else targets).update(found)
        patterns = sorted(target for target in targets if target.startswith("re:"))
        only = [*targets][: len(set(targets.values())) == 1]  # names in memory may differ from those on disk
        for module in chain(modules_with("weight_packed", tensors), modules_with("weight", tensors)):
            # The library's order: the name itself, then patterns, then the class.
            classes = ["Embedding"] * ("embed" in module.rpartition(".")[2]) + ["Linear"]
            matches = chain([module], (pattern for pattern in patterns if re.match(pattern[3:], module)), classes, only)
            if (codec := tables.get(module) or next((targets[m] for m in matches if m in targets), None)) is None:
                raise Unreadable(f"a config that gives no scheme for {module}")
            shuffled = f"{module}.{codec.groups}" in tensors
            yield module, replace(codec, grid=replace(codec.grid, shuffled=True)) if shuffled else codec

    def cache(self, declared: Config, has_scales: bool) -> Grid | None:
        return _grid(declared["kv_cache_scheme"], True) if declared.get("kv_cache_scheme") else None
