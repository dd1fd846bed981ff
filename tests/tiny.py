"""Tiny random models and data, and ways to change and compare them."""

import json

import pytest
import reader
import torch
from reader import tensors
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import quantkit
from quantkit.formats.contents import read_contents
from quantkit.model.checkpoint import open_checkpoint

VOCABULARY = 512
BOS, EOS = 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{{ eos_token }}{% endfor %}"
)
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256,
    "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS, "initializer_range": 0.05,
}  # fmt: skip


def save(folder, kind, dtype=torch.bfloat16, tokenizer=False, **changes):
    default = AutoConfig.for_model(kind)
    sizes = {key: value for key, value in SIZES.items() if key in default.to_dict() or key in default.attribute_map}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # the default ones and zeros would hide a wrong fold
                weight += torch.randn_like(weight) * (0.05 if name.endswith("bias") else 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size="500KB")
    if tokenizer:
        save_tokenizer(folder)
    return folder


def save_tokenizer(folder, bos=True, template=TEMPLATE, words=False):
    """One token for each byte. llama.cpp needs at least one merge, which `words` adds."""
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *["th"] * words]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("t", "h")] * words))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_rows(path, lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = (torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths)
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def read_lists(path):
    return [json.loads(line)["input_ids"] for line in path.read_text().splitlines()]


def read_rows(path):
    return torch.tensor(read_lists(path))


def edit_tensors(folder, change):
    """Apply `change` to the dict of all tensors, and save them as one file."""
    everything = {name: tensor.clone() for name, tensor in tensors(folder).items()}
    change(everything)
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(everything, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    """Every file's bytes, but for the report, which holds the time."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "quantkit-report.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def their_logits(folder, ids):
    return reader.logits(reader.load(folder), ids)


def their_kl(folder, reference, ids):
    return float(reader.divergence(their_logits(folder, ids), their_logits(reference, ids)).mean())


def decoded(folder):
    tensors = read_contents(open_checkpoint(folder)).dense(torch.float32).tensors
    return {name: entry.read() for name, entry in tensors.items()}


def agree(folder, source, rows, load=reader.load, tolerance=0.03):
    """The KL that `eval` gives, once the reader has given the same."""
    ids = read_rows(rows)
    theirs = float(reader.divergence(reader.logits(load(folder), ids), their_logits(source, ids)).mean())
    assert quantkit.evaluate(folder, source, dataset=rows)["kl"] == pytest.approx(theirs, rel=tolerance)
    return theirs


class Crash(BaseException):
    pass


def crash(owner, name, call, job, after=False):
    """Run `job` until the given call of `owner.name`."""
    real, calls = getattr(owner, name), []

    def fail(*args, **kwargs):
        calls.append(None)
        result = real(*args, **kwargs) if after or len(calls) != call else None
        if len(calls) == call:
            raise Crash
        return result

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, name, fail)
        job()
