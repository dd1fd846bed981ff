"""Building a model without its weights. Every use of names that transformers does not export is in this file."""

import json
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from quantkit.errors import QuantkitError, UnsupportedModel, gist
from quantkit.model.checkpoint import CONFIG, Checkpoint


def build_empty(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model with its parameters on the meta device. Buffers, such as rotary tables, hold real values."""
    settings = checkpoint.config
    kind = settings.get("model_type")
    remote = "AutoModelForCausalLM" in (settings.get("auto_map") or {})
    if kind not in CONFIG_MAPPING and not (remote and trust_remote_code):
        fix = "Pass --trust-remote-code to run the model's own code." if remote else "A newer transformers may know it."
        raise UnsupportedModel(f"transformers does not know the model type '{kind}'. {fix}")
    hook = register_module_parameter_registration_hook(_to_meta)  # type: ignore[arg-type]
    try:
        if remote and trust_remote_code:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True)
        else:
            with tempfile.TemporaryDirectory() as folder:  # only a config from a file gets all of the usual upgrades
                Path(folder, CONFIG).write_text(json.dumps(settings))
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
                raise UnsupportedModel(
                    f"{kind} is not a decoder-only language model, the only kind that quantkit runs."
                )
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except QuantkitError:
        raise
    except Exception as error:
        raise QuantkitError(f"transformers cannot build {checkpoint.name} from its config: {gist(error)}") from error
    finally:
        hook.remove()
    if type(model.config) is not type(config):
        raise UnsupportedModel(f"The language model inside {kind} cannot be quantized yet.")
    return model.eval()


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    empty = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
    empty._is_hf_initialized = True  # type: ignore[attr-defined]
    return empty


def loads_packed(model: Any, stack: nn.Module, linears: list[str]) -> bool:
    """Whether transformers can load the model with these Linears packed. It initialises every module as it loads,
    and some models reach for a `weight` that a packed Linear does not have."""
    with ExitStack() as undo:
        for name in linears:
            module = model.get_submodule(name)
            undo.callback(setattr, module, "weight", module.weight)
            del module.weight
        empty = set(stack.modules())
        for module in model.modules():
            module._is_hf_initialized = module not in empty  # the others hold real weights
        try:
            model.initialize_weights()
        except AttributeError:
            return False
    return True


def kept_in_float32(model: Any, name: str) -> bool:
    return any(part in name for part in model._keep_in_fp32_modules_strict or ())


def uses_eager_attention(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == "eager"


def match_names(model: Any, stored: Iterable[str]) -> tuple[dict[str, str], set[str]]:
    """Map names in memory to names on disk. Also gives the tensors that loading must split, join or reorder."""
    transforms = get_model_conversion_mapping(model)
    renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
    converters = [item for item in transforms if isinstance(item, WeightConverter)]
    expected = model.state_dict()
    names, converted = {}, set()
    for key in stored:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if name in expected and pattern is None:
            names[name] = key
        elif name in expected:
            converted.add(name)
    return names, converted
