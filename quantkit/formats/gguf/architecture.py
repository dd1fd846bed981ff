"""What llama.cpp must be told of a model to compute what transformers does, and the models that it would not."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import UnsupportedModel, some
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.gguf_tensors import Dialect
from quantkit.model.stream import StreamedModel

ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "gemma3": "gemma3",
}  # fmt: skip
_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclass(frozen=True)
class Architecture:
    dialect: Dialect
    settings: dict[str, int | float | str]  # by key, without the architecture's name before it
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that the checkpoint does not have
    notes: list[str] = field(default_factory=list)


def language_model(model: StreamedModel) -> tuple[Checkpoint, list[str]]:
    """The checkpoint without towers and other tensors that llama.cpp has no place for, and a note on those."""
    source, kind = model.checkpoint, model.module.config.model_type
    remote = model.trust_remote_code and "auto_map" in source.config
    if kind not in ARCHITECTURES or model.config.model_type not in ARCHITECTURES or remote:
        raise UnsupportedModel(
            f"The format gguf cannot hold {kind}{' with code of its own' * remote}. "
            f"It takes {', '.join(ARCHITECTURES)}. Use another --format."
        )
    keys, config = {key: key for keys in model.names.sources.values() for key in keys}, source.config
    if model.config is not model.module.config:
        text = (name for name in model.names.stored if name.startswith(("model.language_model.", "lm_head.")))
        keys = {model.names.stored[name]: name.replace(".language_model.", ".") for name in text}
        shared = {key: config[key] for key in ("dtype", "torch_dtype", "eos_token_id") if key in config}
        own = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "tie_word_embeddings": model.tied}
        config = (config.get("text_config") or {}) | shared | own
    left = sorted({".".join(key.split(".")[:3]) for key in source.tensors if key not in keys and "inv_freq" not in key})
    view = replace(source, config=config, tensors={name: source.tensors[key] for key, name in keys.items()})
    return view, [f"The file holds only the language model, which leaves out {some(left)}."] * bool(left)


def describe(model: StreamedModel) -> Architecture:
    config = model.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dialect, rope = Dialect(ARCHITECTURES[config.model_type], head), config.rope_parameters
    rope, local = rope.get("full_attention", rope), rope.get("sliding_attention")
    for reason in _objections(model, dialect, rope, local):
        raise UnsupportedModel(f"llama.cpp would run this {config.model_type} wrongly: {reason}. Use another --format.")
    settings: dict[str, Any] = {
        "vocab_size": model.vocabulary,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": len(model.layers),
        "feed_forward_length": config.intermediate_size,
        "expert_feed_forward_length": model.size("moe_intermediate_size"),
        "expert_shared_feed_forward_length": model.size("shared_expert_intermediate_size"),
        "expert_count": max((block.count for block in model.experts.values()), default=0),
        "expert_used_count": model.size("num_experts_per_tok") * bool(model.experts),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    tensors, notes, window = {}, [], model.size("sliding_window") * any(_sliding(model))
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "llama3":  # what it divides each frequency by
        unscaled = rope["rope_theta"] ** (torch.arange(0, head, 2, dtype=torch.float64) / -head)
        tensors["rope_freqs.weight"] = (unscaled / type(model.text.model.rotary_emb)(config).inv_freq).float()
    if dialect.architecture == "gemma3":
        settings["final_logit_softcapping"] = float(config.final_logit_softcapping or 0)
        settings |= {"attention.sliding_window": window, "attention.sliding_window_pattern": _period(model)}
        settings["rope.freq_base_swa"] = float(local["rope_theta"]) if local else None
    elif 0 < window < config.max_position_embeddings:
        settings["context_length"] = window
        notes.append(f"llama.cpp has no sliding window for this model, so the file's context is its {window:,} tokens.")
    return Architecture(dialect, {key: value for key, value in settings.items() if value}, tensors, notes)


def _sliding(model: StreamedModel) -> list[bool]:
    """For each layer, whether it keeps to the window if there is one."""
    kinds = getattr(model.config, "layer_types", None) or ["sliding_attention"] * len(model.layers)
    return [kind == "sliding_attention" for kind in kinds]


def _period(model: StreamedModel) -> int:
    """Of the layers that attend to all tokens."""
    return [*_sliding(model), False].index(False) + 1


def _objections(model: StreamedModel, dialect: Dialect, rope: dict[str, Any], local: Any) -> Iterator[str]:
    """llama.cpp has these fixed for each architecture."""
    config, name, layers = model.config, dialect.architecture, len(model.layers)
    fixed: dict[str, Any] = {"hidden_act": "silu"}
    if name == "gemma3":
        scalar = config.hidden_size // config.num_attention_heads if layers == 62 else dialect.head_size
        fixed = {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": scalar}
        if _sliding(model) != [(index + 1) % _period(model) > 0 for index in range(layers)]:
            yield "its layers with a sliding window follow no period"
        fixed |= dict.fromkeys(("attn_logit_softcapping", "use_bidirectional_attention"), False)
    fixed |= {"attention_bias": False} if name in ("gemma3", "qwen3", "qwen3moe") else {}
    fixed |= {"norm_topk_prob": name == "qwen3moe"} if name.endswith("moe") else {}
    for key, wanted in fixed.items():
        if (found := getattr(config, key, wanted) or False) != wanted:
            yield f"it takes {key} to be {wanted}, not {found}"
    if 0 < len(model.experts) < layers or (name.endswith("moe") and not model.experts):
        yield "some layers have no experts"
    if name.startswith("qwen2") and dialect.head_size * config.num_attention_heads != config.hidden_size:
        yield "its heads do not add up to its hidden size"
    if name == "qwen2moe" and model.tied:
        yield "its head is tied to its table of tokens"
    kinds = ("default", "dynamic", "linear", "yarn", *["llama3"] * (name == "llama"))  # dynamic acts past the context
    if rope["rope_type"] not in kinds or (local and local["rope_type"] != "default"):
        yield f"it has no rotary scaling of the type {(local if rope['rope_type'] in kinds else rope)['rope_type']}"
    known = _YARN if rope["rope_type"] == "yarn" else rope.keys() - {"partial_rotary_factor"}
    usual = _YARN_DEFAULTS | {"partial_rotary_factor": 1}
    for key in (key for key in rope.keys() - known if rope[key] not in (None, usual.get(key))):
        yield f"its rotary embedding has the {key} {rope[key]}"
