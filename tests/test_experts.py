"""Mixtures of experts. test_architectures.py holds more kinds of them against an independent reader."""

import json
import shutil

import pytest
import reader
import shrink
import tiny
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit.loopers import layer

BLOCK = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """With a gated shared expert. Its norms before the experts have outliers, so that there is much to balance."""
    folder = shrink.save(tmp_path_factory.mktemp("models") / "qwen", "qwen2_moe", torch.bfloat16)

    def roughen(tensors):
        for name in (name for name in tensors if "post_attention_layernorm" in name):
            tensors[name][::9] *= 12

    tiny.edit_tensors(folder, roughen)
    return folder


def kl(folder, source, ids, load=reader.load):
    return float(reader.divergence(reader.logits(load(folder), ids), reader.logits(reader.load(source), ids)).median())


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text", "nemotron_h"])
def test_every_method_and_effort_beats_rounding(kind, rows, tmp_path):
    source, ids, found = shrink.save(tmp_path / kind, kind), tiny.read_rows(rows), {}
    jobs = {method: {"method": method} for method in ("rtn", "awq")} | {
        e: {"effort": e} for e in ("fast", "balanced", "best")
    }
    for name, settings in jobs.items():
        report = quantkit.quantize(source, tmp_path / name, dataset=rows, group_size=32, **settings)
        assert not report["fallbacks"] and report["quantized_share"] > 0.7
        found[name] = kl(tmp_path / name, source, ids, reader.load_decoded)
    assert max(found["fast"], found["balanced"], found["best"]) < 0.7 * found["rtn"] and found["awq"] < found["rtn"]


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_balancing_leaves_every_bit_of_the_routing(qwen, rows, out, method):
    report = quantkit.quantize(qwen, out, dataset=rows, method=method)
    assert {f"{BLOCK}.gate", f"{BLOCK}.shared_expert_gate"} <= set(report["unquantized"])
    before, after, norm = tiny.tensors(qwen), tiny.tensors(out), "model.layers.1.post_attention_layernorm.weight"
    assert (before[norm] != after[norm]).sum() > 10
    x = torch.randn(100, 128).bfloat16()
    for name in (f"{BLOCK}.gate.weight", f"{BLOCK}.shared_expert_gate.weight"):
        assert torch.equal((x * before[norm]) @ before[name].T, (x * after[norm]) @ after[name].T)


def test_fused_and_single_experts_give_the_same_shards(qwen, rows, tmp_path):
    AutoModelForCausalLM.from_pretrained(qwen).save_pretrained(fused := tmp_path / "fused", save_original_format=False)
    assert f"{BLOCK}.experts.gate_up_proj" in tiny.tensors(fused)
    results = []
    for source in (qwen, fused):
        quantkit.quantize(source, out := tmp_path / f"{source.name}-out", dataset=rows)
        results.append({name: data for name, data in tiny.contents(out).items() if name.startswith("model")})
    assert results[0] == results[1]


@pytest.mark.parametrize("max_memory", [None, 1e-6], ids=["in memory", "an expert at a time, from disk"])
def test_each_expert_has_the_hessians_of_its_own_tokens(qwen, rows, out, monkeypatch, max_memory):
    seen, solve = {}, layer.Layer.solve

    def watch(self, group, inputs, *chunk):
        if group.experts and self.index == 1:
            seen.setdefault(group.first, []).extend(inputs.hessian.cpu().clone())
        return solve(self, group, inputs, *chunk)

    monkeypatch.setattr("quantkit.plan.calibration_dtype", lambda _: torch.float32)
    monkeypatch.setattr("quantkit.loopers.routes.BORROWED", 0)
    monkeypatch.setattr(layer, "storable", lambda absorber, values, wanted, **_: torch.ones_like(wanted))
    monkeypatch.setattr(layer.Layer, "solve", watch)
    tiny.edit_config(source := shutil.copytree(qwen, out.with_name("source")), dtype="float32")
    report = quantkit.quantize(source, out, dataset=rows, max_memory=max_memory)

    model, given = reader.load(out), []
    experts = model.get_submodule(f"{BLOCK}.experts")
    experts.register_forward_pre_hook(lambda _, args: given.extend(args))
    reader.logits(model, tiny.read_rows(rows))
    x, chosen, gains = given
    for expert in range(8):
        tokens, slots = torch.where(chosen == expert)
        assert report["tokens_per_expert"][f"{BLOCK}.experts.{expert}"] == len(tokens)
        inner = experts._apply_gate(x[tokens] @ experts.gate_up_proj[expert].detach().T)
        for inputs, hessians in zip((x[tokens], inner), seen.values(), strict=True):
            weighted = inputs * gains[tokens, slots, None] / gains.mean()
            assert (hessians[expert] - weighted.T @ weighted).norm() < 1e-3 * hessians[expert].norm()


