"""A model's tensors under llama.cpp's names and in its layouts, and a GGUF file's under those of transformers."""

import re
import struct
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit import extras
from quantkit.errors import QuantkitError, gist
from quantkit.model.shards import Derived, Entry, Stored

METHOD = "gguf"
BLOCKS = "blocks_"  # the name of a quantized weight is this and its type
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_PROJECTIONS = ("gate", "up", "down")
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in _PROJECTIONS},
    **{f"mlp.experts.*.{each}_proj": f"ffn_{each}_exps" for each in _PROJECTIONS},
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in _PROJECTIONS},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_GEMMA = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Dialect(NamedTuple):
    """What the names and layouts depend on."""

    architecture: str
    head_size: int

    @property
    def names(self) -> dict[str, str]:
        return _NAMES | (_GEMMA if self.architecture == "gemma3" else {})

    def changed(self, module: str, entry: Entry, back: bool) -> Entry:
        """Gemma's norms hold what they multiply by. In Llama's heads, channels that rotate together are adjacent."""
        if self.architecture == "gemma3" and module.endswith("norm"):
            return Derived(entry.shape, entry.dtype, (entry,), partial(torch.add, other=-1 if back else 1))
        if self.architecture == "llama" and module in ("attn_q", "attn_k"):
            halves = (2, self.head_size // 2)[:: -1 if back else 1]
            return Derived(entry.shape, entry.dtype, (entry,), partial(_swapped, halves))
        return entry


def _swapped(halves: tuple[int, ...], rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)


def _stacked(*experts: Tensor) -> Tensor:
    return torch.stack(experts)


def with_usual_names(named: dict[str, Any]) -> dict[str, Any]:
    """A file does not tell that its experts had Mixtral's."""
    return {".".join(_MIXTRAL.get(part, part) for part in key.split(".")): value for key, value in named.items()}


def for_file(tensors: dict[str, Entry], dialect: Dialect) -> dict[str, tuple[str, Entry]]:
    """Each tensor of the file, with its type."""
    found: dict[tuple[str, str, str], dict[int, Entry]] = defaultdict(dict)
    for usual, entry in with_usual_names(tensors).items():
        parts: Any = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(?:\.(\d+)(\.\w+))?\.(\w+)", usual)
        layer, module, expert, projection, leaf = parts.groups()
        name = dialect.names[f"{module}.*{projection}" if expert else module]
        found[f"blk.{layer}." if layer else "", name, leaf][int(expert or -1)] = entry
    result = {}
    for (layer, name, leaf), pieces in found.items():
        entry, coded = next(iter(pieces.values())), leaf.startswith(BLOCKS)
        if -1 not in pieces:
            entry = Derived(
                (len(pieces), *entry.shape), entry.dtype, tuple(map(pieces.__getitem__, sorted(pieces))), _stacked
            )
        if not coded and (len(entry.shape) == 1 or "gate_inp" in name or entry.dtype not in FLOATS.values()):
            entry = Derived(entry.shape, torch.float32, (entry,), Tensor.float)
        kind = leaf.removeprefix(BLOCKS) if coded else next(key for key, each in FLOATS.items() if each == entry.dtype)
        result[f"{layer}{name}.{'weight' if coded else leaf}"] = kind, dialect.changed(name, entry, back=False)
    return result


def _reader(path: Path) -> Any:
    from gguf import GGUFReader, GGUFValueType

    class Reader(GGUFReader):
        """Steps over arrays. The library would take ten seconds to make objects of a large vocabulary."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            kind, count = struct.unpack_from("<IQ", raw := self.data.data, orig_offs)
            end = orig_offs + 12
            for _ in range(count if kind == GGUFValueType.STRING else 0):
                end += 8 + struct.unpack_from("<Q", raw, end)[0]
            end += 0 if kind == GGUFValueType.STRING else count * super()._get_field_parts(end, kind)[0]
            return end - orig_offs, [], [], []

    return Reader(path)


def list_file(path: Path) -> dict[str, Entry]:
    """The inverse of `for_file`, for a file that quantkit wrote."""
    extras.require("gguf", "A GGUF file")
    if not path.is_file():
        raise QuantkitError(f"The file {path} is missing. Download or copy the model again.")
    try:
        reader = _reader(path)
        architecture = reader.fields["general.architecture"].contents()
        dialect = Dialect(architecture, reader.fields[f"{architecture}.attention.key_length"].contents())
        names = {theirs: ours for ours, theirs in dialect.names.items()}
        listed = (each for each in reader.tensors if each.name != "rope_freqs.weight")
        return {key: entry for each in listed for key, entry in _entries(path, each, dialect, names).items()}
    except (IndexError, KeyError, ValueError, struct.error) as error:
        raise QuantkitError(f"{path} is truncated or damaged ({gist(error)}). Download or copy it again.") from None


def _entries(path: Path, tensor: Any, dialect: Dialect, names: dict[str, str]) -> dict[str, Entry]:
    *layer, name, leaf = tensor.name.removeprefix("blk.").split(".")
    kind, shape = tensor.tensor_type.name.lower(), tuple(tensor.shape.tolist()[::-1])
    if kind not in FLOATS:
        shape, leaf = tensor.data.shape, f"{BLOCKS}{kind}"
    key = "".join(f"model.layers.{index}." for index in layer) + f"{names[name]}.{leaf}"
    entry = Stored(shape[-2:], FLOATS.get(kind, torch.uint8), path, int(tensor.data_offset))
    if "*" not in key:
        return {key: dialect.changed(name, entry, back=True)}
    starts = enumerate(range(entry.offset, entry.offset + shape[0] * entry.nbytes, entry.nbytes))
    return {key.replace("*", str(expert)): Stored(entry.shape, entry.dtype, path, start) for expert, start in starts}
