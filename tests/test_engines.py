"""What is said of each engine, the safeguards against silent failures, and on request the engines' own loaders."""

import json
import re
from contextlib import suppress
from itertools import product

import pytest
import reader
import shrink
import sweep
import sweep_exllama
import tiny
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit.engines import servers
from quantkit.formats import every_format
from quantkit.model.exceptions import loader_results
from quantkit.schemes import SCHEMES

MIXED = [{"match": "self_attn", "bits": 8}, {"match": "o_proj", "layers": 1, "skip": True}]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_tensor_parallel_sizes_and_the_group_that_would_allow_more(tmp_path, out):
    shapes = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 4, "head_dim": 64}
    source = tiny.save(tmp_path / "source", "llama", **shapes)
    verdict = quantkit.inspect(source)["engines"]["vllm"]
    assert verdict["tensor_parallel"] == [1]
    assert re.fullmatch(r"on 2 GPUs, the 384 inputs of mlp.down_proj .*; groups of 64 would do", verdict["reason"])
    report = quantkit.quantize(source, out, method="rtn", group_size=32)
    assert report["engines"] == quantkit.inspect(out)["engines"]
    assert [report["engines"][name]["tensor_parallel"] for name in ("vllm", "sglang")] == [[1, 2, 4], [1, 2]]


def test_a_chosen_engine_must_load_the_result(llama, out):
    with pytest.raises(quantkit.QuantkitError, match="SGLang would not load the result: it takes 4 bits"):
        quantkit.quantize(llama, out, method="rtn", bits=3, engine="SGLang")
    verdicts = quantkit.quantize(llama, out, method="rtn", bits=3, engine="vllm")["engines"]
    assert [verdict["loads"] for verdict in verdicts.values()] == [True, True, False]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("granitemoe", {}),
        ("qwen3_moe", {"scheme": "nvfp4a16"}),
        ("qwen3_moe", {"format": "awq"}),
        ("qwen3_moe", {"symmetric": False}),
        ("qwen3_moe", {"rules": [{"match": "experts", "skip": True}]}),
        ("qwen3_moe", {"rules": [{"match": "experts", "layers": 0, "group_size": 32}]}),
    ],
)
def test_transformers_raises_where_it_cannot_read_the_experts(kind, settings, tmp_path, out):
    report = quantkit.quantize(shrink.save(tmp_path / kind, kind), out, method="rtn", **settings)
    assert report["engines"]["transformers"]["loads"] is False and report["engines"]["vllm"]["loads"]
    with pytest.raises((ImportError, OSError, RuntimeError)):
        AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize(("kind", "format"), [("falcon", "gptq"), ("gpt_neox", "awq"), ("llama", "modelopt")])
def test_transformers_is_stopped_where_it_would_leave_weights_random(kind, format, tmp_path, out):
    scheme = "fp8" if format == "modelopt" else "w4a16"
    report = quantkit.quantize(shrink.save(tmp_path / kind, kind), out, method="rtn", format=format, scheme=scheme)
    assert report["engines"]["transformers"]["loads"] is False and "transformers_weights" in config_of(out)


def test_the_documented_way_into_transformers_for_fused_experts(tmp_path, out, rows):
    source, ids = shrink.save(tmp_path / "source", "granitemoe"), tiny.read_rows(rows)
    quantkit.quantize(source, out, dataset=rows)
    logits = reader.logits(reader.load_with_converters(out), ids)
    torch.testing.assert_close(logits, reader.logits(reader.load_decoded(out), ids))


def test_no_engine_is_left_to_load_a_result_wrongly(llama, out, monkeypatch):
    def outcomes(vllm, sglang):
        empty, pairs = {"version": "1", "lacks": []}, {"vllm": vllm, "sglang": sglang}.items()
        results = {engine: empty | {"compressed-tensors": {outcome: ["llama"]}} for engine, outcome in pairs}
        monkeypatch.setattr(servers, "loader_results", lambda: results)

    for vllm, sglang in (("wrong", "loads"), ("loads", "wrong"), ("wrong", "wrong")):
        outcomes(vllm, sglang)
        quantkit.quantize(llama, out, method="rtn", force=True)
        assert ("head_dtype" in config_of(out)) == (vllm == "wrong")
        assert ("use_ngram_embedding" in config_of(out)) == (sglang == "wrong")
        reader.load(out)
    quantkit.convert(out, dense := out.with_name("dense"), format="dense")
    assert config_of(dense) == config_of(llama)


