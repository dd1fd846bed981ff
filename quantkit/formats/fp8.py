"""The `fp8` container of DeepSeek, Qwen and transformers, with its `mxfp8` variant."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from quantkit.formats.codec import Codec, Plain
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, modules_with
from quantkit.grids import Grid
from quantkit.levels import FP8
from quantkit.model.shards import Entry
from quantkit.schemes import FP8_CACHE, name_of, named

_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")  # all of them multiply
_INPUTS = ("activation_scale", "input_scale", "qscale_act")
_WITHOUT_INV = {"fp8-tensor": ("vllm", "sglang"), "mxfp8": ("vllm",)}  # the engines that want `weight_scale`


class Fp8(Format):
    """Readers agree on the names of block scales only. Others are named for `engine`, or else for transformers."""

    name, methods, cache_scales = "fp8", ("fp8", "mxfp8", "fbgemm_fp8"), ("k_scale", "v_scale")
    holds = "fp8-block, fp8-tensor or mxfp8, with their activations"

    def __init__(self, engine: str | None = None) -> None:
        self._engine = engine or "transformers"

    def takes(self, grid: Grid) -> bool:
        if not grid.inputs or not grid.inputs.is_fp8:
            return False
        return name_of(grid) in ("fp8-tensor", "mxfp8") or (name_of(grid) == "fp8-block" and not grid.inputs.static)

    def suits(self, engine: str, grid: Grid) -> bool:
        return Fp8(engine).codec(grid).scale == self.codec(grid).scale

    def codec(self, grid: Grid) -> Plain:
        return Plain(
            grid,
            scale=_SCALES[self._engine in _WITHOUT_INV.get(name_of(grid), ())],
            input_scale=_INPUTS[self._engine != "transformers"],
            scale_dtype=torch.uint8 if name_of(grid).startswith("mx") else torch.float32,
            scale_axes="NG" if grid.block_rows else "",
        )

    def config(self, declaration: Declaration) -> Config:
        (grid,) = declaration.targets
        mx = name_of(grid) == "mxfp8"
        return {
            "quant_method": "mxfp8" if mx else "fp8",
            "activation_scheme": "static" if grid.has_static_inputs else "dynamic",
            "weight_block_size": grid.block_rows and [grid.block_rows, grid.group_size],
            "modules_to_not_convert": declaration.skipped,
            **({"ignored_layers": declaration.skipped} if mx else {}),  # vLLM reads only this key there
            **({"scale_fmt": "ue8m0"} if grid.scale_format == "ue8m0" else {}),
        }

    def as_stored(self, tensors: Mapping[str, Entry]) -> "Fp8":
        return Fp8(None if any(name.endswith(_SCALES[0]) for name in tensors) else "vllm")

    def scattered(self, tensors: dict[str, Entry]) -> dict[str, Entry]:
        """Fused experts, `X` and `X_scale_inv`, become a module X."""
        stacks = {name for name, entry in tensors.items() if entry.dtype == FP8 and len(entry.shape) == 3}
        stems = ((name, re.sub(r"_(activation_scale|scale_inv)$", "", name)) for name in tensors)
        leaves = {"": "weight", "_scale_inv": _SCALES[0], "_activation_scale": _INPUTS[0]}
        return {
            f"{stem}.{leaves[name[len(stem) :]]}" if stem in stacks and stem.endswith("_proj") else name: tensors[name]
            for name, stem in stems
        }

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        modules, method = list(modules_with("weight", tensors)), declared["quant_method"]
        scale, input_scale = (
            next((leaf for leaf in leaves if any(f"{module}.{leaf}" in tensors for module in modules)), leaves[0])
            for leaves in (_SCALES, _INPUTS)
        )
        block = declared.get("weight_block_size", [128, 128] if scale == _SCALES[0] else None)
        if method == "mxfp8" or block == [1, 32]:
            grid = named("mxfp8", "dynamic")
        elif block:
            grid = replace(named("fp8", "dynamic"), block_rows=block[0], group_size=block[1])
            grid = replace(grid, inputs=replace(named("fp8", "none"), group_size=block[1]))
        else:
            grid = named("fp8" if method == "fbgemm_fp8" else "fp8-tensor", "dynamic")
        if declared.get("activation_scheme") == "static":
            grid = replace(grid, inputs=FP8_CACHE)
        if declared.get("scale_fmt") == "ue8m0":
            grid = replace(grid, scale_format="ue8m0")
        usual = replace(self.codec(grid), scale=scale, input_scale=input_scale)
        for module in modules:
            if module.endswith(tuple(declared.get("modules_to_convert") or ())):  # an embedding
                yield module, Plain(named("fp8-tensor", "none"))
            elif declared.get("expert_dtype") == "fp4" and tensors[f"{module}.weight"].dtype != FP8:
                yield module, replace(usual, grid=replace(named("mxfp4", "none"), inputs=grid.inputs))
            else:
                yield module, usual

    def cache(self, declared: Config, has_scales: bool) -> Grid | None:
        """The config has no key for it."""
        return FP8_CACHE if has_scales else None
