import json

import pytest
import tiny
import torch
import yaml

import quantkit
from quantkit.recipe import build_recipe

MIXED = """
bits: 4
group_size: 32
rules:
  - match: down_proj
    bits: 8
    group_size: 128
  - match: [gate_proj, up_proj]
    layers: 1-2
    bits: 3
    symmetric: false
    method: awq
  - match: "self_attn.[qk]_proj"
    layers: 0
    method: rtn
  - layers: -1
    skip: true
  - match: model.layers.3.self_attn.o_proj
    bits: 6
"""


def test_a_mixed_checkpoint_is_what_the_rules_say_and_loads(llama, rows, out, tmp_path):
    (path := tmp_path / "mixed.yaml").write_text(MIXED)
    report = quantkit.quantize(llama, out, recipe=path, dataset=rows)
    got = {
        m["name"].removeprefix("model.layers."): (m["method"], m["bits"], m["group_size"]) for m in report["modules"]
    }
    assert len(got) == 22
    assert got["0.mlp.down_proj"] == ("gptq", 8, 128) and got["0.mlp.up_proj"] == ("gptq", 4, 32)
    assert got["1.mlp.up_proj"] == got["2.mlp.gate_proj"] == ("awq", 3, 32)
    assert (got["0.self_attn.k_proj"][0], got["0.self_attn.v_proj"][0]) == ("rtn", "gptq")
    assert got["3.self_attn.o_proj"] == ("gptq", 6, 32)

    before, after = tiny.tensors(llama), tiny.tensors(out)
    for name in (name for name in before if ".3." in name and "o_proj" not in name):
        assert torch.equal(before[name], after[name])
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in after.values())
    declared = json.loads((out / "config.json").read_text())["quantization_config"]
    targets = [target for group in declared["config_groups"].values() for target in group["targets"]]
    targets = [target for target in targets if not target.endswith(("qkv_proj", "gate_up_proj"))]  # SGLang's names
    assert sorted(targets) == sorted(module["name"] for module in report["modules"])
    assert "model.layers.3.mlp.up_proj" in declared["ignore"]

    kl = tiny.their_kl(out, llama, tiny.read_rows(rows))
    assert kl < 0.03 and quantkit.evaluate(out, llama, dataset=rows)["kl"] == pytest.approx(kl, rel=5e-3)
    assert quantkit.inspect(out)["quantization"]["schemes"][0] == report["schemes"][0]
    quantkit.quantize(llama, again := tmp_path / "again", recipe=out / "quantkit-recipe.yaml", dataset=rows)
    assert tiny.contents(again) == tiny.contents(out)


@pytest.mark.parametrize("effort", ["fast", "best"])
@pytest.mark.parametrize(
    ("kind", "rules"),
    [
        ("llama", [{"match": "self_attn.[qkv]_proj", "skip": True}, {"match": "down_proj", "bits": 7}]),
        ("llama", [{"match": "up_proj", "method": "rtn"}, {"match": "v_proj", "method": "awq"}]),
        ("llama", [{"layers": 0, "skip": True}]),
        ("cohere", [{"match": "mlp", "bits": 7}]),  # attention and MLP read one norm, but are not fused
        ("cohere", [{"match": "mlp", "skip": True}]),
        ("gpt2", [{"match": "fc2", "group_size": "channel"}]),
        ("gpt_neox", [{"match": "query_key_value", "bits": 7}]),
    ],
)
def test_groups_that_come_apart_fold_nothing_wrongly(kind, rules, effort, rows, out, tmp_path):
    source = tiny.save(tmp_path / kind, kind, torch.float32)
    quantkit.quantize(source, plain := tmp_path / "plain", method="rtn", bits=7)
    quantkit.quantize(source, out, dataset=rows, bits=8, effort=effort, rules=rules)
    ids = tiny.read_rows(rows)
    assert tiny.their_kl(out, source, ids) < tiny.their_kl(plain, source, ids)


def test_rules_decide_whether_data_is_needed(llama, rows, out):
    assert quantkit.quantize(llama, out, rules=[{"method": "rtn"}])["data"] is None
    rules = [{"layers": "2-", "method": "gptq"}]
    report = quantkit.quantize(llama, out, method="rtn", rules=rules, dataset=rows, force=True)
    assert [module["method"] for module in report["modules"]] == ["rtn"] * 14 + ["gptq"] * 14


