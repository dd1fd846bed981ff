"""Float grids, rounded activations and the cache: chosen by every method, and run by a reader that is not ours."""

import json

import pytest
import reader
import shrink
import tiny
import torch
from tiny import agree, decoded
from transformers import FineGrainedFP8Config

import quantkit
from quantkit.levels import E2M1, E4M3, FP8, widened
from quantkit.loopers import layer

FLOATS = ["fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp4", "nvfp4"]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A few channels of every input are far larger than the others, as in real models."""

    def amplify(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][::37] *= 30
        for name in (name for name in tensors if name.endswith(("up_proj.weight", "v_proj.weight"))):
            tensors[name][5::32] *= 30
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            tensors[name][
                :, slice(5, None, 32) if name.endswith(("down_proj.weight", "o_proj.weight")) else slice(0, None, 37)
            ] /= 30

    tiny.edit_tensors(folder := tiny.save(tmp_path_factory.mktemp("models") / "uneven", "llama"), amplify)
    return folder


def test_levels_are_those_of_the_types():
    every = torch.arange(256, dtype=torch.uint8).view(FP8)
    values = every.float()[every.float().isfinite()].sort().values
    assert torch.equal(widened(values.to(FP8)), values) and torch.equal(E4M3.codes(values).float(), values)
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.linspace(-1, 1, 9999) ** 9 * 448])
    assert torch.equal(E4M3.nearest_(x.clone()), x.to(FP8).float())
    assert E4M3.nearest_(torch.tensor([1e30, -465.0, float("inf")])).tolist() == [448, -448, 448]
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.01, 99])
    assert E2M1.nearest_(ties).tolist() == [0, 1, 1, 2, 2, 4, 4, -6, 6]


@pytest.mark.parametrize(
    "settings",
    [
        *({"scheme": scheme} for scheme in [*FLOATS, "w8a8", "w4a8", "nvfp4a16", "mxfp4a16", "mxfp8a16", "fp8a16"]),
        {"method": "fp8", "activations": "static"},
        {"method": "fp8", "scheme": "fp8-tensor", "activations": "static", "kv_cache": "fp8"},
        {"method": "fp8", "scheme": "fp8-block", "scale_format": "ue8m0"},
        {"bits": 8, "kv_cache": "fp8"},
        {"scheme": "nvfp4", "rules": [{"match": "self_attn", "scheme": "fp8"}, {"layers": 1, "scheme": "w4a16"}]},
    ],
    ids=str,
)
def test_transformers_runs_what_eval_scores(uneven, rows, out, settings):
    report = quantkit.quantize(uneven, out, dataset=rows, **settings)
    assert report["engines"]["transformers"]["loads"]
    bits = min(scheme["bits"] for scheme in report["schemes"])
    assert agree(out, uneven, rows) < {4: 0.08, 8: 0.008}[bits]
    assert quantkit.inspect(out)["quantization"]["schemes"] == report["schemes"]
    again = out.with_name("again")
    quantkit.quantize(uneven, again, recipe=out / "quantkit-recipe.yaml", dataset=rows)
    assert tiny.contents(again) == tiny.contents(out)


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4a16", "nvfp4a16", "w4a8"])
def test_every_method_and_effort_beats_rounding(uneven, rows, out, scheme):
    def kl(**settings):
        quantkit.quantize(uneven, out, scheme=scheme, dataset=rows, force=True, **settings)
        return quantkit.evaluate(out, uneven, dataset=rows)["kl"]

    nearest = kl(method="rtn")
    for settings in ({"method": "awq"}, {"effort": "fast"}, {"effort": "best"}):
        assert kl(**settings) <= nearest * (1.001 if scheme == "fp8-block" else 0.5)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_channel_factors_tame_the_outliers_of_int8_inputs(uneven, rows, out, method):
    quantkit.quantize(uneven, plain := out.with_name("plain"), scheme="w8a8", method="rtn")
    quantkit.quantize(uneven, out, scheme="w8a8", method=method, dataset=rows)
    assert agree(out, uneven, rows) < agree(plain, uneven, rows) / 20


def test_static_scales_cover_what_the_finished_model_sees(uneven, rows, out):
    """Channel factors divide inputs and values after their peaks have been taken."""
    quantkit.quantize(uneven, out, scheme="nvfp4", kv_cache="fp8", dataset=rows)
    model, stored, peaks = reader.load_decoded(out), tiny.tensors(out), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(
                lambda _, x, y, name=name: peaks.update({name: (x[0].abs().max(), y.abs().max())})
            )
    reader.logits(model, tiny.read_rows(rows))
    for name, (inputs, outputs) in peaks.items():
        assert 0.48 < inputs * stored[f"{name}.input_global_scale"] / (448 * 6) < 1.02
        if name.endswith("v_proj"):
            assert 0.97 < outputs / stored[name.replace("v_proj", "v_scale")] / 448 < 1.02


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-tensor"])
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_fused_linears_share_their_scales_and_an_idle_expert_has_finite_ones(tmp_path, out, rows, scheme, method):
    def skew(tensors):
        for name in (name for name in tensors if name.endswith(("q_proj.weight", "gate_proj.weight"))):
            tensors[name] *= 10
        tensors["model.layers.0.mlp.experts.1.up_proj.weight"].zero_()

    tiny.edit_tensors(source := shrink.save(tmp_path / "source", "qwen3_moe"), skew)
    quantkit.quantize(source, out, scheme=scheme, activations="static", method=method, dataset=rows)
    stored = tiny.tensors(out)
    scalars = {name: tensor for name, tensor in stored.items() if name.endswith("_scale") and tensor.numel() == 1}
    assert len(scalars) == 2 * sum(name.endswith(".weight_scale") for name in stored)
    for name, scale in scalars.items():
        first = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        assert 0 < scale < float("inf") and scale == scalars[first]


@pytest.mark.parametrize("scheme", ["fp8a16", "fp8-block-a16", "mxfp8a16", "mxfp4a16", "nvfp4a16"])
@pytest.mark.parametrize(("kind", "settings"), [("qwen3_moe", {}), ("gpt_oss", {"method": "awq"})])
def test_experts(tmp_path, out, rows, scheme, kind, settings):
    source = shrink.save(tmp_path / "source", kind)
    report = quantkit.quantize(source, out, scheme=scheme, dataset=rows, **settings)
    assert agree(out, source, rows, reader.load_decoded) < {4: 0.3, 8: 0.08}[report["recipe"]["bits"]]
    if report["engines"]["transformers"]["loads"]:
        agree(out, source, rows)
    else:
        with pytest.raises(OSError):
            reader.load(out)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "nvfp4"])
def test_experts_with_rounded_inputs(tmp_path, out, rows, scheme):
    source = shrink.save(tmp_path / "source", "qwen3_moe")
    quantkit.quantize(source, plain := out.with_name("plain"), scheme=scheme, method="rtn", dataset=rows)
    quantkit.quantize(source, out, scheme=scheme, dataset=rows, effort="best")
    quantkit.convert(out, dense := out.with_name("dense"), format="dense")
    scores = [quantkit.evaluate(folder, source, dataset=rows)["kl"] for folder in (dense, out, plain)]
    assert scores == sorted(scores)


def test_ragged_blocks(tmp_path, out):
    source = tiny.save(tmp_path / "source", "llama", hidden_size=320, intermediate_size=192)
    report = quantkit.quantize(source, out, method="fp8", scheme="fp8-block", activations="none")
    name, stored = "model.layers.0.mlp.up_proj.weight", tiny.tensors(out)
    assert stored[name].shape == (192, 320) and stored[f"{name}_scale"].shape == (2, 3) and report["data"] is None
    original = tiny.tensors(source)[name].float()
    assert stored[f"{name}_scale"][1, 2].item() == pytest.approx(
        original[128:, 256:].abs().max().item() / 448, rel=0.01
    )
    theirs = reader.load_decoded(out).get_parameter(name)
    torch.testing.assert_close(decoded(out)[name], theirs, rtol=2**-8, atol=0)
    assert ((theirs - original).abs() <= original.abs() / 15 + 1e-6).all()
    verdict = quantkit.quantize(source, out, method="fp8", format="fp8", force=True)["engines"]["transformers"]
    assert "ragged" in verdict["reason"]
    with pytest.raises((OSError, RuntimeError, ValueError)):
        reader.load(out, quantization_config=FineGrainedFP8Config(dequantize=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "settings", [*({"scheme": scheme} for scheme in FLOATS), {"format": "gptq"}, {"format": "awq"}], ids=str
)
def test_zero_tiny_and_huge_blocks(tmp_path, out, rows, settings, dtype):
    name = "model.layers.1.mlp.up_proj.weight"

    def spoil(tensors):
        tensors[name][:128], tensors[name][128:160] = 0, tensors[name][128:160] * 1e-7
        tensors["model.layers.1.self_attn.o_proj.weight"].zero_()
        tensors["model.layers.1.mlp.down_proj.weight"][3, 3] = 6e4

    tiny.edit_tensors(source := tiny.save(tmp_path / "source", "llama", dtype), spoil)
    for method in ("rtn", "gptq"):
        quantkit.quantize(source, out, method=method, dataset=rows, force=True, **settings)
        for key, scales in tiny.tensors(out).items():
            assert "scale" not in key or (scales.float().isfinite().all() and scales.float().ne(0).all()), key
        weights = decoded(out)
        assert not weights[name][:128].any() and weights[name][128:160].abs().max() < 1e-3
        assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "nvfp4", "kv_cache": "fp8", "format": "modelopt"},
        {"method": "fp8", "scheme": "fp8-tensor", "activations": "static"},
        {"method": "fp8", "format": "fp8"},
        {"scheme": "w8a8", "max_memory": 1e-6},
        {"format": "gptq-v2", "symmetric": False, "bits": 3},
    ],
    ids=str,
)
def test_resuming(llama, rows, out, settings):
    quantkit.quantize(llama, whole := out.with_name("whole"), dataset=rows, **settings)
    tiny.crash(layer.Layer, "report", 3, lambda: quantkit.quantize(llama, out, dataset=rows, **settings))
    assert quantkit.quantize(llama, out, dataset=rows, **settings)["resumed_layers"] == 2
    assert tiny.contents(out) == tiny.contents(whole)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheme": "fp4"}, "no scheme 'fp4'.*nvfp4"),
        ({"scheme": "nvfp4", "bits": 8}, "contradicts bits 8"),
        ({"scheme": "nvfp4", "group_size": 32}, "cannot have the group size 32"),
        ({"method": "fp8", "group_size": 128}, "fp8-block has blocks of 128"),
        ({"method": "fp8", "scheme": "w4a16"}, "For w4a16, use rtn"),
        ({"scheme": "w8a8", "symmetric": False}, "always symmetric"),
        ({"scheme": "fp8-block", "activations": "static"}, "are dynamic or none, not static"),
        ({"activations": "dynamic"}, "w8a8 and w4a8"),
        ({"scheme": "nvfp4", "scale_format": "ue8m0"}, "--scale-format is for fp8"),
        ({"kv_cache": "int4"}, "kv_cache cannot be 'int4'"),
        ({"scheme": "nvfp4", "rules": [{"match": "k_proj", "method": "rtn"}]}, "fuse Linears.*k_proj: rtn"),
        ({"scheme": "nvfp4", "format": "awq"}, "awq cannot hold nvfp4.*Use --format compressed-tensors or modelopt."),
        ({"format": "gptq", "symmetric": False}, "compressed-tensors or gptq-v2 or awq"),
        ({"format": "gptq", "bits": 5}, "2, 3, 4 or 8 bits"),
        ({"format": "gptq", "kv_cache": "fp8"}, "cannot hold the scales of a quantized cache"),
        ({"format": "awq", "rules": [{"layers": 0, "group_size": 32}]}, "several schemes.*gptq"),
        ({"format": "fp8", "scheme": "fp8"}, "compressed-tensors or modelopt"),
        ({"format": "mxfp4"}, "only the experts of gpt-oss"),
    ],
    ids=str,
)
def test_what_cannot_be_is_refused_before_any_work(llama, out, settings, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(llama, out, **settings)
    assert not list(out.parent.iterdir())


def test_widths_and_caches_that_do_not_fit(tmp_path, out):
    with pytest.raises(quantkit.QuantkitError, match=r"groups of 32.*down_proj \(208\)"):
        quantkit.quantize(tiny.save(tmp_path / "narrow", "llama", intermediate_size=208), out, scheme="mxfp4")
    with pytest.raises(quantkit.QuantkitError, match="latent vector"):
        quantkit.quantize(shrink.save(tmp_path / "latent", "deepseek_v3"), out, kv_cache="fp8")


def test_an_option_s_scheme_replaces_the_recipe_s(llama, out):
    quantkit.quantize(llama, out, recipe="w4a16-asymmetric", method="rtn", scheme="MXFP4_A16")
    quantkit.quantize(llama, other := out.with_name("other"), recipe=out / "quantkit-recipe.yaml", scheme="w8a8")
    (group,) = json.loads((other / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["strategy"]) == ("channel", "token")
