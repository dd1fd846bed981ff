"""Mixed widths to a target."""

import itertools
import random
import re
from collections import defaultdict

import pytest
import tiny
import torch
import yaml

import quantkit
from quantkit import QuantkitError
from quantkit.loopers import trial
from quantkit.loopers.work import Work
from quantkit.mixing import knapsack


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its first MLP is loud and its last is quiet."""

    def change(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 4
        tensors["model.layers.1.mlp.down_proj.weight"] /= 4

    folder = tiny.save(tmp_path_factory.mktemp("uneven") / "model", "llama", tokenizer=True)
    tiny.edit_tensors(folder, change)
    return folder


def widths(report):
    return {module["name"]: (module["bits"], module["group_size"]) for module in report["modules"]}


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_that_fits(seed):
    draw = random.Random(seed)
    sizes = [[draw.randrange(1, 50) for _ in range(draw.randrange(1, 5))] for _ in range(5)]
    losses = [[draw.random() for _ in own] for own in sizes]
    budget = sum(map(min, sizes)) + draw.randrange(60)

    def total(lists, places):
        return sum(own[place] for own, place in zip(lists, places, strict=True))

    fitting = [each for each in itertools.product(*map(range, map(len, sizes))) if total(sizes, each) <= budget]
    assert tuple(knapsack.choose(sizes, losses, budget)) == min(fitting, key=lambda each: total(losses, each))


def test_many_choices_fill_the_budget():
    draw = random.Random(0)
    sizes = [[size * bits for bits in range(2, 9)] for size in (draw.randrange(10**6, 10**8) for _ in range(200))]
    losses = [
        [own[0] * cost * 4.0**-bits for bits in range(7)] for own in sizes for cost in [draw.lognormvariate(0, 1)]
    ]
    budget = sum(own[2] for own in sizes)
    chosen = knapsack.choose(sizes, losses, budget)
    assert 0.999 * budget < sum(own[place] for own, place in zip(sizes, chosen, strict=True)) <= budget
    assert sum(own[place] for own, place in zip(losses, chosen, strict=True)) < 0.8 * sum(own[2] for own in losses)


def test_a_mix_beats_one_width_and_its_recipe_gives_it_again(uneven, rows, out, tmp_path):
    uniform = quantkit.quantize(uneven, tmp_path / "uniform", dataset=rows)
    report = quantkit.quantize(uneven, out, dataset=rows, target_bits=uniform["bits_per_weight"])
    assert 0.97 * uniform["bits_per_weight"] < report["bits_per_weight"] <= uniform["bits_per_weight"]
    chosen, ids = widths(report), tiny.read_rows(tiny.write_rows(tmp_path / "other.jsonl", [64] * 8, seed=1))
    assert chosen["model.layers.0.mlp.down_proj"][0] > 4 > chosen["model.layers.1.mlp.down_proj"][0]
    assert tiny.their_kl(out, uneven, ids) < 0.8 * tiny.their_kl(tmp_path / "uniform", uneven, ids)
    fused = defaultdict(set)
    for name, width in chosen.items():
        fused[re.sub(r"\b[qkv]_proj|gate_proj|up_proj", "", name)].add(width)
    assert all(len(each) == 1 for each in fused.values())
    assert report["engines"]["vllm"]["loads"]

    recipe = out / "quantkit-recipe.yaml"
    quantkit.quantize(uneven, tmp_path / "again", recipe=recipe, dataset=rows)
    assert tiny.contents(tmp_path / "again") == tiny.contents(out)
    edited = yaml.safe_load(recipe.read_text())
    edited["rules"].append({"match": "o_proj", "layers": 1, "bits": 8})
    recipe.write_text(yaml.safe_dump(edited))
    changed = widths(quantkit.quantize(uneven, tmp_path / "edited", recipe=recipe, dataset=rows, effort="fast"))
    assert [name for name in chosen if changed[name] != chosen[name]] == ["model.layers.1.self_attn.o_proj"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_sensitivities_add_up_to_the_kl(kind, out, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128} if "moe" in kind else {}
    source = tiny.save(tmp_path / "model", kind, torch.float32, initializer_range=0.03, **sizes)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [30, 32] * 32)
    report = quantkit.quantize(source, out, method="rtn", dataset=rows, target_bits=4)
    quantkit.quantize(source, tmp_path / "uniform", method="rtn")
    kl = quantkit.evaluate(tmp_path / "uniform", source, dataset=rows)["kl"]
    assert sum(report["target"]["sensitivity"].values()) == pytest.approx(kl, rel=0.25)
    assert report["data"] is None and "dataset" not in report["recipe"]


@pytest.mark.parametrize(
    "options", [{}, {"format": "gptq", "embedding_bits": 4}, {"symmetric": False}, {"scheme": "w8a8"}], ids=str
)
def test_the_smallest_size_is_named_and_kept_to(llama, rows, out, options):
    options = options | {"method": "rtn", "dataset": rows}
    with pytest.raises(QuantkitError, match="smallest possible size") as refusal:
        quantkit.quantize(llama, out, target_size="1kB", **options)
    assert not any(out.parent.iterdir())
    size, bits = map(float, re.search(r"is ([\d.]+)MB, at ([\d.]+) bits", str(refusal.value)).groups())
    for target in ({"target_size": f"{size - 0.011:.3f}MB"}, {"target_bits": bits - 0.011}):
        with pytest.raises(QuantkitError, match="out of reach"):
            quantkit.quantize(llama, out, **target, **options)
    for more in (0, 0.1):
        quantkit.quantize(llama, out, target_size=f"{size + more:.2f}MB", force=True, **options)
        assert size + more - 0.1 < folder_bytes(out) / 1e6 <= size + more


def test_an_engine_gets_only_its_widths(uneven, rows, out):
    report = quantkit.quantize(uneven, out, method="rtn", dataset=rows, target_bits=5.5, engine="sglang")
    assert {bits for bits, _ in widths(report).values()} == {4, 8} and report["engines"]["sglang"]["loads"]
    with pytest.raises(QuantkitError, match=r"out of reach.* at 4\.\d+ bits"):
        quantkit.quantize(uneven, out, dataset=rows, target_bits=3.5, engine="sglang", force=True)


def test_gradients_that_bfloat16_turns_to_noise_are_measured_in_float32(rows, tmp_path, monkeypatch):
    def offset_keys(tensors):  # only the last channels of each head's key, which rotation leaves alone
        for name, bias in tensors.items():
            if name.endswith("query_key_value.bias"):
                bias.view(2, 3, -1)[:, 1, -4:] = 3e5

    source = tiny.save(tmp_path / "model", "gpt_neox", torch.float32, num_attention_heads=2, initializer_range=0.05)
    tiny.edit_tensors(source, offset_keys)

    def measured(name, dtype):
        monkeypatch.setattr("quantkit.plan.calibration_dtype", lambda _: dtype)
        report = quantkit.quantize(source, tmp_path / name, method="rtn", dataset=rows, target_bits=4)
        return report["target"]["sensitivity"]

    exact = measured("exact", torch.float32)
    assert measured("repeated", torch.bfloat16) == pytest.approx(exact, rel=1e-3)
    monkeypatch.setattr(trial, "PLAUSIBLE", torch.inf)
    assert sum(measured("noisy", torch.bfloat16).values()) > 100 * sum(exact.values())


def test_transformers_gets_one_width_for_all_experts(rows, out, tmp_path):
    source = tiny.save(tmp_path / "moe", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
    report = quantkit.quantize(source, out, effort="fast", dataset=rows, target_bits=3.7, engine="transformers")
    assert len({width for name, width in widths(report).items() if "experts" in name}) == 1
    assert report["bits_per_weight"] <= 3.7 and tiny.agree(out, source, rows) < 0.2


def test_transformers_gets_a_width_for_each_linear(uneven, rows, out, tmp_path):
    report = quantkit.quantize(uneven, out, dataset=rows, target_bits=4.5, engine="transformers")
    chosen = widths(report)
    assert len({chosen[f"model.layers.0.self_attn.{each}_proj"] for each in "qkv"}) > 1
    assert report["bits_per_weight"] <= 4.5 and report["engines"]["transformers"]["loads"]
    for verdicts in (report["engines"], quantkit.inspect(out)["engines"]):
        assert all(verdicts[name]["loads"] is False for name in ("vllm", "sglang"))
        assert "widths differ in layer 0" in verdicts["vllm"]["reason"]
    quantkit.quantize(uneven, tmp_path / "uniform", dataset=rows, group_size=32)
    kl = tiny.agree(out, uneven, rows)
    assert kl < 0.8 * tiny.their_kl(tmp_path / "uniform", uneven, tiny.read_rows(rows))
    assert tiny.agree(out, uneven, rows, quantkit.load) == pytest.approx(kl, rel=0.03)
    quantkit.quantize(uneven, tmp_path / "again", recipe=out / "quantkit-recipe.yaml", dataset=rows)
    assert tiny.contents(tmp_path / "again") == tiny.contents(out)


def test_what_the_user_sets_stays(uneven, rows, out):
    rules = [{"match": "o_proj", "bits": 8}, {"match": "mlp", "layers": 0, "skip": True}]
    report = quantkit.quantize(uneven, out, method="rtn", dataset=rows, target_bits=4, group_size=64, rules=rules)
    chosen = widths(report)
    assert {size for _, size in chosen.values()} == {64} and report["bits_per_weight"] <= 4
    assert chosen["model.layers.1.self_attn.o_proj"] == (8, 64) and "model.layers.0.mlp.up_proj" not in chosen


def test_a_resumed_run_keeps_its_measurement(uneven, rows, out, tmp_path, monkeypatch):
    options = {"dataset": rows, "target_bits": 3.5, "effort": "fast"}
    quantkit.quantize(uneven, tmp_path / "whole", **options)
    tiny.crash(Work, "commit_layer", 2, lambda: quantkit.quantize(uneven, out, **options))
    with pytest.raises(QuantkitError, match=r"target_bits was 3\.5 and is now 3\.6"):
        quantkit.quantize(uneven, out, **options | {"target_bits": 3.6})
    monkeypatch.setattr(trial, "descend", None)
    assert quantkit.quantize(uneven, out, **options)["resumed_layers"] == 1
    assert tiny.contents(out) == tiny.contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_bits": 4, "bits": 4}, "contradict"),
        ({"target_bits": 4, "target_size": "1GB"}, "contradict"),
        ({"target_bits": 4, "scheme": "nvfp4"}, "only one width"),
        ({"target_bits": 0}, "greater than 0"),
        ({"target_size": "12 apples"}, "target_size cannot be"),
        *(({"target_size": size}, "without commas") for size in ("1,200MB", "1,5GB", "1 200 MB")),
        ({"bits": 3.5}, "--target-bits"),
    ],
)
def test_a_bad_target_is_refused(llama, out, options, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(llama, out, **options)