@pytest.mark.parametrize(("format", "scheme"), [("fp8", "fp8-block"), ("modelopt", "mxfp8")])
def test_sglang_alone_is_stopped_where_it_would_drop_the_scales(format, scheme, tmp_path, out):
    source = shrink.save(tmp_path / "source", "llama", **sweep.WIDE_HEADS)
    verdicts = quantkit.quantize(source, out, method="fp8", format=format, scheme=scheme)["engines"]
    assert verdicts["sglang"]["loads"] is False and verdicts["vllm"]["loads"]
    assert config_of(out).keys() & {"use_ngram_embedding", "head_dtype"} == {"use_ngram_embedding"}
    quantkit.convert(out, moved := tmp_path / "moved", format="compressed-tensors")
    assert "use_ngram_embedding" not in config_of(moved)


def test_a_checkpoint_with_the_safeguard_of_0_3_opens(llama, out, tmp_path):
    quantkit.quantize(llama, out, method="rtn")
    (out / "config.json").write_text(json.dumps(config_of(out) | {"architectures": ["LlamaForCausalLMNotForEngines"]}))
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    assert config_of(dense) == config_of(llama)


def test_towers_are_copied_and_ignored_under_any_prefix(tmp_path, out):
    source = shrink.save(tmp_path / "source", "qwen3_5_moe")
    tiny.edit_tensors(
        source, lambda tensors: tensors.update({"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(8, 8)})
    )
    quantkit.quantize(source, out, method="rtn")
    before, after = tiny.tensors(source), tiny.tensors(out)
    outside = [name for name in before if "visual" in name or "mtp" in name]
    assert len(outside) > 20 and all(torch.equal(before[name], after[name]) for name in outside)
    patterns = [entry[3:] for entry in config_of(out)["quantization_config"]["ignore"] if entry.startswith("re:")]

    def ignored(name):
        return any(re.match(pattern, name) for pattern in patterns)

    layer = "language_model.model.layers.0"
    assert all(
        map(ignored, ["visual.blocks.0.attn.qkv_proj", "", "mtp.layers.0.self_attn.qkv_proj", f"{layer}.mlp.gate"])
    )
    assert not any(map(ignored, [f"{layer}.mlp.shared_expert.gate_up_proj", f"{layer}.mlp.experts.0.gate_proj"]))


def test_a_narrow_linear_stays_dense_and_is_balanced_along(tmp_path, out, rows):
    source = shrink.save(tmp_path / "source", "qwen3_next")
    report = quantkit.quantize(source, out, dataset=rows)
    assert "model.layers.0.linear_attn.in_proj_ba" in report["unquantized"]
    assert next(module for module in report["modules"] if module["name"].endswith("in_proj_qkvz"))["balanced"]


@pytest.mark.parametrize("engine", sweep.SERVERS)
def test_the_engines_own_loader(engine, request, tmp_path):
    if not (python := request.config.getoption(f"{engine}_python")):
        pytest.skip(f"needs --{engine}-python")
    kinds = ("llama", "qwen2_5_vl", "qwen3_moe", "mixtral", "granitemoe", "deepseek_v3", "qwen3_5_moe", "llama4")
    jobs = [(kind, {}) for kind in kinds] + [
        (kind, {"rules": MIXED}) for kind in ("qwen3_moe", "mixtral", "deepseek_v3", "qwen2_5_vl")
    ]
    jobs += [("qwen3_moe", {"rules": [{"match": "experts", "layers": 1, "skip": True}]}), ("gpt_oss", {})]
    expected = {}
    for number, (kind, settings) in enumerate(jobs):
        source, out = shrink.save(tmp_path / f"source-{number}", kind), tmp_path / f"{kind}-{number}"
        expected[out] = quantkit.quantize(source, out, method="rtn", **settings)["engines"][engine]["loads"]
    results = sweep.run_loader(python, engine, list(expected))[1]
    for out, loads in expected.items():
        assert results[out]["outcome"] in (("loads",) if loads else ("raises", "lacks")), results[out]
    assert sum(map(bool, expected.values())) == len(jobs) - 1


@pytest.mark.parametrize("engine", sweep.SERVERS)
def test_the_engines_own_loader_on_every_scheme_and_format(engine, request, tmp_path, rows):
    if not (python := request.config.getoption(f"{engine}_python")):
        pytest.skip(f"needs --{engine}-python")
    schemes = [{"scheme": scheme, "activations": each} for scheme, (_, inputs) in SCHEMES.items() for each in inputs]
    schemes += [{"scheme": "fp8-tensor", "kv_cache": "fp8"}, {"rules": MIXED}]
    expected = {}
    kinds = "llama", "qwen3", "qwen3_moe", "gpt_oss"
    sources = [shrink.save(tmp_path / kind, kind, **sweep.WIDE_HEADS) for kind in kinds]
    for source, format, (number, settings) in product(sources, every_format(), enumerate(schemes)):
        if (source.name == "gpt_oss") == (format == "mxfp4"):
            with suppress(quantkit.QuantkitError):
                out = tmp_path / f"{source.name}-{format}-{number}"
                report = quantkit.quantize(source, out, method="rtn", format=format, dataset=rows, **settings)
                expected[out] = report["engines"][engine]["loads"]
    assert len(expected) > 60
    for out, result in sweep.run_loader(python, engine, list(expected))[1].items():
        if "Blackwell" not in result["detail"]:
            assert result["outcome"] in (("raises", "lacks") if expected[out] is False else ("loads",)), result


@pytest.fixture
def exllamav3(request):
    return request.config.getoption("exllamav3_python") or pytest.skip("needs --exllamav3-python")


@pytest.mark.parametrize(
    ("kind", "name", "reason"),
    [
        ("phi3", "Phi3", "only if a rule skips mlp.gate_up_proj and self_attn.qkv_proj"),
        ("llama", "Laguna", "with wrong weights"),
        ("llama", "Unheard", "does not have this architecture"),
    ],
)
def test_exllamav3_is_judged_by_the_models_class(kind, name, reason, tmp_path, out):
    source = tiny.save(tmp_path / "source", kind, num_hidden_layers=1)
    tiny.edit_config(source, architectures=[f"{name}ForCausalLM"])
    with pytest.raises(quantkit.QuantkitError, match=reason):
        sweep_exllama.quantize(source, out, engine="exllamav3")
    if name == "Laguna":
        sweep_exllama.quantize(source, out)
        assert json.loads((out / "config.json").read_text())["architectures"] == ["LagunaForCausalLMNotForEngines"]
        assert "wrong weights" in quantkit.inspect(out)["engines"]["exllamav3"]["reason"]


def test_exllamav3s_own_loader_on_every_architecture(exllamav3, tmp_path):
    assert sweep_exllama.try_architectures(exllamav3, tmp_path) == loader_results()["exllamav3"]


def test_exllamav3s_own_loader_on_other_settings(exllamav3, tmp_path):
    tied, ragged = {"tie_word_embeddings": True}, {"intermediate_size": 160, "vocab_size": 600}
    skipped = [{"match": "down_proj", "layers": 0, "skip": True}, {"match": "self_attn", "layers": 1, "skip": True}]
    jobs = [
        *(("llama", {}, {"bits": bits, "codebook": name}, "loads") for bits, name in ((1, "mcg"), (8, "3inst"))),
        *(("qwen2", changes, {"head_bits": bits}, "loads") for changes in ({}, tied) for bits in (4, 16)),
        ("qwen2", ragged, {"rules": skipped}, "loads"),
        ("llama", ragged | {"attention_bias": True, "mlp_bias": True}, {}, "loads"),
        ("qwen2", {"hidden_size": 192}, {}, "loads"),
        ("gpt_oss", {"hidden_size": 192, "intermediate_size": 192}, {}, "loads"),
        (
            "qwen3_moe",
            {"moe_intermediate_size": 96},
            {"rules": [{"match": "experts", "layers": 1, "bits": 5}]},
            "loads",
        ),
        ("qwen3_moe", {}, {"rules": [{"match": "experts", "layers": 1, "skip": True}]}, "loads"),
        ("llama", {}, {"embedding_bits": 8}, "raises"),
        ("deepseek_v3", {}, {}, "loads"),
        ("deepseek_v3", {}, {"rules": [{"match": "kv_b_proj", "bits": 4}]}, "raises"),
        ("glm4", {}, {}, "raises"),
        ("qwen4", tied | {"text_config": tied}, {"head_bits": 16}, "raises"),
        ("gemma3_text", {}, {}, "raises"),
        ("gpt2", {}, {}, "lacks"),
        ("llama", {"num_hidden_layers": 1, "intermediate_size": 55424}, {"rules": [skipped[0]]}, "wrong"),
    ]
    expected = {}
    for number, (kind, changes, settings, outcome) in enumerate(jobs):
        source, out = sweep_exllama.save(tmp_path / f"source-{number}", kind, **changes), tmp_path / f"{kind}-{number}"
        verdict = sweep_exllama.quantize(source, out, **settings)["engines"]["exllamav3"]
        assert (verdict["loads"] is False) == (outcome != "loads"), (out, verdict)
        expected[out] = outcome
    assert sweep_exllama.run_loader(exllamav3, [out])[1][out]["outcome"] == "lacks"  # the last one's safeguard
    sweep_exllama.unguard(out)
    results = sweep_exllama.run_loader(exllamav3, list(expected))[1]
    assert {out: result["outcome"] for out, result in results.items()} == expected
