"""ParoQuant and QQQ without their own reader, which test_peers.py has."""

import pytest
import reader
import tiny
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.grids import Grid
from quantkit.loopers.work import Work
from quantkit.processors import Problem
from quantkit.processors.gptq import gptq
from quantkit.processors.paroquant import paroquant
from quantkit.processors.statistics import energy

WIDE = {"hidden_size": 256, "head_dim": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def test_rotations_lower_the_error_and_follow_their_description():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 900, 128) * torch.randn(128).exp(), torch.randn(2, 200, 128) ** 3
    weight[0, :, 5], x[1, :, 9] = 0, 0
    problem = Problem(weight, x.mT @ x, Grid(4, 32, signed_scales=True, rounds=8), 0.01)
    turned, plain = paroquant(problem, "balanced"), gptq(problem, "balanced")
    errors = [energy(each.weight() - weight, problem.hessian).sum() for each in (turned, plain)]
    assert errors[0] < 0.5 * errors[1]

    turns = turned.turns[1]
    inputs = x[1] * turns.scales
    for pairs, angles in zip(turns.pairs.long() + torch.arange(128) // 32 * 32, turns.angles.float(), strict=True):
        first, second = inputs[:, pairs[::2]], inputs[:, pairs[1::2]]
        inputs[:, pairs[::2]] = first * angles.cos() + second * angles.sin()
        inputs[:, pairs[1::2]] = second * angles.cos() - first * angles.sin()
    expected = inputs @ turned.quantized[1].dequantize().T
    torch.testing.assert_close(x[1] @ turned.weight(1).T, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"method": "paroquant", "effort": "fast"}, {"format": "qqq"}])
def test_a_resumed_run_is_the_same_and_loads(settings, rows, tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen3_moe", **WIDE, **EXPERTS)
    report = quantkit.quantize(source, whole := tmp_path / "whole", dataset=rows, **settings)
    tiny.crash(Work, "commit_layer", 2, lambda: quantkit.quantize(source, out, dataset=rows, **settings))
    assert quantkit.quantize(source, out, dataset=rows, **settings)["resumed_layers"] == 1
    assert tiny.contents(out) == tiny.contents(whole)
    ids, ours = tiny.read_rows(rows), quantkit.evaluate(out, source, dataset=rows)
    loaded = reader.logits(quantkit.load(out, device="cpu", dtype="float32"), ids)
    assert float(reader.divergence(loaded, tiny.their_logits(source, ids)).mean()) == pytest.approx(ours["kl"], rel=0.1)
    model = quantkit.load(out)
    assert reader.divergence(reader.logits(model, ids.to(model.device)).cpu(), loaded).median() < 1e-3
    query = model.model.layers[0].self_attn.q_proj
    assert hasattr(query, "packed")
    torch.testing.assert_close(
        query.weight.float().cpu(), tiny.decoded(out)["model.layers.0.self_attn.q_proj.weight"], atol=3e-3, rtol=0
    )
    assert ours["kl"] < 0.05 and ours["bytes"] == report["output_bytes"]
    with pytest.raises(Exception, match="would-load-this-model-wrongly"):
        reader.load(out)


def test_qqq_and_compressed_tensors_share_codes_for_each_channel(rows, tmp_path, out):
    source = tiny.save(tmp_path / "source", "llama", **WIDE)
    quantkit.quantize(source, plain := tmp_path / "plain", scheme="w4a8", group_size=-1, method="rtn")
    quantkit.convert(plain, out, format="qqq")
    torch.testing.assert_close(tiny.decoded(out), tiny.decoded(plain), atol=0, rtol=0)
    quantkit.quantize(source, out, format="qqq", method="rtn", force=True)
    quantkit.convert(out, plain, format="compressed-tensors", force=True)
    torch.testing.assert_close(tiny.decoded(out), tiny.decoded(plain), atol=0, rtol=0)
    with pytest.raises(QuantkitError, match="whose scales were chosen for it"):
        quantkit.convert(plain, tmp_path / "back", format="qqq")


def test_qqq_groups_with_any_scales_are_read_as_the_kernel_widens_them(tmp_path, out):
    quantkit.quantize(tiny.save(tmp_path / "source", "llama", **WIDE), out, format="qqq", method="rtn")
    whole, name = tiny.decoded(out), "model.layers.0.mlp.up_proj"
    tiny.edit_tensors(out, lambda tensors: tensors[f"{name}.s_group"].mul_(0.75))
    before, after = whole[f"{name}.weight"], tiny.decoded(out)[f"{name}.weight"]
    assert 0 < (after - 0.75 * before).abs().max() < before.abs().max() / 200


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (
            {"hidden_size": 192, "head_dim": 48, "num_key_value_heads": 4},
            {"format": "qqq"},
            "multiples of 128 x 64 or of 64 x 128",
        ),
        ({}, {"format": "qqq"}, "Add --group-size -1"),
        ({}, {"format": "qqq", "scheme": "w8a8"}, "it takes w4a8"),
        ({}, {"method": "paroquant", "bits": 3}, "only symmetric w4a16"),
        ({}, {"method": "paroquant", "format": "awq"}, "cannot hold rotated inputs.*--format paroquant"),
        ({}, {"method": "paroquant", "group_size": -1}, "groups of 16, 32, 64 or 128"),
        ({}, {"method": "paroquant", "target_bits": 4.5}, "takes no target"),
        ({}, {"format": "paroquant", "method": "gptq"}, "what --method paroquant makes"),
    ],
)
def test_refusals(changes, settings, message, rows, tmp_path, out):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(tiny.save(tmp_path / "source", "llama", **changes), out, dataset=rows, **settings)