@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_experts_without_tokens_get_a_sound_result(tmp_path, rows, effort):
    source = shrink.save(tmp_path / "source", "qwen3_moe", num_local_experts=16, num_experts_per_tok=1)
    few = tiny.write_rows(tmp_path / "few.jsonl", [8], seed=1)
    report = quantkit.quantize(source, tmp_path / "out", dataset=few, effort=effort)
    tokens = report["tokens_per_expert"]
    assert len(tokens) == 64 and sum(tokens.values()) == 4 * 8 and not report["fallbacks"]
    assert {module["method"] for module in report["modules"]} == {"gptq"}
    quantkit.quantize(source, tmp_path / "rtn", method="rtn")
    assert kl(tmp_path / "out", source, ids := tiny.read_rows(rows)) < 1.15 * kl(tmp_path / "rtn", source, ids)


def test_one_dead_expert_falls_back_alone(qwen, rows, out, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "source")
    tiny.edit_tensors(source, lambda tensors: tensors[f"{BLOCK}.experts.5.up_proj.weight"].zero_())
    assert list(quantkit.quantize(source, out, dataset=rows, bits=8)["fallbacks"]) == [f"{BLOCK}.experts.5.down_proj"]
    assert kl(out, source, tiny.read_rows(rows)) < 1e-3


@pytest.mark.parametrize("snapshots", [1e-9, 1e18], ids=["replay", "snapshot"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt_oss", {"symmetric": False}), ("deepseek_v3", {"max_memory": 1e-6}), ("gemma4", {"effort": "best"})],
)
def test_resuming_gives_the_same_bytes(kind, settings, snapshots, rows, out, tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.loopers.snapshots.BYTES_PER_SECOND", snapshots)
    source = shrink.save(tmp_path / kind, kind)
    quantkit.quantize(source, whole := tmp_path / "whole", dataset=rows, **settings)
    tiny.crash(layer.Layer, "report", 3, lambda: quantkit.quantize(source, out, dataset=rows, **settings))
    assert quantkit.quantize(source, out, dataset=rows, **settings | {"max_memory": None})["resumed_layers"] == 2
    assert tiny.contents(out) == tiny.contents(whole)


def test_experts_may_have_a_grid_of_their_own(rows, out, tmp_path):
    qwen = shrink.save(tmp_path / "source", "qwen2_moe")
    report = quantkit.quantize(qwen, out, dataset=rows, bits=8, rules=[{"match": "experts", "bits": 6}])
    assert {module["bits"] for module in report["modules"] if "tokens" in module} == {6}
    ids = tiny.read_rows(rows)
    assert quantkit.evaluate(out, qwen, dataset=rows)["kl"] == pytest.approx(tiny.their_kl(out, qwen, ids), rel=0.02)


def test_skipped_experts_stay_as_they_are(qwen, rows, out):
    quantkit.quantize(qwen, out, dataset=rows, bits=8, rules=[{"match": "experts", "layers": 1, "skip": True}])
    before, after = tiny.tensors(qwen), tiny.tensors(out)
    for name in (name for name in before if name.startswith(f"{BLOCK}.") and "shared_expert." not in name):
        assert torch.equal(before[name], after[name])
    assert (
        f"{BLOCK}.experts.0.up_proj" in json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    )
    assert quantkit.evaluate(out, qwen, dataset=rows)["kl"] < 0.01


def test_a_rule_may_skip_the_router_but_not_quantize_it(qwen, out):
    with pytest.raises(quantkit.QuantkitError, match="mlp.gate, which always stays dense"):
        quantkit.quantize(qwen, out, method="rtn", rules=[{"match": "gate", "bits": 8}])
    report = quantkit.quantize(qwen, out, method="rtn", rules=[{"match": "gate", "skip": True}])
    assert sum(module["name"].endswith("gate_proj") for module in report["modules"]) == 4 * (8 + 1)


@pytest.mark.parametrize("match", ["experts.3", "down_proj"])
def test_a_rule_may_not_set_some_experts_apart(qwen, rows, out, match):
    with pytest.raises(quantkit.QuantkitError, match="one scheme for all experts"):
        quantkit.quantize(qwen, out, dataset=rows, rules=[{"match": match, "bits": 8}])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(name), r"lacks \S+experts.3.up_proj.weight"),
        (lambda tensors, name: tensors.update({name: tensors[name][:64]}), r"experts.3.up_proj.weight has shape"),
        (lambda tensors, name: tensors[name][0].fill_(torch.nan), r"experts.3.up_proj.weight holds NaN"),
    ],
)
def test_a_damaged_expert_is_named(qwen, rows, out, tmp_path, damage, message):
    source = shutil.copytree(qwen, tmp_path / "source")
    tiny.edit_tensors(source, lambda tensors: damage(tensors, f"{BLOCK}.experts.3.up_proj.weight"))
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(source, out, dataset=rows)


def test_rotation_reaches_experts_and_routers_when_asked(rows, tmp_path):
    source = shrink.save(tmp_path / "source", "deepseek_v3", tie_word_embeddings=False, q_lora_rank=64)
    assert not quantkit.quantize(source, tmp_path / "plain", dataset=rows, effort="best")["recipe"]["rotate"]
    assert quantkit.quantize(source, tmp_path / "rotated", dataset=rows, bits=8, rotate=True)["recipe"]["rotate"]
    ids = tiny.read_rows(rows)
    assert kl(tmp_path / "rotated", source, ids) < kl(tmp_path / "plain", source, ids) / 30
