"""Checkpoints that are quantized already, as sources and as damaged input."""

import json

import pytest
import shrink
import tiny
import torch
from tiny import decoded

import quantkit

UP = "model.layers.1.mlp.up_proj"
SOURCES = {
    "fp8": ({"scheme": "fp8-block", "format": "fp8"}, "weight_scale_inv"),
    "mxfp8": ({"scheme": "mxfp8", "format": "fp8"}, "weight_scale_inv"),
    "mxfp4": ({"scheme": "mxfp4"}, "weight_scale"),
    "nvfp4": ({"scheme": "nvfp4", "kv_cache": "fp8"}, "weight_global_scale"),
    "modelopt": ({"scheme": "nvfp4", "format": "modelopt"}, "weight_scale"),
    "gptq": ({"format": "gptq", "group_size": 32}, "scales"),
    "awq": ({"format": "awq", "group_size": 32}, "qzeros"),
}


@pytest.fixture
def made(llama, rows, tmp_path):
    def make(name):
        quantkit.quantize(llama, tmp_path / name, method="rtn", dataset=rows, **SOURCES[name][0])
        return tmp_path / name

    return make


@pytest.mark.parametrize("name", SOURCES)
def test_a_quantized_source_gives_what_its_dense_form_gives(made, rows, out, name):
    source, settings = made(name), {"dataset": rows, "rules": [{"match": "o_proj", "skip": True}]}
    quantkit.convert(source, dense := out.with_name("dense"), format="dense")
    quantkit.quantize(dense, expected := out.with_name("expected"), **settings)
    report = quantkit.quantize(source, out, **settings)
    card = {"README.md": None}  # it names the source
    assert tiny.contents(out) | card == tiny.contents(expected) | card and "already quantized" in report["notes"][0]
    assert tiny.tensors(out)["model.layers.0.self_attn.o_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", SOURCES)
def test_a_missing_or_misshapen_scale_is_named(made, out, name):
    source, key = made(name), f"{UP}.{SOURCES[name][1]}"
    commands = (quantkit.inspect, quantkit.evaluate, lambda folder: quantkit.quantize(folder, out, method="rtn"))
    for damage, message in (
        (lambda tensors: tensors.update({key: torch.cat([tensors[key]] * 2)}), f"{key} has shape"),
        (lambda tensors: tensors.pop(key), f"lacks {key}"),
    ):
        tiny.edit_tensors(source, damage)
        for command in (*commands, lambda folder: quantkit.convert(folder, out, format="dense")):
            with pytest.raises(quantkit.QuantkitError, match=message):
                command(source)
    assert not list(out.parent.glob("out*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors[f"{UP}.weight_scale_inv"].fill_(torch.nan), f"{UP}.weight_scale_inv holds NaN"),
        (lambda tensors: tensors[f"{UP}.weight"].view(torch.uint8)[5].fill_(255), f"{UP}.weight holds NaN"),
        (lambda tensors: tensors.pop(f"{UP}.weight"), f"lacks {UP}'s codes"),
        (lambda tensors: tensors.update({f"{UP}.pre_quant_scale": torch.ones(128)}), "pre_quant_scale, which"),
    ],
)
def test_other_damage(made, out, damage, message):
    tiny.edit_tensors(source := made("fp8"), damage)
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(source, out, method="rtn")


def test_a_scale_in_another_shard_and_a_block_that_the_class_ignores(made, out):
    source, extra = made("fp8"), "model.layers.4.mlp.up_proj"
    expected, stored = decoded(source)[f"{UP}.weight"].bfloat16(), tiny.tensors(source)
    index = json.loads((source / "model.safetensors.index.json").read_text())
    for file, leaf in (("a.safetensors", "weight"), ("b.safetensors", "weight_scale_inv")):
        tiny.save_file({f"{extra}.{leaf}": stored[f"{UP}.{leaf}"]}, source / file)
        index["weight_map"][f"{extra}.{leaf}"] = file
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert extra in quantkit.quantize(source, out, method="rtn")["unquantized"]
    assert torch.equal(tiny.tensors(out)[f"{extra}.weight"], expected)
    quantkit.convert(source, moved := out.with_name("moved"), format="modelopt")
    assert extra not in (moved / "config.json").read_text() and f"{extra}.weight_scale" in tiny.tensors(moved)


def test_fused_fp8_experts(tmp_path, out):
    source, expected = shrink.save(tmp_path / "source", "qwen3_vl_moe"), {}

    def to_fp8(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            codes = (tensors[name] * 100).to(torch.float8_e4m3fn)
            scales = torch.rand(len(codes), *(-(-size // 32) for size in codes.shape[1:])) / 50
            tensors |= {name: codes, f"{name}_scale_inv": scales}
            expected[name] = codes.float() * torch.kron(scales, torch.ones(32, 32))

    tiny.edit_tensors(source, to_fp8)
    tiny.edit_config(source, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    quantkit.convert(source, dense := tmp_path / "dense", format="dense")
    assert expected and all(torch.equal(tiny.tensors(dense)[name], weight) for name, weight in expected.items())
    assert quantkit.quantize(source, out, method="rtn")["linears"] > 20
    with pytest.raises(quantkit.QuantkitError, match="Only Linears move"):
        quantkit.convert(source, tmp_path / "moved", format="compressed-tensors")


@pytest.mark.parametrize("name", ["gptq", "modelopt"])
def test_a_config_that_is_only_in_its_side_file(made, name):
    source = made(name)
    expected, config = quantkit.inspect(source)["quantization"], json.loads((source / "config.json").read_text())
    del config["quantization_config"]
    (source / "config.json").write_text(json.dumps(config))
    assert quantkit.inspect(source)["quantization"] == expected


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "the layout marlin"),
        ("gptq", {"bits": None}, "codes of None bits"),
        ("gptq", {"group_size": 0}, "malformed|has shape"),
        ("awq", {"version": "gemv"}, "the layout gemv"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "the algorithm W4A8_AWQ"),
        ("mxfp4", {"config_groups": {"a": 1}}, "malformed"),
        ("mxfp4", {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "transforms"),
        ("fp8", {"weight_block_size": [64, 64]}, "weight_scale_inv has shape"),
    ],
)
def test_what_cannot_be_decoded_is_named(made, name, change, message):
    declared = json.loads(((source := made(name)) / "config.json").read_text())["quantization_config"]
    tiny.edit_config(source, quantization_config=declared | change)
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.inspect(source)
