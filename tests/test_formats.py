"""Containers: their bytes, reading them back, and moving between them."""

import json
import random

import pytest
import reader
import shrink
import tiny
import torch
from sweep import WIDE_HEADS
from tiny import agree, decoded
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import quantkit
from quantkit.formats import every_format
from quantkit.formats.codec import Linear
from quantkit.grids import Grid
from quantkit.loopers import work
from quantkit.processors.rtn import rtn
from quantkit.schemes import SCHEMES, named

UP = "model.layers.1.mlp.up_proj"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def same_weights(first, second):
    ours, theirs = decoded(first), decoded(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("seed", range(4))
def test_every_format_round_trips_every_grid_that_it_takes(seed):
    chance, tried = random.Random(seed), set()
    torch.manual_seed(seed)
    grids = [named(scheme, activations) for scheme, (_, inputs) in SCHEMES.items() if scheme for activations in inputs]
    grids = [grid for grid in grids if not grid.codebook]  # which cannot be rounded to: see test_exl3.py
    for bits in range(2, 9):
        grids += [Grid(bits, chance.choice([None, 32, 64]), symmetric, True) for symmetric in (True, False)]
    for format, grid in ((format, grid) for format in every_format().values() for grid in grids if format.takes(grid)):
        grid = format.fitted(grid)
        high, wide = format.multiples(grid)
        wide = max(wide, grid.group_size or 1) if grid.block_rows == 1 else wide
        shape = high * chance.randint(1, 300 // high), wide * chance.randint(1, 400 // wide)
        weight = torch.randn(1, *shape) * torch.randn(shape[0], 1).mul(2).exp() * 10.0 ** chance.randint(-4, 0)
        weight[0, chance.randrange(shape[0])] = 0
        linear = Linear(rtn(weight, grid)[0], torch.rand(()) if grid.has_static_inputs else None)
        codec = format.codec(grid)
        tensors = codec.encode(linear)
        layout = {leaf: (entry.shape, entry.dtype) for leaf, entry in codec.layout(shape).items()}
        assert {leaf: (tensor.shape, tensor.dtype) for leaf, tensor in tensors.items()} == layout
        back = codec.decode({leaf: tensor.contiguous() for leaf, tensor in tensors.items()}, shape)
        assert torch.equal(back.dequantize(), linear.dequantize()), (format.name, grid)
        if grid.has_static_inputs:
            assert float(back.input_scale) == pytest.approx(float(linear.input_scale), rel=1e-6)
        tried.add(format.name)
    assert tried == every_format().keys() - {"exl3", "paroquant"}


def fields(words, bits):
    """Each row's stream of bits, lowest first, cut into numbers."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(1)
    return (stream.unflatten(1, (-1, bits)) << torch.arange(bits)).sum(2)


@pytest.mark.parametrize(
    ("format", "bits", "symmetric"),
    [*(("gptq", bits, True) for bits in (2, 3, 4, 8)), ("gptq-v2", 3, False), ("gptq-v2", 4, False), ("awq", 4, False)],
)
def test_the_bytes_of_gptq_and_awq(own_llama, out, format, bits, symmetric):
    def one_sided(tensors):
        weight = tensors[f"{UP}.weight"]
        weight[0], weight[1] = weight[0].abs(), -weight[1].abs()

    tiny.edit_tensors(own_llama, one_sided)
    quantkit.quantize(own_llama, out, method="rtn", format=format, bits=bits, symmetric=symmetric, group_size=32)
    stored = tiny.tensors(out)
    words, zeros, scales = (stored[f"{UP}.{leaf}"] for leaf in ("qweight", "qzeros", "scales"))
    if format == "awq":
        order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort()
        codes, zeros = (fields(each, 4).unflatten(1, (-1, 8))[..., order].flatten(1) for each in (words, zeros))
    else:
        codes, zeros = fields(words.T, bits).T, fields(zeros, bits) + (format == "gptq")
    assert scales.dtype == torch.float16 and zeros.min() == (2 ** (bits - 1) if symmetric else 0)
    steps = scales.float().repeat_interleave(32, 0)
    weight = (steps * (codes - zeros.repeat_interleave(32, 0))).T
    assert torch.equal(weight, decoded(out)[f"{UP}.weight"])
    assert ((weight - tiny.tensors(own_llama)[f"{UP}.weight"]).abs() <= 1.01 * steps.T.abs()).all()


def test_shuffled_groups_are_read_and_move_only_between_gptq_versions(llama, out):
    quantkit.quantize(llama, out, method="rtn", format="gptq", bits=8, group_size=32)
    order, expected = torch.randperm(128, generator=torch.Generator().manual_seed(0)), decoded(out)[f"{UP}.weight"]

    def shuffle(tensors):
        columns = tensors[f"{UP}.qweight"].T.contiguous().view(torch.uint8)[:, order]
        tensors[f"{UP}.qweight"] = columns.view(torch.int32).T.contiguous()
        tensors[f"{UP}.g_idx"] = tensors[f"{UP}.g_idx"][order]

    tiny.edit_tensors(out, shuffle)
    assert torch.equal(decoded(out)[f"{UP}.weight"], expected[:, order])
    with pytest.raises(quantkit.QuantkitError, match="cannot hold shuffled groups.*gptq or gptq-v2 or dense"):
        quantkit.convert(out, out.with_name("refused"), format="compressed-tensors")
    report = quantkit.convert(out, moved := out.with_name("moved"), format="gptq_v2")
    assert same_weights(moved, out) and config_of(moved)["quantization_config"]["desc_act"]
    assert report["engines"]["vllm"]["loads"] is False
    tiny.edit_tensors(out, lambda tensors: tensors[f"{UP}.g_idx"].add_(1))
    with pytest.raises(quantkit.QuantkitError, match=f"{UP}.g_idx names groups outside"):
        decoded(out)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"scale_format": "ue8m0", "method": "gptq"}),
        ("llama", {"scheme": "fp8-tensor"}),
        ("llama", {"scheme": "mxfp8"}),
        ("qwen3_moe", {}),
    ],
    ids=str,
)
def test_transformers_reads_the_fp8_format(tmp_path, out, rows, kind, settings):
    source = shrink.save(tmp_path / "source", kind)
    report = quantkit.quantize(source, out, format="fp8", dataset=rows, **{"method": "fp8"} | settings)
    assert report["engines"]["transformers"]["loads"]
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    ids, theirs = tiny.read_rows(rows), reader.load(out, quantization_config=FineGrainedFP8Config(dequantize=True))
    torch.testing.assert_close(reader.logits(theirs, ids), tiny.their_logits(dense, ids))
    assert 0 < tiny.their_kl(dense, source, ids) < quantkit.evaluate(out, source, dataset=rows)["kl"] < 0.1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="transformers quantizes to FP8 only on a GPU")
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_what_transformers_quantizes_decodes_to_its_own_weights(tmp_path, out, kind):
    source = shrink.save(tmp_path / "source", kind, torch.bfloat16, **WIDE_HEADS)
    options = {"quantization_config": FineGrainedFP8Config(), "device_map": "cuda"}
    AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(out)
    assert quantkit.inspect(out)["quantization"]["scheme"] == "fp8-block"
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    theirs = reader.load(out, quantization_config=FineGrainedFP8Config(dequantize=True))
    for name, weight in reader.load(dense).named_parameters():
        assert torch.equal(weight, theirs.get_parameter(name).bfloat16().float()), name


def test_scales_that_readers_name_differently_follow_the_engine(llama, out):
    settings = {"method": "fp8", "scheme": "fp8-tensor", "format": "fp8", "force": True}
    assert "--engine vllm" in quantkit.quantize(llama, out, **settings)["engines"]["vllm"]["reason"]
    verdicts = quantkit.quantize(llama, out, engine="vllm", **settings)["engines"]
    assert f"{UP}.weight_scale" in tiny.tensors(out) and verdicts["transformers"]["loads"] is False
    assert quantkit.inspect(out)["engines"] == verdicts
    with pytest.raises(OSError):
        reader.load(out)


def test_gpt_oss_in_its_own_format(tmp_path, out, rows):
    source = shrink.save(tmp_path / "source", "gpt_oss", torch.bfloat16)
    report = quantkit.quantize(source, out, format="mxfp4", dataset=rows)
    assert all(".experts." in module["name"] for module in report["modules"])
    assert config_of(out)["architectures"] == ["GptOssForCausalLM"]
    agree(out, source, rows, lambda folder: reader.load(folder, quantization_config=Mxfp4Config(dequantize=True)))
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    assert tiny.tensors(dense).keys() == tiny.tensors(source).keys()
    agree(out, source, rows, lambda _: reader.load(dense))
    quantkit.convert(out, moved := tmp_path / "moved", format="compressed-tensors")
    quantkit.convert(moved, back := tmp_path / "back", format="mxfp4")
    before, after = tiny.tensors(out), tiny.tensors(back)
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert config_of(back) == config_of(out)
    quantkit.quantize(out, again := tmp_path / "again", format="mxfp4", method="rtn")
    assert same_weights(again, out)
    tiny.edit_tensors(out, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(quantkit.QuantkitError, match="lacks model.layers.1.mlp.experts.down_proj_scales"):
        quantkit.inspect(out)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("settings", "formats"),
    [
        ({}, ["awq", "gptq", "gptq-v2"]),
        ({"symmetric": False}, ["gptq-v2", "awq"]),
        ({"bits": 3, "rules": [{"match": "self_attn", "bits": 8}, {"match": "o_proj", "skip": True}]}, ["gptq"]),
        ({"scheme": "fp8-block", "kv_cache": "fp8"}, ["modelopt", "fp8"]),
        ({"scheme": "fp8-tensor", "activations": "static"}, ["fp8", "modelopt"]),
        ({"scheme": "mxfp8"}, ["fp8", "modelopt"]),
        ({"scheme": "nvfp4", "kv_cache": "fp8"}, ["modelopt"]),
    ],
    ids=str,
)
def test_a_tour_of_the_formats_changes_nothing(tmp_path, out, rows, kind, settings, formats):
    source = shrink.save(tmp_path / "source", kind, torch.bfloat16)
    quantkit.quantize(source, out, method="rtn", dataset=rows, **settings)
    score, last = quantkit.evaluate(out, dataset=rows)["perplexity"], out
    for format in (*formats, "compressed-tensors"):
        report = quantkit.convert(last, last := tmp_path / format, format=format)
        assert same_weights(last, out) and quantkit.evaluate(last, dataset=rows)["perplexity"] == score
        assert report["output_bytes"] == sum(tensor.nbytes for tensor in tiny.tensors(last).values())
        assert (last / "hf_quant_config.json").exists() == (format == "modelopt")
        assert (last / "quantize_config.json").exists() == format.startswith("gptq")
    assert config_of(last) == config_of(out) and tiny.tensors(last).keys() == tiny.tensors(out).keys()


def test_a_move_that_would_round_is_refused(own_llama, out):
    def move(format, message):
        with pytest.raises(quantkit.QuantkitError, match=message):
            quantkit.convert(out, out.with_name("moved"), format=format)
        assert not list(out.parent.glob("moved*"))

    tiny.edit_tensors(own_llama, lambda tensors: tensors[f"{UP}.weight"][:8].zero_())
    quantkit.quantize(own_llama, out, method="rtn")
    move("fp8", "cannot hold 4 bits.*gptq or gptq-v2 or awq or dense")
    move("marlin", "format cannot be 'marlin'")
    move("gguf", "Only `quantize` writes GGUF")
    quantkit.convert(out, zeros := out.with_name("zeros"), format="gptq")
    assert same_weights(zeros, out)
    tiny.edit_tensors(out, lambda tensors: tensors[f"{UP}.weight_scale"][9].mul_(2**-14))
    move("gptq", f"float16 scales, which would round those of {UP}")
    with pytest.raises(quantkit.QuantkitError, match="is not quantized"):
        quantkit.convert(own_llama, out.with_name("moved"), format="dense")


@pytest.mark.parametrize("kind", ["granitemoe", "llama4", "qwen3_vl_moe", "qwen3_moe"])
def test_dense_experts_are_stored_as_transformers_stores_them(tmp_path, out, rows, kind):
    source = shrink.save(tmp_path / "source", kind)
    quantkit.quantize(source, out, method="rtn")
    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    assert tiny.tensors(dense).keys() == tiny.tensors(source).keys() and config_of(dense) == config_of(source)
    agree(out, source, rows, lambda _: reader.load(dense), tolerance=1e-3)


def test_a_conversion_resumes(llama, out, monkeypatch):
    monkeypatch.setattr("quantkit.conversion.SHARD_BYTES", 1)
    quantkit.quantize(llama, source := out.with_name("source"), method="rtn")
    quantkit.convert(source, whole := out.with_name("whole"), format="awq")
    tiny.crash(work.Work, "commit_layer", 4, lambda: quantkit.convert(source, out, format="awq"))
    with pytest.raises(quantkit.QuantkitError, match="format was awq and is now gptq"):
        quantkit.convert(source, out, format="gptq")
    assert quantkit.convert(source, out, format="awq")["resumed_layers"] == 3
    assert tiny.contents(out) == tiny.contents(whole)
