"""A model's folder: its config, its tensors and the files beside them."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from torch.utils._pytree import tree_leaves

from quantkit.errors import QuantkitError, gist, some
from quantkit.model import gguf_tensors
from quantkit.model.shards import Entry, list_shard

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
ADAPTER = "quantkit-adapter"  # the folder, within a model's, of the adapter that was made along with it
SAFEGUARD = "-would-load-"  # in a value of the config that is there to stop a loader
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# The unquantized weights in any container. Engines might load these in place of the result.
WEIGHT_FILES = (
    "model.safetensors*", "model-*.safetensors", "pytorch_model*", "consolidated*", "optimizer.pt", "*.h5",
    "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.tflite", "*.gguf", "*.ckpt", "*.mlmodel", "weight.bin",
)  # fmt: skip
# These describe the quantization of a source, and would contradict that of a result.
QUANTIZATION_FILES = (
    "quantize_config.json", "quant_config.json", "hf_quant_config.json", "quantization_config.json", "quant_log.csv",
    "quantkit-recipe.yaml", "quantkit-report.json",
)  # fmt: skip
_POINTERS = ("auto_map", "configuration_files", "fast_tokenizer_files")  # keys that name other files
FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id or the folder's name, never a path
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, Entry]
    shards: tuple[Path, ...]

    @property
    def dtype(self) -> torch.dtype | None:
        """The type that loaders give the model, if the config says."""
        configs = (self.config, self.config.get("text_config") or {})
        name = next((each[key] for each in configs for key in ("dtype", "torch_dtype") if each.get(key)), None)
        return FLOATS.get(str(name).removeprefix("torch."))

    def other_files(self) -> tuple[list[Path], list[Path]]:
        """The side files and the copies of the weights, both relative to the folder."""
        side: list[Path] = []
        copies: list[Path] = []
        for path in files_in(self.folder):
            if self.folder / path not in self.shards and str(path) not in (CONFIG, INDEX, *QUANTIZATION_FILES):
                (copies if is_weight_file(path) else side).append(path)
        side = [path for path in side if not {".git", ".cache"} & set(path.parts)]
        # A link in a model from elsewhere could put any private file into a result. The hub's cache links to its blobs.
        homes = {self.folder, *(path.resolve().parent for path in (self.folder / CONFIG, *self.shards))}
        for path, target in ((path, (self.folder / path).resolve()) for path in side):
            if homes.isdisjoint(target.parents) and "blobs" not in target.parts:
                raise QuantkitError(
                    f"{self.folder / path} points outside the model's folder, to {target}. "
                    "Remove the link, or put a copy of the file in its place."
                )
        return side, copies


def files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def is_weight_file(path: Path) -> bool:
    return any(path.match(pattern) for pattern in WEIGHT_FILES)


def locate(model: str | Path) -> tuple[Path, str]:
    """The folder and the name of a folder or a hub id."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve(), Path(os.path.normpath(folder.absolute())).name
    if isinstance(model, str) and not folder.exists() and HUB_ID.fullmatch(model):
        return _download(model), model
    if folder.suffix == ".gguf":
        raise QuantkitError(f"{model} is not a folder. If quantkit wrote the file, give the folder that holds it.")
    raise QuantkitError(f"{model} is not a folder. Give a model's folder, or a hub id such as owner/name.")


def _inside(file: Path, name: Any) -> str:
    """The `name` that a config or an index gives to another file."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise QuantkitError(f"{file} points outside the model's folder, to {name}.")
    return name


def _check_pointers(folder: Path) -> None:
    """transformers would follow these."""
    for file in (folder / name for name in (CONFIG, "tokenizer_config.json") if (folder / name).is_file()):
        config = read_json(file)
        for name in tree_leaves([config.get(key) for key in _POINTERS]):
            _inside(file, name or "")


def _gguf_file(folder: Path) -> str | None:
    declared = read_json(folder / CONFIG).get("quantization_config") if (folder / CONFIG).is_file() else None
    ours = isinstance(declared, dict) and declared.get("quant_method") == gguf_tensors.METHOD and declared.get("file")
    return _inside(folder / CONFIG, ours) if ours else None


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a folder or a hub id, and check that every shard is whole."""
    folder, name = locate(model)
    config = read_json(folder / CONFIG)
    _check_pointers(folder)
    if file := _gguf_file(folder):
        return Checkpoint(name, folder, config, gguf_tensors.list_file(folder / file), (folder / file,))

    # As in transformers, the config may name the weights, and else the single file comes before the index.
    usual = next((each for each in ("model.safetensors", INDEX) if (folder / each).exists()), None)
    named = None if SAFEGUARD in str(config.get("transformers_weights")) else config.pop("transformers_weights", None)
    if not (first := named or usual):
        raise QuantkitError(
            f"{model} has neither model.safetensors nor {INDEX}. "
            "If its weights are in another container, save them again with transformers' save_pretrained."
        )
    listed, names = dict[str, str](), [_inside(folder / CONFIG, first)]
    if first.endswith(".json"):
        if not isinstance(listed := read_json(folder / first).get("weight_map", {}), dict):
            raise QuantkitError(f"{folder / first} has no weight_map that names each tensor's shard.")
        names = sorted({_inside(folder / first, shard) for shard in listed.values()})
    tensors: dict[str, Entry] = {}
    for shard in names:
        found = list_shard(folder / shard)
        tensors |= {key: entry for key, entry in found.items() if listed.get(key, shard) == shard}
    if lost := sorted(listed.keys() - tensors.keys()):
        raise QuantkitError(f"{listed[lost[0]]} lacks {some(lost)}, which the index lists. Copy the model again.")
    return Checkpoint(name, folder, config, tensors, tuple(folder / shard for shard in names))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise QuantkitError(f"{path.parent} has no {path.name}, so it is not a whole model.") from None
    except ValueError as error:
        raise QuantkitError(f"{path} is not valid JSON: {gist(error)}") from None
    if not isinstance(content, dict):
        raise QuantkitError(f"{path} must hold a JSON object.")
    return content


def _download(repo: str) -> Path:
    unwanted = [f"*{pattern.lstrip('*')}" for pattern in WEIGHT_FILES if "safetensors" not in pattern]
    try:
        if file := _gguf_file(folder := Path(snapshot_download(repo, ignore_patterns=unwanted))):
            hf_hub_download(repo, file, revision=folder.name)
        return folder
    except Exception as error:
        raise QuantkitError(f"{repo} is not a folder, and the hub did not provide it: {gist(error)}") from None
