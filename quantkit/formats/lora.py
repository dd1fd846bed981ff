"""Adapters in PEFT's LoRA layout: a Linear's output gains `x A' B'`, times a factor that ours leave at 1."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad

from quantkit.errors import QuantkitError, gist
from quantkit.model.checkpoint import ADAPTER, Checkpoint, locate, read_json
from quantkit.model.shards import Entry, list_shard, require_finite, write_tensors
from quantkit.model.stream import StreamedModel

CONFIG, WEIGHTS, NONE = "adapter_config.json", "adapter_model.safetensors", "none"
PREFIX, LEAVES = "base_model.model.", ("lora_B.weight", "lora_A.weight")  # up and down
_BASE = "quantkit_base"  # in the file's metadata: some weights of the checkpoint that the adapter was fitted to
_NAME = re.compile(rf"{re.escape(PREFIX)}(.*)\.lora_[AB]\.weight")
# With these, PEFT would change the model's own weights, or apply the adapter only in part.
_VARIANTS = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "target_parameters")


def named(fits: dict[str, Any], rank: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """From each module's up and down, by its name in memory. Zeros fill up a lower rank."""
    tensors = dict[str, Tensor]()
    for path, (up, down) in fits.items():
        parts = pad(up, (0, rank - len(down))), pad(down, (0, 0, 0, rank - len(down)))
        tensors |= {f"{PREFIX}{path}.{leaf}": part.to(dtype) for leaf, part in zip(LEAVES, parts, strict=True)}
    require_finite(tensors)
    return tensors


def _sketch(dense: Checkpoint, key: str) -> Tensor:
    return dense.tensors[key].read()[:8, :8].float().flatten()


def write(folder: Path, kept: dict[str, Entry], model: StreamedModel, dense: Checkpoint, base: str | None) -> list[str]:
    """The adapter among the `kept` tensors, for the checkpoint that decodes to `dense`. Gives its files' names."""
    tensors = {name: entry.read() for name, entry in kept.items() if name.startswith(PREFIX)}
    paths = sorted({_NAME.sub(r"\1", name) for name in tensors})
    keys = (model.names.stored[f"{path}.weight"] for path in (paths[0], paths[-1]))
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS, tensors, {_BASE: json.dumps({key: _sketch(dense, key).tolist() for key in keys})})
    rank = len(tensors[f"{PREFIX}{paths[0]}.{LEAVES[1]}"])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": paths,
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return [CONFIG, WEIGHTS]


@dataclass(frozen=True)
class Adapter:
    name: str
    linears: dict[str, tuple[Entry, Entry, float]]  # by name in memory: up, down and their factor

    @property
    def nbytes(self) -> int:
        return sum(up.nbytes + down.nbytes for up, down, _ in self.linears.values())


def open_adapter(wanted: str | Path | None, dense: Checkpoint) -> Adapter | None:
    """A folder or a hub id, by default the checkpoint's own adapter if it has one."""
    if wanted == NONE or (wanted is None and not (dense.folder / ADAPTER).is_dir()):
        return None
    folder, name = locate(dense.folder / ADAPTER if wanted is None else wanted)
    for file in (file for file in (CONFIG, WEIGHTS) if not (folder / file).is_file()):
        raise QuantkitError(f"{folder} has no {file}, so it is not a whole adapter.")
    config, tensors = read_json(folder / CONFIG), list_shard(folder / WEIGHTS)
    odd = [key for key in _VARIANTS if config.get(key)] + [key for key in tensors if not _NAME.fullmatch(key)]
    odd += [str(config.get("peft_type"))] * (config.get("peft_type", "LORA") != "LORA")
    odd += (
        [start]
        if isinstance(start := config.get("init_lora_weights"), str) and start not in ("gaussian", "eva")
        else []
    )
    if odd or not tensors:
        raise QuantkitError(f"quantkit applies only plain LoRA, and the adapter {name} has {[*odd, 'no tensors'][0]}.")
    linears = {}
    try:
        for path in sorted({_NAME.sub(r"\1", key) for key in tensors}):
            up, down = (tensors[f"{PREFIX}{path}.{leaf}"] for leaf in LEAVES)
            linears[path] = up, down, _factor(config, path, down.shape[0])
        with safe_open(folder / WEIGHTS, "pt") as file:
            sketches = json.loads((file.metadata() or {}).get(_BASE, "{}"))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise QuantkitError(f"The adapter {name} is incomplete or malformed: {gist(error)}.") from None
    for key, numbers in sketches.items():
        found, expected = _sketch(dense, key) if key in dense.tensors else torch.empty(0), torch.tensor(numbers)
        if found.shape != expected.shape or (found - expected).norm() > 0.01 * expected.norm():
            raise QuantkitError(
                f"The adapter {name} corrects the errors of another checkpoint than {dense.name}. "
                "Make one for this with `quantkit adapt`."
            )
    return Adapter(name, linears)


def _factor(config: dict[str, Any], path: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((own for pattern, own in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path)), config["lora_alpha"])
    return alpha / rank ** (0.5 if config.get("use_rslora") else 1)
