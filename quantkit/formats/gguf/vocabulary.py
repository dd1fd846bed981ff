"""A tokenizer as GGUF metadata: byte-level BPE, or BPE in the manner of SentencePiece."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from quantkit.data.encoder import Encoder
from quantkit.errors import QuantkitError, UnsupportedModel
from quantkit.model.checkpoint import Checkpoint, read_json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "▁"

# llama.cpp has its rules for splitting text built in, and a file names one. They are told here by their patterns.
_LEAD, _SUFFIXES, _SPACES = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _SIGNS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
_WORDS, _CASED = rf"{_SUFFIXES}|{_LEAD}\p{{L}}+", f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_SPLITS = {  # with whether a word that is a token is taken whole
    ("words", False): "gpt-2",
    ("digits words", False): "smollm",
    (f"{_LLAMA3} bytes", True): "llama-bpe",
    (f"{_LLAMA3} bytes", False): "dbrx",
    (rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES} bytes", False): "qwen2",
    (rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES} bytes", True): "tekken",
}


def vocabulary(checkpoint: Checkpoint, size: int, trust_remote_code: bool) -> dict[str, Any]:
    """By key. There is a token for each of the `size` rows of the table."""
    encoder = Encoder(checkpoint.folder, size, trust_remote_code)
    try:
        tokenizer = encoder.tokenizer
    except QuantkitError as error:
        raise QuantkitError(f"A GGUF file holds its tokenizer. {str(error).partition(', or give')[0]}") from None
    # The classes of transformers put their own splitting in place of the file's, which the model was trained with.
    file, backend = checkpoint.folder / "tokenizer.json", getattr(tokenizer, "backend_tokenizer", None)
    core: Any = Tokenizer.from_file(str(file)) if file.is_file() else backend
    saved: Any = json.loads(core.to_str()) if core else {"model": {"type": type(tokenizer).__name__}}
    if (model := saved["model"])["type"] != "BPE":
        raise _refused(f"it is {model['type']}, not BPE")
    pieces, tokens, kinds = model["byte_fallback"], [f"[PAD{index}]" for index in range(size)], [UNUSED] * size
    for text, index in model["vocab"].items():
        if index < size:
            tokens[index], kinds[index] = text, BYTE if pieces and re.fullmatch("<0x[0-9A-F]{2}>", text) else NORMAL
    for index, added in tokenizer.added_tokens_decoder.items():
        # Runs of spaces come of merges, which see them as SPACE.
        if index < size and not (pieces and SPACE in added.content and kinds[index] == NORMAL):
            kind = UNKNOWN if pieces and added.content == model["unk_token"] else CONTROL
            tokens[index], kinds[index] = added.content, kind if added.special else USER_DEFINED
    keys = {"tokens": tokens, "token_type": kinds} | (_pieces(saved, core, size) if pieces else _byte_level(saved))
    keys |= {f"{name}_token_id": index for name, index in _roles(checkpoint, tokenizer).items() if 0 <= index < size}
    keys["add_bos_token"] = bool(encoder.start)
    keys["add_eos_token"] = tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(tokenizer.chat_template)


def _refused(reason: str) -> UnsupportedModel:
    return UnsupportedModel(f"llama.cpp would not tokenize as this model does: {reason}. Use another --format.")


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    inner = stage and stage.get("pretokenizers", stage.get("normalizers"))
    return [step for each in inner for step in _steps(each)] if isinstance(inner, list) else [stage] if stage else []


def _byte_level(saved: dict[str, Any]) -> dict[str, Any]:
    def told(step: dict[str, Any]) -> str:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            return "words" if step["use_regex"] else "bytes"
        if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            return step["pattern"].get("Regex", "")
        return "digits" if step.get("individual_digits") else step["type"]

    for step in (step for step in _steps(saved["normalizer"]) if step["type"] != "NFC"):
        raise _refused(f"it normalizes text with {step['type']}")
    split = " ".join(map(told, _steps(saved["pre_tokenizer"]))), saved["model"]["ignore_merges"]
    if split not in _SPLITS:
        raise _refused(f"it splits text in another way than {', '.join(_SPLITS.values())}")
    return {"model": "gpt2", "pre": _SPLITS[split], "merges": [*map(" ".join, saved["model"]["merges"])]}


def _pieces(saved: dict[str, Any], core: Tokenizer, size: int) -> dict[str, Any]:
    """llama.cpp joins the pair that makes the token with the best score, so scores follow the order of the merges."""
    for step in _steps(saved["normalizer"]) + _steps(saved["pre_tokenizer"]):
        spaces = step["type"] in ("Replace", "Split") and step["pattern"] == {"String": " "}
        if not (spaces or step["type"] == "Prepend" or (step["type"] == "Metaspace" and not step["split"])):
            raise _refused(f"it prepares text with {step['type']}")
    places, merges = saved["model"]["vocab"], saved["model"]["merges"]
    scores = [-float(len(merges))] * size
    for rank, pair in reversed([*enumerate(merges)]):
        if (index := places["".join(pair)]) < size:
            scores[index] = -float(rank)
    prefix = core.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _roles(checkpoint: Checkpoint, tokenizer: Any) -> dict[str, int]:
    """Besides EOS, llama.cpp stops at two more tokens that a file names, and at those whose text it knows."""
    generation = checkpoint.folder / "generation_config.json"
    stops = (read_json(generation) if generation.is_file() else checkpoint.config).get("eos_token_id")
    ends = dict.fromkeys([tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])])
    roles = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    roles |= zip(("eos", "eot", "eom"), (index for index in ends if index is not None), strict=False)
    roles["bos"] = roles.get("eos") if roles["bos"] is None else roles["bos"]  # it would take an ordinary token
    return {name: index for name, index in roles.items() if index is not None}


def _templates(template: str | dict[str, str] | None) -> dict[str, Any]:
    named = dict(template) if isinstance(template, dict) else {"default": template or ""}
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default", ""), "tokenizer.chat_templates": [*named]}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return {key: value for key, value in keys.items() if value}
