"""compressed-tensors `pack-quantized`: codes to named tensors and back, and the config that declares them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.errors import QuantkitError
from quantkit.grids import IntGrid, Quantized
from quantkit.kernels.twins import unpack
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.shards import Derived, Entry

FORMAT = "pack-quantized"
ENGINE_GROUPS = (128, 64, 32)
PACKED, SCALE, SHAPE, ZERO = "weight_packed", "weight_scale", "weight_shape", "weight_zero_point"


def layout(rows: int, columns: int, grid: IntGrid) -> dict[str, Entry]:
    """The tensors that `encode` gives for a weight of this shape."""
    groups = grid.groups(columns)
    entries = {
        PACKED: Entry((rows, -(-columns * grid.bits // 32)), torch.int32),
        SCALE: Entry((rows, groups), grid.dtype),
        SHAPE: Entry((2,), torch.int64),
    }
    return entries if grid.symmetric else entries | {ZERO: Entry((-(-rows * grid.bits // 32), groups), torch.int32)}


def encode(weight: Quantized, bits: int) -> dict[str, Tensor]:
    pack = kernels.on(weight.codes.device).pack
    tensors = {PACKED: pack(weight.codes, bits), SCALE: weight.scales, SHAPE: torch.tensor(weight.codes.shape)}
    if weight.zeros is not None:
        tensors[ZERO] = pack(weight.zeros.T.contiguous(), bits).T
    return tensors


def decode(bits: int, packed: Tensor, scales: Tensor, shape: Tensor, zeros: Tensor | None = None) -> Quantized:
    rows, columns = shape.tolist()
    return Quantized(unpack(packed, bits, columns), scales, None if zeros is None else unpack(zeros.T, bits, rows).T)


def config(targets: dict[IntGrid, list[str]], ignore: Iterable[str]) -> dict[str, Any]:
    """As few keys as will do: the engines pin older releases of the library, which refuse unknown ones.

    With several grids every module is named, because SGLang would let a catch-all override the names.
    """
    groups = {}
    for number, (grid, names) in enumerate(targets.items()):
        weights = {"num_bits": grid.bits, "type": "int", "symmetric": grid.symmetric, "dynamic": False}
        weights |= {"strategy": "group", "group_size": grid.group_size} if grid.group_size else {"strategy": "channel"}
        names = names if len(targets) > 1 else ["Linear"]
        groups[f"group_{number}"] = {"targets": names, "format": FORMAT, "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": FORMAT,
        "config_groups": groups,
        "ignore": list(ignore),
    }


def dense_view(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with each packed weight decoded, to float32, as it is read."""
    settings = dict(checkpoint.config)
    if not settings.pop("quantization_config", None):
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for name, grid in declared_grids(checkpoint).items():
        module = f"{name}."
        if f"{module}weight_g_idx" in tensors:
            raise QuantkitError(f"{checkpoint.name} has shuffled groups (weight_g_idx), which quantkit cannot read.")
        if f"{module}{SHAPE}" not in tensors:
            raise QuantkitError(f"{checkpoint.name} lacks {module}{SHAPE}. Copy the whole model again.")
        rows, columns = tensors[module + SHAPE].read().tolist()
        parts = []
        for suffix, wanted in layout(rows, columns, grid).items():
            if (part := tensors.pop(module + suffix, None)) is None or part.shape != wanted.shape:
                raise QuantkitError(f"{checkpoint.name} lacks {module}{suffix} of shape {wanted.shape}.")
            parts.append(part)
        tensors[f"{module}weight"] = Derived((rows, columns), torch.float32, tuple(parts), partial(_dense, grid.bits))
    return replace(checkpoint, config=settings, tensors=tensors)


def _dense(bits: int, *tensors: Tensor) -> Tensor:
    return decode(bits, *tensors).dequantize()


def declared_grids(checkpoint: Checkpoint) -> dict[str, IntGrid]:
    """The grid of each packed module."""
    declared = checkpoint.config["quantization_config"]
    groups = list((declared.get("config_groups") or {}).values())
    if (
        not groups
        or any((group.get("format") or declared.get("format")) != FORMAT for group in groups)
        or any((group.get("weights") or {}).get("strategy") not in ("group", "channel") for group in groups)
        or any(group.get(key) for group in groups for key in ("input_activations", "output_activations"))
        or any(declared.get(key) for key in ("kv_cache_scheme", "transform_config", "sparsity_config"))
    ):
        raise QuantkitError(
            f"{checkpoint.name} is quantized in a way that quantkit cannot read yet ({declared.get('quant_method')}). "
            f"It reads compressed-tensors {FORMAT} with weight-only schemes."
        )
    targets: dict[str, IntGrid] = {}
    for group in groups:
        weights = group["weights"]
        group_size = weights["group_size"] if weights["strategy"] == "group" else None
        grid = IntGrid(weights["num_bits"], group_size, weights.get("symmetric", True))
        targets |= dict.fromkeys(group["targets"] if len(groups) > 1 else ["Linear"], grid)
    patterns = sorted(target for target in targets if target.startswith("re:"))
    grids = {}
    for module in (name.removesuffix(f".{PACKED}") for name in checkpoint.tensors if name.endswith(f".{PACKED}")):
        # The library's order: the name itself, then patterns, then the class.
        matches = chain([module], (pattern for pattern in patterns if re.match(pattern[3:], module)), ["Linear"])
        if (target := next((match for match in matches if match in targets), None)) is None:
            raise QuantkitError(f"The config of {checkpoint.name} gives no scheme for {module}.")
        grids[module] = targets[target]
    return grids
