"""Numbers and architectures on which a quantizer can finish without an error and still give a wrong model."""

import json
import shutil

import pytest
import reader
import shrink
import sweep_exllama
import tiny
import torch
from requantized import config_of
from transformers import LlamaModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from typer.testing import CliRunner

import quantkit
from quantkit.cli import app
from quantkit.grids import Grid
from quantkit.loopers.layer import Layer
from quantkit.processors import Problem, feedback
from quantkit.processors.awq import awq

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def source(tmp_path):
    return tiny.save(tmp_path / "source", "llama")


def ignored(folder):
    return config_of(folder)["quantization_config"]["ignore"]


def scales_of(folder):
    return {name: tensor.float() for name, tensor in tiny.tensors(folder).items() if "scale" in name}


def test_a_singular_hessian_is_damped_and_recorded_for_each_module(source, out, tmp_path, monkeypatch):
    (rows := tmp_path / "same.jsonl").write_text('{"input_ids": [7, 7, 7, 7]}')
    report = quantkit.quantize(source, out, dataset=rows, damping=0, effort="fast")
    assert any("fewer tokens (4) than columns (256)" in note for note in report["notes"])
    assert report["methods"] == ["gptq"]  # the correlations of so few tokens are shrunk, so nothing is only rounded
    monkeypatch.setattr("quantkit.loopers.layer.temper", lambda hessian, _: hessian)
    report = quantkit.quantize(source, out, dataset=rows, damping=0, effort="fast", force=True)
    assert report["fallbacks"] == {module["name"]: module["fallback"] for module in report["modules"]}
    assert all(reason.startswith("damping raised to") for reason in report["fallbacks"].values())


def test_when_every_factorization_fails_the_run_says_so(source, rows, out, monkeypatch):
    tries = []

    def fail(stack):
        tries.append(stack)
        return stack, torch.ones(len(stack), dtype=torch.bool, device=stack.device)

    monkeypatch.setattr(feedback, "cholesky", fail)
    command = ["quantize", str(source), "-o", str(out), "--dataset", str(rows), "--effort", "fast"]
    strict = CliRunner().invoke(app, [*command, "--strict"])
    assert strict.exit_code and "needed a fallback" in str(strict.exception) and not out.exists()
    assert 8 < len(tries) <= 8 * (1 + len(feedback.RETRY_DAMPING))  # a layer has four inputs
    assert "14 of 14: model.layers.0.self_attn.q_proj" in CliRunner().invoke(app, command).stdout
    report = json.loads((out / "quantkit-report.json").read_text())
    assert len(report["fallbacks"]) == 14 and {module["method"] for module in report["modules"]} == {"rtn"}
    assert report["methods"] == ["rtn"] and "14 Linears by rtn" in (out / "README.md").read_text()


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_dead_channels(source, rows, out, method):
    def kill(tensors):
        tensors["model.layers.0.input_layernorm.weight"][3] = tensors[f"{UP}.weight"][:, 5] = 0

    tiny.edit_tensors(source, kill)
    assert not quantkit.quantize(source, out, dataset=rows, method=method, bits=8)["fallbacks"]
    assert all(scales.isfinite().all() and scales.ne(0).all() for scales in scales_of(out).values())
    assert tiny.their_kl(out, source, tiny.read_rows(rows)) < 1e-3


