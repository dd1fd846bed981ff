"""GGUF files, judged by the gguf package's decoders and, where its programs are there, by llama.cpp."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import reader
import shrink
import tiny
import torch
from llama_cpp import CONTEXT, LlamaCpp
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import quantkit
from quantkit import QuantkitError, ggml
from quantkit.formats.codec import Linear
from quantkit.formats.gguf import Gguf
from quantkit.formats.gguf.writing import GgufFile
from quantkit.loopers.work import Work
from quantkit.processors import Problem
from quantkit.processors.awq import awq
from quantkit.processors.gptq import gptq
from quantkit.processors.rtn import rtn

TEXT = (Path(__file__).parents[1] / "docs" / "methods.md").read_text(encoding="utf-8")
ODD = "It's 2027!  We'll pay   $1234.50,\n\n\tHTTPServer.get_x()  7 /a/b/\r\nGrüße, 日本語 🙂<s>x  "
WIDE = {"hidden_size": 256, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SCALED = {"factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = rope("llama3", **SCALED, low_freq_factor=1.0, high_freq_factor=4.0)
TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"tie_word_embeddings": True, "head_dim": 64} | LLAMA3),
    "mistral": ("mistral", {"sliding_window": 128}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", rope("yarn", **SCALED)),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gemma3": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0, "rope_parameters": TWO_ROPES}),
}


@pytest.fixture(scope="session")
def llama_cpp(request):
    found = shutil.which("llama-perplexity", path=request.config.getoption("llama_cpp"))
    if not found:
        pytest.skip("needs llama.cpp on PATH, or --llama-cpp")
    return LlamaCpp(Path(found).parent)


def save(folder, kind="llama", **changes):
    tiny.save(folder, kind, **changes)
    tiny.save_tokenizer(folder, bos=False, words=True)
    return folder


def file_in(folder):
    (file,) = folder.glob("*.gguf")
    return file


def types(folder):
    return {
        each.name.removesuffix(".weight"): each.tensor_type.name.lower()
        for each in gguf.GGUFReader(file_in(folder)).tensors
    }


def their_kl(llama_cpp, folder, model):
    ids, theirs = llama_cpp.log_probabilities(file_in(folder), TEXT[:2000])
    return float(reader.divergence(theirs, reader.logits(model, ids)[:, CONTEXT // 2 : -1]).median())


@pytest.mark.parametrize("name", ggml.TYPES)
def test_blocks_decode_to_the_solvers_weights(name):
    torch.manual_seed(0)
    grid, weight, x = ggml.TYPES[name], torch.randn(1, 12, 512) / 50, torch.randn(900, 512) * torch.rand(512)
    weight[0, 0], weight[0, 1, :32], weight[0, 2] = 0, 0, weight[0, 2].abs()
    weight[0, 3] *= 1e-6
    weight[0, 4, 40] = 30
    problem, codec = Problem(weight, (x.T @ x)[None], grid, 0.01), Gguf().codec(grid)
    for quantized in (rtn(weight, grid), *(each.quantized for each in (gptq(problem, "best"), awq(problem)))):
        stored, ours = codec.encode(Linear(quantized[0])), quantized[0].dequantize()
        theirs = torch.tensor(gguf.dequantize(stored[codec.codes].numpy(), gguf.GGMLQuantizationType[name.upper()]))
        for decoded in (theirs, codec.decode(stored, (12, 512)).dequantize()):
            assert ((decoded - ours).abs() <= 2e-6 * ours.abs().amax(1, keepdim=True) + 1e-12).all()
        assert (ours - weight[0])[5:].norm() < 2.5 / 2**grid.bits * weight[0, 5:].norm()
        assert ours[0].abs().max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_runs_each_architecture(name, llama_cpp, rows, tmp_path, out):
    kind, changes = MODELS[name]
    source = save(tmp_path / "source", kind, **changes)
    quantkit.quantize(source, out, scheme="q8_0", dataset=rows, effort="fast")
    assert their_kl(llama_cpp, out, reader.load(source)) < 4e-4
    assert quantkit.evaluate(out, source, dataset=rows)["kl"] < 2e-3


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "gemma3"])
def test_load_and_convert_read_the_file(name, rows, tmp_path, out):
    source, ids = (
        save(tmp_path / "source", MODELS[name][0], **MODELS[name][1] | WIDE | {"query_pre_attn_scalar": 64}),
        tiny.read_rows(rows),
    )
    quantkit.quantize(source, out, scheme="q6_k", method="rtn")
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    model, theirs = quantkit.load(out), tiny.their_logits(dense, ids)
    assert reader.divergence(reader.logits(model, ids.to(model.device)).cpu(), theirs).median() < 5e-4
    assert reader.divergence(theirs, tiny.their_logits(source, ids)).median() < 5e-3


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k_m", "q5_k_m"])
def test_llama_cpp_gives_our_logits(scheme, llama_cpp, rows, tmp_path, out):
    source = save(tmp_path / "source", **WIDE, intermediate_size=288)
    quantkit.quantize(source, out, scheme=scheme, dataset=rows, rules=[{"match": "up_proj", "layers": 0, "skip": True}])
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    ours = their_kl(llama_cpp, out, loaded := quantkit.load(out, device="cpu", dtype="float32"))
    assert ours < their_kl(llama_cpp, out, reader.load(source)) / 5  # it rounds its activations too
    ids = tiny.read_rows(rows)
    assert reader.divergence(reader.logits(loaded, ids), tiny.their_logits(dense, ids)).mean() < 2e-4


@pytest.mark.parametrize("scheme", ggml.MIXES)
def test_mixes_are_llama_quantizes(scheme, llama_cpp, tmp_path, out):
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    kind, changes = (
        ("mixtral", {"num_local_experts": 8, "num_hidden_layers": 2})
        if scheme == "q5_k_s"
        else ("llama", {"num_hidden_layers": 9})
    )
    source = save(tmp_path / "source", kind, **sizes, **changes)
    report = quantkit.quantize(source, out, scheme=scheme, method="rtn")
    (theirs := tmp_path / "theirs").mkdir()
    quantkit.quantize(source, start := tmp_path / "start", scheme="q8_0", method="rtn")
    llama_cpp.run("quantize", "--allow-requantize", file_in(start), theirs / "model.gguf", scheme.upper(), 1)
    assert types(out) == types(theirs)
    assert any("256 does not divide" in note for note in report["notes"])


def test_only_the_language_model_of_gemma_3_is_written(llama_cpp, tmp_path, out):
    source = shrink.save(tmp_path / "source", "gemma3", torch.bfloat16)
    text = json.loads((source / "config.json").read_text())["text_config"]
    tiny.edit_config(source, text_config=text | {"query_pre_attn_scalar": text["head_dim"]})
    tiny.save_tokenizer(source, bos=False, words=True)
    report = quantkit.quantize(source, out, format="gguf", bits=8, method="rtn")
    assert any("only the language model" in note for note in report["notes"])
    assert their_kl(llama_cpp, out, reader.load(source)) < 4e-4
    assert quantkit.evaluate(out, source, samples=2, seq_len=32)["kl"] < 2e-3


_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
_TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
PATTERNS = {
    "llama-bpe": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": _LLAMA3.replace("{1,3}", ""),
    "tekken": _TEKKEN,
    "other": r"\w+",
}


def train(folder, kind):
    """A tokenizer that splits text as the models of that kind do."""
    pieces, special = kind in ("llama", "gemma"), ["<unk>", "<s>", "</s>"]
    core = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.Digits(True)] * (kind == "smollm")
    steps += [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")] if kind in PATTERNS else []
    steps += [pre_tokenizers.ByteLevel(False, use_regex=kind not in PATTERNS)]
    core.pre_tokenizer = pre_tokenizers.Metaspace() if pieces else pre_tokenizers.Sequence(steps)
    alphabet, size = ([], 240) if pieces else (pre_tokenizers.ByteLevel.alphabet(), 500)
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([TEXT, ODD.partition("Grüße")[0] * 30], trainer)
    if pieces:
        trained = json.loads(core.to_str())["model"]
        tokens = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256)), "▁▁"]
        places, merges = (
            {token: place for place, token in enumerate(tokens)},
            [*map(tuple, trained["merges"]), ("▁", "▁")],
        )
        core = Tokenizer(models.BPE(places, merges, unk_token="<unk>", byte_fallback=True))
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * (kind == "llama") + [normalizers.Replace(" ", "▁")]
        )
    if kind != "smollm":
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=tiny.TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "llama", "gemma"])
def test_llama_cpp_tokenizes_as_the_source_does(kind, llama_cpp, tmp_path, out):
    tokenizer = train(source := tiny.save(tmp_path / "source", "llama", num_hidden_layers=1), kind)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    quantkit.quantize(source, out, scheme="q4_0", method="rtn")
    assert llama_cpp.tokens(file_in(out), ODD + TEXT) == tokenizer(ODD + TEXT)["input_ids"]
    fields = gguf.GGUFReader(file_in(out)).fields
    assert fields["tokenizer.chat_template"].contents() == tiny.TEMPLATE
    assert [fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("bos", "eos", "eot")] == [1, 2, 7]


def test_transformers_reads_the_file(rows, tmp_path, out):
    source, ids = save(tmp_path / "source", **WIDE), tiny.read_rows(rows)
    quantkit.quantize(source, out, format="gguf", dataset=rows, rotate=True)
    (alone := tmp_path / "alone").mkdir()
    shutil.copy(file_in(out), alone / "model.gguf")
    theirs = reader.transformers.AutoModelForCausalLM.from_pretrained(
        alone, gguf_file="model.gguf", dtype=torch.float32
    )
    kl = reader.divergence(reader.logits(theirs, ids), tiny.their_logits(source, ids)).mean()
    assert quantkit.evaluate(out, source, dataset=rows)["kl"] == pytest.approx(float(kl), rel=0.02)
    assert quantkit.inspect(out)["engines"]["llama.cpp"]["loads"]


def test_widths_fall_to_types_that_fit(tmp_path, out):
    source = save(tmp_path / "source", intermediate_size=200)
    report = quantkit.quantize(
        source, out, scheme="Q5_K", method="rtn", embedding_bits=4, rules=[{"match": "v_proj", "bits": 8}]
    )
    found = types(out)
    assert [found[name] for name in ("blk.0.attn_q", "blk.0.ffn_down", "output")] == ["q5_1", "bf16", "q5_0"]
    assert found["blk.1.attn_v"] == "q8_0"
    assert "10 Linears, so q5_k gives way to q5_1" in report["notes"][0] and "plain floats" in report["notes"][1]


@pytest.mark.parametrize(("owner", "name", "call"), [(Work, "commit_layer", 2), (GgufFile, "write", 1)])
def test_a_resumed_run_gives_the_same_file(owner, name, call, rows, tmp_path, out):
    source = save(tmp_path / "source", "qwen3_moe", **WIDE, **MODELS["qwen3_moe"][1])
    quantkit.quantize(source, whole := tmp_path / "whole", format="gguf", dataset=rows)
    tiny.crash(owner, name, call, lambda: quantkit.quantize(source, out, format="gguf", dataset=rows))
    assert quantkit.quantize(source, out, format="gguf", dataset=rows)["resumed_layers"]
    assert tiny.contents(out) == tiny.contents(whole) and not list(out.glob("*.safetensors*"))


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "message"),
    [
        ("phi3", {}, {}, "cannot hold phi3. It takes llama, mistral"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act to be silu, not gelu"),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 7}, {}, "query_pre_attn_scalar to be 32"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, {}, "norm_topk_prob"),
        ("qwen2", rope("yarn", **SCALED, beta_fast=8), {}, "beta_fast 8"),
        ("qwen3_moe", MODELS["qwen3_moe"][1], {"rules": [{"match": "experts", "skip": True}]}, "experts that are not"),
        ("llama", {}, {"bits": 3}, "contradicts|cannot hold 3 bits"),
        ("llama", {}, {"group_size": 64}, "cannot have the group size 64"),
        ("llama", {}, {"adapter_rank": 4}, "reads no PEFT adapter"),
        ("llama", {}, {"embedding_bits": 3}, "4, 5, 6 or 8"),
        ("llama", {}, {"output": "model.gguf"}, "names a folder"),
    ],
)
def test_refusals(kind, changes, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(save(tmp_path / "source", kind, **changes), format="gguf", method="rtn", **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_tokenizers_that_llama_cpp_lacks_are_refused(tmp_path, out):
    source = tiny.save(tmp_path / "source", "llama")
    with pytest.raises(QuantkitError, match="holds its tokenizer"):
        quantkit.quantize(source, out, format="gguf", method="rtn")
    train(source, "other")
    with pytest.raises(QuantkitError, match="splits text in another way"):
        quantkit.quantize(source, out, format="gguf", method="rtn")


def test_a_damaged_file_is_refused(tmp_path, out):
    quantkit.quantize(save(tmp_path / "source"), out, format="gguf", method="rtn")
    with pytest.raises(QuantkitError, match="give the folder"):
        quantkit.inspect(file_in(out))
    file_in(out).write_bytes(file_in(out).read_bytes()[:-100])
    with pytest.raises(QuantkitError, match="truncated or damaged"):
        quantkit.inspect(out)
