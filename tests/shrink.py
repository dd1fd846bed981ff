"""A tiny random model of any type that transformers knows. Sizes are set by name; shrink.yaml has the exceptions."""

from pathlib import Path

import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

SETTINGS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
SIZES = {name: size for size, names in SETTINGS["sizes"].items() for name in names}
VOCABULARY, LAYERS = SIZES["vocab_size"], SIZES["num_hidden_layers"]
TEXT_IDS = range(8, VOCABULARY - 64)  # special tokens lie outside
CLASSES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)


def save(folder, kind, dtype=torch.float32, **changes):
    config_class = CONFIG_MAPPING[kind]
    settings = _merge(_shrink(config_class().to_dict()), changes)
    model_class = getattr(transformers, CLASSES[kind])
    with torch.device("meta"):
        size = sum(weight.numel() for weight in model_class._from_config(config_class.from_dict(settings)).parameters())
    assert size < 1e8, f"{size:,} weights are left"
    torch.manual_seed(0)
    model = model_class._from_config(config_class.from_dict(settings)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not weight.is_floating_point():
                continue
            if name.endswith("bias"):
                weight += torch.randn_like(weight) * 0.05
            elif weight.ndim < 2:  # the default ones and zeros would hide a wrong fold
                weight += torch.randn_like(weight) * 0.3
            else:
                weight.normal_(std=0.3 if "conv" in name else 0.05)
    model.to(dtype).save_pretrained(folder)
    # Published CLIP and SigLIP towers have a level that saving leaves out, and that the engines look for.
    if (settings.get("vision_config") or {}).get("model_type") in ("clip_vision_model", "siglip_vision_model"):
        tensors = load_file(path := folder / "model.safetensors")
        renamed = {
            name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in tensors.items()
        }
        save_file(renamed, path, {"format": "pt"})
    return folder


def _shrink(settings):
    depth = next((settings[key] for key in ("num_hidden_layers", "num_layers", "depth") if key in settings), None)
    small = {}
    settings = {key: value for key, value in settings.items() if key != "per_layer_config"}  # made again from the rest
    for key, value in settings.items():
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            value = _shrink(value)
        elif key == "rope_parameters" and "mrope_section" in (value or {}):
            value = value | {"mrope_section": [4, 6, 6]}
        elif isinstance(value, list) and len(value) == depth and depth > LAYERS:
            value = [SIZES[key]] * LAYERS if key in SIZES else _sample_layers(key, value)
        elif key in SIZES and type(value) in (int, bool) and (value > 0 or key == "is_decoder"):
            value = type(value)(SIZES[key])
        elif key.endswith(("token_id", "token_index", "token_ids")) and value is not None:
            value = [*map(_special, value)] if isinstance(value, list) else _special(value)
        elif key in SETTINGS["needed"] and value is None:
            value = SIZES[key]
        small[key] = value
    if small.get("qk_rope_head_dim") is not None and "kv_lora_rank" in small:
        small = _merge(small, {key: value for key, value in SETTINGS["latent attention"].items() if key in small})
    return _merge(small, SETTINGS["types"].get(settings.get("model_type"), {}))


def _special(token):
    return token if token < TEXT_IDS.start else TEXT_IDS.stop + token % 64


def _sample_layers(key, values):
    """Each kind of layer, in the order that they first appear. They take turns, but dense MLPs only come first."""
    kinds = [value for place, value in enumerate(values) if value not in values[:place]]
    return (kinds + (kinds[-1:] if key == "mlp_layer_types" else kinds) * LAYERS)[:LAYERS]


def _merge(settings, changes):
    return settings | {
        key: _merge(settings[key], value) if isinstance(value, dict) and settings.get(key) else value
        for key, value in changes.items()
    }
