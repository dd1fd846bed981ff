"""GPT-2, seen as the OPT model that computes the same thing.

compressed-tensors cannot load GPT-2's Conv1D layers: transformers would fill them with random numbers. OPT is the
same network built from Linears, with two unused rows at the start of its position table.
"""

import re
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn.functional import pad
from transformers import GPT2Config

from quantkit.errors import UnsupportedModel
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.shards import Derived, Entry

NOTE = "GPT-2 is written as the equivalent OPT model, because compressed-tensors cannot load Conv1D layers."

_MODULES = {
    "wte": ["embed_tokens"],
    "wpe": ["embed_positions"],
    "ln_f": ["final_layer_norm"],
    "ln_1": ["self_attn_layer_norm"],
    "ln_2": ["final_layer_norm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.out_proj"],
    "mlp.c_fc": ["fc1"],
    "mlp.c_proj": ["fc2"],
}
_NEEDS = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
# SGLang's OPT silently skips an activation that it does not know, so the tanh form of GELU becomes the exact one.
_ACTIVATIONS = {"relu": "relu", **dict.fromkeys(["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu")}


def as_opt(checkpoint: Checkpoint) -> Checkpoint:
    old = GPT2Config.from_dict(dict(checkpoint.config))
    odd = [key for key, value in _NEEDS.items() if getattr(old, key) != value]
    for key in odd + ["activation_function"] * (old.activation_function not in _ACTIVATIONS):
        raise UnsupportedModel(f"GPT-2 with {key} = {getattr(old, key)} has no form that compressed-tensors can load.")
    replaced = ("n_", "summary_", "scale_attn", "reorder_", "layer_norm_")
    config = {k: v for k, v in checkpoint.config.items() if not k.startswith(replaced) and not k.endswith("pdrop")}
    config |= {
        "model_type": "opt",
        "architectures": ["OPTForCausalLM"],
        "hidden_size": old.n_embd,
        "ffn_dim": old.n_inner or 4 * old.n_embd,
        "num_hidden_layers": old.n_layer,
        "num_attention_heads": old.n_head,
        "max_position_embeddings": old.n_positions,
        "activation_function": _ACTIVATIONS[old.activation_function],
        **{key: getattr(old, key) for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")},
    }

    tensors: dict[str, Entry] = {}
    for name, entry in checkpoint.tensors.items():
        match = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(\w+)", name)
        if match and match[2] == "attn":
            continue  # a stored causal mask, which no reader uses
        if not match or match[2] not in _MODULES:
            tensors[name] = entry
            continue
        layer, module, leaf = match.groups()
        parts = _MODULES[module]
        for index, part in enumerate(parts):
            new = f"model.decoder.{f'layers.{layer}.' if layer else ''}{part}.{leaf}"
            if module == "wpe":
                shape = (entry.shape[0] + 2, *entry.shape[1:])
                tensors[new] = Derived(shape, entry.dtype, (entry,), partial(pad, pad=(0, 0, 2, 0)))
            elif ".c_" in module:
                shape = (entry.shape[-1] // len(parts), *entry.shape[:-1])
                tensors[new] = Derived(shape, entry.dtype, (entry,), partial(_rows, index, len(parts)))
            else:
                tensors[new] = entry
    return replace(checkpoint, config=config, tensors=tensors)


def _rows(index: int, parts: int, conv: Tensor) -> Tensor:
    return conv.t().chunk(parts)[index]
