"""The container of NVIDIA's ModelOpt."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from quantkit.formats.codec import Codec, Plain
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable, modules_with
from quantkit.grids import Grid
from quantkit.model.shards import Entry
from quantkit.schemes import FP8_CACHE, named

SIDE_FILE = "hf_quant_config.json"
# Each algorithm's grid and the axes of its scales. Despite its name, FP8_PB_WO is served with rounded activations.
_ALGORITHMS = {
    "FP8": (named("fp8-tensor", "static"), ""),
    "FP8_PER_CHANNEL_PER_TOKEN": (named("fp8", "dynamic"), "N"),
    "FP8_PB_WO": (named("fp8-block", "dynamic"), "N1G1"),
    "NVFP4": (named("nvfp4", "static"), "NG"),
    "W4A16_NVFP4": (named("nvfp4", "none"), "NG"),
    "MXFP8": (named("mxfp8", "dynamic"), "NG"),
}


def algorithm(grid: Grid) -> str | None:
    """Whatever the type of the scales: float32 holds them all."""
    plain = replace(grid, dtype=torch.bfloat16)
    forms = [plain, replace(plain, scale_format="float")]
    return next((name for name, (own, _) in _ALGORITHMS.items() if own in forms), None)


class ModelOpt(Format):
    name, methods = "modelopt", ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "modelopt_mxfp8")
    holds = "nvfp4, fp8-tensor with static activations, or fp8, fp8-block or mxfp8 with dynamic ones"
    cache_scales = "k_proj.k_scale", "v_proj.v_scale"

    def takes(self, grid: Grid) -> bool:
        return algorithm(grid) is not None

    def multiples(self, grid: Grid) -> tuple[int, int]:
        return 1, grid.group_size or 1

    def codec(self, grid: Grid) -> Codec:
        name = algorithm(grid) or ""
        dtype = torch.uint8 if name == "MXFP8" else torch.float32
        return Plain(grid, unit="weight_scale_2", scale_dtype=dtype, scale_axes=_ALGORITHMS[name][1])

    def config(self, declaration: Declaration) -> Config:
        (grid,) = declaration.targets
        return {
            "quant_method": "modelopt",
            "quant_algo": algorithm(grid),
            **({"group_size": grid.group_size} if grid.group_size else {}),
            "ignore": declaration.skipped,
            **({"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}} if declaration.cache else {}),
        }

    def side_files(self, config: Config, declaration: Declaration) -> dict[str, Config]:
        older: Config = {key: config[key] for key in ("quant_algo", "group_size") if key in config}
        older |= {"kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in config else None}
        return {SIDE_FILE: {"quantization": older | {"exclude_modules": config["ignore"]}}}

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        declared = declared.get("quantization", declared)
        layers, groups = declared.get("quantized_layers") or {}, (declared.get("config_groups") or {}).values()
        for module in modules_with("weight", tensors):
            block = module.rpartition(".experts.")[0] + ".experts"
            name = str((layers.get(module) or layers.get(block) or declared).get("quant_algo")).upper()
            if name == "NVFP4" and groups and not any(group.get("input_activations") for group in groups):
                name = "W4A16_NVFP4"
            if name not in _ALGORITHMS:
                raise Unreadable(f"the algorithm {name}")
            yield module, self.codec(_ALGORITHMS[name][0])

    def cache(self, declared: Config, has_scales: bool) -> Grid | None:
        declared = declared.get("quantization", declared)
        kind = declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo")
        if kind and kind != "FP8" and not (isinstance(kind, dict) and kind.get("num_bits") == 8):
            raise Unreadable(f"a cache in {kind}")
        return FP8_CACHE if kind else None