def test_awq_scales_nothing_where_any_scaling_would_hurt():
    torch.manual_seed(0)
    weight = torch.randint(-7, 8, (1, 16, 32)).float()
    weight[..., 0] = -8  # which puts every weight on the grid as it is
    hessian = torch.randn(32).exp().diag()[None]
    assert awq(Problem(weight, hessian, Grid(4, 32, signed_scales=True), 0.01, abs)).balance.eq(1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"signed_scales": False, "embedding_bits": 8},
        {"format": "gptq-v2", "symmetric": False},
        {"format": "fp8"},
        {"format": "modelopt", "scheme": "nvfp4"},
        {"format": "mxfp4"},
        {"format": "bitsandbytes"},
        {"format": "qqq"},
        {"format": "paroquant", "signed_scales": False},
        {"format": "gguf"},
        {"format": "exl3"},
    ],
    ids=str,
)
def test_zero_and_tiny_blocks_in_the_other_formats(tmp_path, out, settings):
    def by_output(weight):
        return weight[0].T if weight.ndim == 3 else weight

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9] = 0
        for name in (name for name in tensors if name.endswith(("up_proj.weight", "experts.down_proj"))):
            zeros, small = by_output(tensors[name]).tensor_split(4)[:2]
            zeros.zero_()
            small.mul_(2e-7)

    format, wide = settings.get("format"), {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    if format == "mxfp4":
        source, name = shrink.save(tmp_path / "source", "gpt_oss"), "model.layers.0.mlp.experts.down_proj"
    else:
        source, name = tiny.save(tmp_path / "source", "llama", num_hidden_layers=1, **wide), f"{UP}.weight"
    tiny.save_tokenizer(source, words=True)
    tiny.edit_tensors(source, spoil)
    (rows := tmp_path / "nines.jsonl").write_text(json.dumps({"input_ids": [9, *range(63)]}))
    if format == "exl3":
        sweep_exllama.quantize(source, out)
    else:
        quantkit.quantize(source, out, dataset=rows, effort="fast", **settings)
    assert all(scales.isfinite().all() and scales.gt(0).all() for scales in scales_of(out).values())
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    weights = tiny.tensors(dense)
    assert all(weight.isfinite().all() for weight in weights.values())
    assert not weights["model.embed_tokens.weight"][9].any()
    zeros, small = by_output(weights[name]).tensor_split(4)[:2]
    assert not zeros.any() and small.abs().max() < 1e-3


def test_a_nan_stops_the_run_at_once_and_keeps_the_finished_layer(source, rows, out, monkeypatch):
    name, solved, solve = "model.layers.1.mlp.down_proj.weight", set(), Layer.solve
    monkeypatch.setattr(Layer, "solve", lambda self, *args: solved.add(self.index) or solve(self, *args))
    tiny.edit_tensors(source, lambda tensors: tensors[name][0, 0].fill_(torch.nan))
    for expected in ({0}, set()):
        solved.clear()
        with pytest.raises(quantkit.QuantkitError, match=f"{name} holds NaN"):
            quantkit.quantize(source, out, dataset=rows)
        assert solved == expected


def test_a_residual_beyond_float16_calibrates(source, rows, out):
    tiny.edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1e6))
    ids = tiny.read_rows(rows)
    assert reader.load(source)(ids, output_hidden_states=True).hidden_states[1].abs().max() > 65504
    report = quantkit.quantize(source, out, dataset=rows, bits=8)
    assert report["activation_dtype"] != "float16" and not report["fallbacks"]
    assert config_of(out)["dtype"] == "bfloat16" and tiny.their_kl(out, source, ids) < 1e-3
    command = ["quantize", str(source), "-o", f"{out}-awq", "--dataset", str(rows), "--format", "awq"]
    assert CliRunner().invoke(app, command).stderr.count("overflows float16") == 1


def test_experts_without_tokens_have_every_scale(tmp_path, out):
    source = shrink.save(tmp_path / "source", "qwen3_moe", num_local_experts=16, num_experts_per_tok=1)
    report = quantkit.quantize(source, out, scheme="nvfp4", dataset=tiny.write_rows(tmp_path / "few.jsonl", [8]))
    scales, leaves = scales_of(out), ("weight_scale", "weight_global_scale", "input_global_scale")
    assert len(report["tokens_per_expert"]) == 64 and 0 in report["tokens_per_expert"].values()
    assert scales.keys() == {f"{module['name']}.{leaf}" for module in report["modules"] for leaf in leaves}
    assert len(report["schemes"]) == 1 and all(each.isfinite().all() and each.gt(0).all() for each in scales.values())


def test_square_fused_experts_are_all_calibrated_and_counted(tmp_path, rows, out):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
    source = shrink.save(tmp_path / "source", "gpt_oss", **sizes)
    before, block = tiny.tensors(source), "model.layers.0.mlp.experts"
    command = ["quantize", str(source), "-o", str(out), "--dataset", str(rows), "--bits", "8", "--effort", "fast"]
    printed, after = CliRunner().invoke(app, command).stdout, tiny.tensors(out)
    assert before[f"{block}.down_proj"].shape == (4, 128, 128) and all(tensor.ndim < 3 for tensor in after.values())
    assert all(f"{block}.{n}.{part}_proj.weight_packed" in after for n in range(4) for part in ("gate", "up", "down"))
    modules = json.loads((out / "quantkit-report.json").read_text())["modules"]
    assert all(module["method"] == "gptq" and module["tokens"] for module in modules if block in module["name"])

    coded = sum(tensor.numel() for name, tensor in before.items() if name.endswith(("_proj", "_proj.weight")))
    stored = sum(tensor.nbytes for name, tensor in after.items() if ".weight_" in name)
    share = coded / sum(tensor.numel() for tensor in before.values())
    assert f"{8 * stored / coded:.2f} bits for each quantized weight ({share:.0%} of all)" in printed
    ids = tiny.read_rows(rows)
    assert (
        reader.divergence(reader.logits(reader.load_decoded(out), ids), tiny.their_logits(source, ids)).median() < 1e-3
    )