def test_skipping_a_ragged_linear_frees_the_group_size(rows, out, tmp_path):
    source = tiny.save(tmp_path / "source", "llama", intermediate_size=200)
    report = quantkit.quantize(source, out, dataset=rows, rules=[{"match": "down_proj", "skip": True}])
    assert report["recipe"]["group_size"] == 128 and tiny.their_kl(out, source, tiny.read_rows(rows)) < 0.02


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("- {match: k_proj, skip: true}", r"fuse.*k_proj: skipped.*match: \[q_proj, k_proj, v_proj\]"),
        ("- {match: up_proj, layers: 2, bits: 8}", r"fuse Linears of model.layers.2.mlp.*up_proj: 8 bits"),
        ("- {match: v_proj, group_size: 32}", "fuse"),
        ("- {match: gate, skip: true}", "Rule 1: 'gate' matches no Linear"),
        ("- {bits: 8}\n- {match: [o_proj, donw_proj], bits: 8}", "Rule 2: .*Did you mean 'down_proj'"),
        ("- {match: lm_head, bits: 8}", "matches no Linear"),
        ("- {layers: 2-4, bits: 8}", "0-3"),
        ("- {layers: 3-1, bits: 8}", "0-3"),
        ("- {layers: 1:3, bits: 8}", "Write layers as"),
        ("- {layers: , bits: 8}", "Write layers as"),
        ("- {layers: [], bits: 8}", "layers cannot be"),
        ("- {layer: 1, bits: 8}", "Rule 1: .*Did you mean 'layers'"),
        ("- {match: mlp, bits: 9}", "Rule 1: bits cannot be 9"),
        ("- {match: mlp}", "sets either skip"),
        ("- {match: mlp, skip: true, bits: 8}", "sets either skip"),
        ("- {match: mlp, group_size: 48}", "48 does not divide"),
        ("- {skip: true}", "skip every Linear"),
        ("- match: *.o_proj\n  bits: 8", "quotes"),
        ("- match: mlp\n  bits: 8\n  match: o_proj\n  skip: true", "'match' is given twice"),
        ("  match: mlp", "valid list"),
        ("- mlp", "Rule 1"),
    ],
)
def test_bad_rules_are_refused_before_any_work(llama, rows, out, tmp_path, rules, message):
    (path := tmp_path / "bad.yaml").write_text(f"rules:\n{rules}\n")
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(llama, out, recipe=path, dataset=rows)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("options", [{"effort": "balanced"}, {"effort": "best", "rotate": False}, {"method": "awq"}])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2_moe"])
def test_for_transformers_fused_linears_may_differ_and_share_their_factors(kind, options, rows, out, tmp_path):
    experts = {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    source = tiny.save(tmp_path / kind, kind, torch.float32, **experts if "moe" in kind else {})
    rules = [{"match": "k_proj", "bits": 7, "group_size": 32}]
    rules += [{"match": "shared_expert.up_proj", "bits": 7}] * ("moe" in kind)
    quantkit.quantize(source, plain := tmp_path / "plain", method="rtn", bits=7)
    quantkit.quantize(source, out, dataset=rows, bits=8, rules=rules, engine="transformers", **options)
    ids, ours, theirs = tiny.read_rows(rows), tiny.decoded(out), tiny.decoded(plain)
    assert tiny.their_kl(out, source, ids) < tiny.their_kl(plain, source, ids)
    norms = [name for name in ours if name.endswith(("input_layernorm.weight", "self_attn_layer_norm.weight"))]
    assert any(not torch.equal(ours[name], theirs[name]) for name in norms)


@pytest.mark.parametrize("change", [{"skip": True}, {"scheme": "fp8"}])
def test_for_transformers_fused_linears_may_differ_only_in_width(change, llama, out):
    with pytest.raises(quantkit.QuantkitError, match="fuse"):
        quantkit.quantize(llama, out, method="rtn", rules=[{"match": "k_proj"} | change], engine="transformers")


def test_fused_linears_cannot_differ_in_the_format_of_their_scales(llama, out):
    rules = [{"match": "k_proj", "scheme": "fp8-tensor"}]  # which starts afresh, with float scales
    with pytest.raises(quantkit.QuantkitError, match=r"fuse.*q_proj: [^;]*ue8m0 scales; k_proj: [^;]*activations;"):
        quantkit.quantize(llama, out, method="fp8", scheme="fp8-tensor", scale_format="ue8m0", rules=rules)


def test_a_recipe_saved_by_the_first_release_keeps_its_meaning(llama, rows, out, tmp_path):
    saved = {"method": "gptq", "effort": "fast", "format": "compressed-tensors", "bits": 4, "group_size": 128}
    saved |= {"symmetric": True, "signed_scales": True, "damping": 0.02, "seed": 0}
    (path := tmp_path / "quantkit-recipe.yaml").write_text(yaml.safe_dump(saved))
    report = quantkit.quantize(llama, out, recipe=path, dataset=rows)
    assert report["recipe"] == saved | {"dataset": "rows.jsonl", "rotate": False}
    assert all(module["drift_strength"] is None for module in report["modules"])


TYPED = "# für später\nmethod: awq\neffort: best\nadapter_rank: 16\nrules:\n  - {layers: 10, group_size: channel}\n"


@pytest.mark.parametrize(
    "content",
    [
        TYPED.replace("\n", "\r\n").encode("utf-8-sig"),
        TYPED.encode("utf-16"),
        TYPED.replace("awq", "AWQ").replace("best", "Best").replace("channel", "Channel").encode(),
        TYPED.replace("16", "016").replace("10", "010").encode(),
    ],
    ids=["windows", "utf-16", "letter case", "leading zeros"],
)
def test_a_recipe_means_the_same_however_it_is_saved(tmp_path, content):
    (path := tmp_path / "MINE.YML").write_bytes(content)
    assert build_recipe(path, {}) == build_recipe(None, yaml.safe_load(TYPED))


@pytest.mark.parametrize("method", ["FP8", "ParoQuant", "EXL3"])
def test_a_method_implies_the_same_in_any_letter_case(method):
    assert build_recipe(None, {"method": method}) == build_recipe(None, {"method": method.lower()})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adaptor_rank: 8", "Did you mean 'adapter_rank'"),
        ("Group-Size: 32", "Did you mean 'group_size'"),
        ("rules: [{match: mlp, bist: 8}]", "Rule 1: .*Did you mean 'bits'"),
        ("method: gtpq", "Did you mean 'gptq'"),
        ("effort: balance", "Did you mean 'balanced'"),
        ("format: compresed_tensors", "Did you mean 'compressed-tensors'"),
        ("scheme: nvpf4", "Did you mean 'nvfp4'"),
        ("group_size: per-channel", r"Did you mean 'channel'\?$"),
        ("embeddings: {part: ouput}", "Embeddings: .*Did you mean 'output'"),
        ("rules: [{method: awk}]", "Rule 1: .*Did you mean 'awq'"),
        ("rules: [{scheme: w8a61}]", "Did you mean 'w8a16'"),
        ("rules:\nmatch: mlp", "belongs in a rule"),
        ("adapter_rank: yes", "adapter_rank cannot be True. It is not a switch"),
        ("rules: [{bits: on}]", "Rule 1: bits cannot be True"),
        ("bits: 4\nseed: 1\nbits: 8", "'bits' is given twice in line 3"),
        ("4: bits", "no setting '4'"),
        ("rules: [{bits: 8, 4: 5}]", "Rule 1: There is no setting '4'"),
        ("rules:\n\t- bits: 8", "line 2. Use spaces, not tabs"),
        ("bits:4\nseed: 1", "line 2.*space follows each colon"),
        ("split: 2025-13-01", "not valid YAML: month"),
        ("# für später\nbits: 4", "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (path := tmp_path / "mine.yaml").write_text(text, encoding="cp1252")
    with pytest.raises(quantkit.QuantkitError, match=message):
        build_recipe(path, {})


def test_a_misspelt_recipe_name_gets_a_suggestion():
    with pytest.raises(quantkit.QuantkitError, match="Did you mean 'w4a16-best'"):
        build_recipe("w4a16-bets", {})
