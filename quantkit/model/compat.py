"""Building a model without its weights. Every use of names that transformers does not export is in this file."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as ALL_ATTENTION_FUNCTIONS
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from quantkit.errors import QuantkitError, UnsupportedModel, gist
from quantkit.model.checkpoint import CONFIG, Checkpoint
from quantkit.model.shards import Derived, Entry

_LOADERS = {
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForMultimodalLM": transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
}


def build_empty(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> tuple[Any, str]:
    """The model with its parameters on the meta device, and the name of the class that users load it with.

    Buffers, such as rotary tables, hold real values.
    """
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
            loader = AutoModelForCausalLM.__name__
        else:
            with tempfile.TemporaryDirectory() as folder:  # only a config from a file gets all of the usual upgrades
                Path(folder, CONFIG).write_text(json.dumps(settings))
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            loader = _loader(config)
        model = getattr(transformers, loader).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except QuantkitError:
        raise
    except Exception as error:
        raise QuantkitError(f"transformers cannot build {checkpoint.name} from its config: {gist(error)}") from error
    finally:
        hook.remove()
    return model.eval(), loader


def _loader(config: Any) -> str:
    """The first that builds the whole model: for some with towers, the causal one builds only the language model."""
    classes = {name: mapping[type(config)] for name, mapping in _LOADERS.items() if type(config) in mapping}
    if not classes or getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModel(
            f"{config.model_type} holds no decoder-only language model, the only kind that quantkit runs."
        )
    return max(classes, key=lambda name: classes[name].config_class is type(config))


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    empty = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
    empty._is_hf_initialized = True  # type: ignore[attr-defined]
    return empty


def loads_packed(empty: Any, linears: list[str]) -> bool:
    """Whether transformers can load the model with these Linears packed. It initialises every module as it loads,
    and some models reach for a `weight` that a packed Linear does not have. Uses up the model `empty`."""
    for name in linears:
        del empty.get_submodule(name).weight
    for module in empty.modules():
        module._is_hf_initialized = False
    try:
        empty.initialize_weights()
    except AttributeError:
        return False
    return True


def wants_awq_activation_scales(model_type: str) -> bool:
    return model_type in AWQ_SCALES_MAPPINGS


def kept_in_float32(model: Any, name: str) -> bool:
    return any(part in name for part in model._keep_in_fp32_modules_strict or ())


def uses_eager_attention(config: Any) -> bool:
    return config._attn_implementation == "eager"


def has_fixed_step(model: Any, cache: Any) -> bool:
    """Whether it declares a forward that does not branch on data, and its `cache` holds only keys and values."""
    kinds = {type(layer).__name__ for layer in cache.layers} if type(cache) is transformers.DynamicCache else {""}
    return model._can_compile_fullgraph and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def forgets_position(config: Any) -> bool:
    """Whether it counts from 0 in every forward, whatever its cache holds."""
    return config.model_type == "bamba"


def keep_weights_unchanged(config: Any) -> None:
    """RWKV would divide some by powers of two, to keep float16 from overflowing."""
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0


@dataclass(frozen=True)
class ExpertLayout:
    activate: Callable[[Tensor], Tensor]  # from the first projection's output to the second one's input
    finish: Callable[[Tensor, Any], Tensor] = lambda output, expert: output  # one expert, or one for each row
    gated: bool = True
    interleaved: bool = False  # gate and up alternate
    transposed: bool = False
    weighs_inputs: bool = False  # by the routing weights, where others weigh their outputs
    unfused_on_load: bool = False  # transformers makes a module of each expert for a quantized checkpoint


def expert_layout(module: Any) -> ExpertLayout | None:
    """From what the class declares, since square weights would not show it. None for any other module."""
    if type(module).__name__ == "Llama4TextExperts":

        def activate(both: Tensor) -> Tensor:
            gate, up = both.chunk(2, -1)
            return module.act_fn(gate) * up

        return ExpertLayout(activate, transposed=True, weighs_inputs=True, unfused_on_load=True)
    if not hasattr(module, "is_transposed") or getattr(getattr(module, "down_proj", None), "ndim", 0) != 3:
        return None

    def finish(output: Tensor, expert: Any) -> Tensor:
        if not getattr(module, "has_post_expert_norm", False):
            return output
        return module._apply_post_expert_norm(output, torch.as_tensor(expert, device=output.device).expand(len(output)))

    gated, interleaved = module.has_gate, not getattr(module, "is_concatenated", True)
    return ExpertLayout(
        module._apply_gate if gated else module.act_fn, finish, gated, interleaved, module.is_transposed
    )


class Conversions:
    """What transformers does to a checkpoint's tensors as it loads them."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._model, self.expected = model, model.state_dict()
        self._renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
        self._converters = [item for item in transforms if isinstance(item, WeightConverter)]

    def rename(self, key: str, expected: dict[str, Any] | None = None) -> tuple[str, str | None]:
        """A tensor's name in memory and, if loading must split, join or reorder it, the pattern that says so."""
        expected = expected or self.expected
        found = rename_source_key(key, self._renamings, self._converters, self._model.base_model_prefix, expected)
        return (key, None) if found[0] not in expected and key in expected else found

    def match(self, tensors: dict[str, Entry]) -> tuple[dict[str, str], dict[str, tuple[list[str], Entry]]]:
        """By name in memory: the key of each tensor that loads as it is, and the keys and result of each other."""
        plain = {}
        gathered: dict[str, dict[str, Any]] = defaultdict(dict)
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self.rename(key)
            if name in self.expected and pattern is None:
                plain[name] = key
            elif name in self.expected:
                gathered[name][key] = pattern
        converted: dict[str, tuple[list[str], Entry]] = {}
        for first, patterns in gathered.items():
            sources = tuple(tensors[key] for key in patterns)
            convert = partial(self._convert, first, patterns)
            try:
                results = convert(*(torch.empty(e.shape, dtype=e.dtype, device="meta") for e in sources))
            except Exception:
                continue  # parts are missing or misshapen, so the result counts as missing
            for name, result in results.items():
                entry = Derived(tuple(result.shape), result.dtype, sources, partial(_pick, convert, name))
                converted[name] = list(patterns), entry
        return plain, converted

    def break_when_packed(self, converted: Iterable[str], linears: list[str]) -> bool:
        """Newer releases take each `weight` that they convert for a packed one, and fail if it is not."""
        if not hasattr(CompressedTensorsHfQuantizer, "serialized_names"):
            return False
        used, packed = {self.rename(key)[1] for key in converted}, "\n".join(f"{name}.weight" for name in linears)
        return any(
            (len(item.target_patterns) > 1 or used.intersection(item.source_patterns))
            and not re.search(f"{item.target_patterns[0]}$", packed, re.MULTILINE)
            for item in self._converters
            if all(pattern.endswith(".weight") for pattern in item.source_patterns)
        )

    def _convert(self, first: str, patterns: dict[str, str], *tensors: Tensor) -> dict[str, Tensor]:
        wanted = next(iter(patterns.values()))
        converter = deepcopy([item for item in self._converters if wanted in item.source_patterns][-1])
        for (key, pattern), tensor in zip(patterns.items(), tensors, strict=True):
            converter.add_tensor(first, key, pattern, tensor)
        results = converter.convert(first, model=self, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def get_parameter(self, name: str) -> Tensor:
        """Stands in for the model's, which conversions ask for shapes."""
        return self.expected[name]


def as_saved(model: Any, name: str, entry: Entry) -> dict[str, Entry]:
    """What transformers makes of one of the model's tensors when it saves it."""

    def revert(tensor: Tensor) -> dict[str, Tensor]:
        return revert_weight_conversion(model, {name: tensor})

    saved = revert(torch.empty(entry.shape, dtype=entry.dtype, device="meta"))
    return {key: Derived(tuple(t.shape), t.dtype, (entry,), partial(_pick, revert, key)) for key, t in saved.items()}


def _pick(convert: Callable[..., dict[str, Tensor]], name: str, *tensors: Tensor) -> Tensor:
    return convert(*tensors)[name]