def test_routers_are_declared_dense(tmp_path, out):
    quantkit.quantize(source := shrink.save(tmp_path / "source", "qwen2_moe"), out, method="rtn")
    for name in ("model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"):
        assert name in ignored(out)
        assert torch.equal(tiny.tensors(out)[f"{name}.weight"], tiny.tensors(source)[f"{name}.weight"])


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen2_moe", "deepseek_v3"])
def test_awq_changes_no_logit_before_it_rounds(kind, tmp_path, rows, out, monkeypatch):
    """The result's norms and routers, with the source's Linears times the factors that those have taken in."""
    factors, report = {}, Layer.report

    def watch(self):
        for group in (group for group in self.tree.groups if group.absorber and group.absorber.kind != "rows"):
            for name in group.linears:
                balance = self.solved[name][0].balance[0].cpu()
                factors.update({f"{part.key}.weight": balance for part in self.plan.model.parts(self.index, name)})
        return report(self)

    def roughen(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][::9] += 8

    monkeypatch.setattr(Layer, "report", watch)
    tiny.edit_tensors(source := shrink.save(tmp_path / "source", kind), roughen)
    quantkit.quantize(source, out, method="awq", dataset=rows, group_size=32)
    after = {name: each for name, each in tiny.tensors(out).items() if not name.endswith("bias")}
    assert any(".3.mlp." in name and each.ne(1).any() for name, each in factors.items())
    tiny.edit_tensors(
        scaled := shutil.copytree(source, tmp_path / "scaled"),
        lambda all: all.update({name: after.get(name, each * factors.get(name, 1)) for name, each in all.items()}),
    )
    ids = tiny.read_rows(rows)
    torch.testing.assert_close(tiny.their_logits(scaled, ids), tiny.their_logits(source, ids), atol=1e-4, rtol=0)


def test_a_layer_gets_whatever_arguments_the_model_gives_it(source, rows, out, monkeypatch):
    outer, inner = LlamaModel.forward, LlamaDecoderLayer.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda *args, **kwargs: outer(*args, novel=0.5, **kwargs))
    monkeypatch.setattr(LlamaDecoderLayer, "forward", lambda *args, novel, **kwargs: inner(*args, **kwargs) + novel)
    assert not quantkit.quantize(source, out, dataset=rows)["fallbacks"]
    assert tiny.agree(out, source, rows) > 0


def test_a_narrow_projection_is_declared_dense(tmp_path, out):
    heads = {"linear_num_value_heads": 24, "linear_num_key_heads": 2}
    quantkit.quantize(shrink.save(tmp_path / "source", "qwen3_next", **heads), out, method="rtn")
    name = "model.layers.0.linear_attn.in_proj_ba"
    assert len(tiny.tensors(out)[f"{name}.weight"]) == 48 and name in ignored(out)


def test_each_code_is_the_nearest_under_the_scale_as_stored(source, out):
    quantkit.quantize(source, out, method="rtn", bits=8, group_size=-1)
    name = "model.layers.0.mlp.down_proj.weight"
    scales = tiny.tensors(out)[f"{name}_scale"]
    assert scales.dtype == torch.bfloat16 and scales.shape == (128, 1)
    codes, exact = (each[name] / scales.float() for each in (tiny.decoded(out), tiny.tensors(source)))
    assert (codes - exact.clamp(-128, 127)).abs().max() < 0.501


def test_fused_linears_in_different_shards_share_their_scale(source, rows, out):
    tensors, files = tiny.tensors(source), {}
    for number, (name, tensor) in enumerate(tensors.items()):
        files[name] = f"part-{number}.safetensors"
        tiny.save_file({name: tensor * (10 if "q_proj" in name or "gate_proj" in name else 1)}, source / files[name])
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    quantkit.quantize(source, out, scheme="nvfp4", method="rtn", dataset=rows)
    scales = scales_of(out)
    for names in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        assert len({float(scales[f"model.layers.1.{name}_proj.weight_global_scale"]) for name in names}) == 1
