"""Logits of a checkpoint from transformers and compressed-tensors alone, also where transformers cannot load it."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter


def tensors(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def load(folder, **options):
    """As a user would load it. Anything missing or left over is an error."""
    model, info = from_pretrained(folder, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"] and not info["mismatched_keys"], info
    model.register_forward_pre_hook(_widen)
    return model


def _widen(model, _):
    """On the first forward, compressed-tensors decodes FP4 and MXFP8 to bfloat16, whatever the model's type."""
    torch.nn.Module.float(model)


def load_decoded(folder):
    """compressed-tensors decodes each Linear, and the experts are put into the fused form that the class declares."""
    config, weights = json.loads((folder / "config.json").read_text()), tensors(folder)
    config.pop("transformers_weights", None)
    groups = config.pop("quantization_config")["config_groups"]
    (usual,) = (group for name, group in groups.items() if name not in ("group_table", "group_head"))
    weights = {name: tensor for name, tensor in weights.items() if not re.search(r"\.input_(global_)?scale$", name)}
    for module in [name.removesuffix(".weight_scale") for name in weights if name.endswith(".weight_scale")]:
        group = next((group for group in groups.values() if module in group["targets"]), usual)
        weights[f"{module}.weight"] = take_decoded(weights, module, group)
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*.safetensors*"))
        Path(scratch, "config.json").write_text(json.dumps(config))
        save_file(weights, Path(scratch, "model.safetensors"), {"format": "pt"})
        model, info = from_pretrained(Path(scratch))
    for name in info["missing_keys"]:
        _fuse(model, name, weights)
    return model


def take_decoded(weights, module, group):
    names = [name for name in weights if name.startswith(f"{module}.weight")]
    parts = {name.removeprefix(f"{module}."): weights.pop(name) for name in names}
    library = BaseCompressor.get_value_from_registry(group["format"])
    return library.decompress(parts, QuantizationScheme(**group))["weight"].contiguous()


def load_with_converters(folder):
    """As docs/engines.md has it, for experts that transformers expects fused."""
    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    before = get_checkpoint_conversion_mapping(kind) or []
    single = [
        WeightConverter(
            ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"],
            "experts.gate_up_proj",
            [MergeModulelist(), Concatenate(dim=1)],
        ),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist()]),
    ]
    register_checkpoint_conversion_mapping(kind, before + single, overwrite=True)
    try:
        return load(folder, transformers_weights=None)
    finally:
        register_checkpoint_conversion_mapping(kind, before, overwrite=True)


def _fuse(model, name, weights):
    path, layer, block, leaf, bias = re.fullmatch(r"(.*\.(\d+)\.(.*experts))\.(\w+_proj)(_bias)?", name).groups()
    module, fused = model.get_submodule(path), model.get_parameter(name)
    for expert, target in enumerate(fused.data):
        parts = []
        for part in ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,):
            (key,) = (
                key
                for key in weights
                if key.endswith(f".{layer}.{block}.{expert}.{part}.{'bias' if bias else 'weight'}")
            )
            parts.append(weights[key])
        joined = torch.cat(parts) if getattr(module, "is_concatenated", True) else torch.stack(parts, 1).flatten(0, 1)
        target.copy_(joined.t() if getattr(module, "is_transposed", True) else joined)


def from_pretrained(folder, **options):
    kind = type(transformers.AutoConfig.from_pretrained(folder))
    multimodal = kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    loader = transformers.AutoModelForMultimodalLM if multimodal else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)


def logits(model, ids):
    with torch.no_grad():
        return getattr(model, "thinker", model)(input_ids=ids, use_cache=False).logits


def divergence(ours, theirs):
    """KL(theirs || ours) for each token, from logits."""
    ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).flatten()
