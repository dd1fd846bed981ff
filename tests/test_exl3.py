"""--method exl3, judged by transformers after a decoder that shares no code with ours."""

import json
import shutil

import numpy as np
import pytest
import reader
import tiny
import torch
from torch.nn.functional import pad
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError, rings
from quantkit.cli import app
from quantkit.grids import Grid
from quantkit.kernels import trellis
from quantkit.loopers.work import Work
from quantkit.processors import Problem
from quantkit.processors.exl3 import exl3
from quantkit.processors.gptq import gptq
from quantkit.processors.statistics import energy

ON_GPU = torch.cuda.is_available()
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MODELS = {
    "llama": ({}, {"codebook": "3inst", "bits": 1, "effort": "best", "head_bits": 16}),
    "qwen2": ({"tie_word_embeddings": True, "hidden_size": 96, "intermediate_size": 160}, {"codebook": "mcg"}),
    "qwen3_moe": (EXPERTS, {"bits": 5, "effort": "fast", "rules": [{"match": "k_proj", "bits": 8}]}),
}


@pytest.fixture
def quick(monkeypatch):
    """Without a GPU, any closed ring that depends on its tile stands for the search."""

    def search(tiles, bits, _):
        return rings.states(rings.pack((tiles * 99).int().byte() & (1 << bits) - 1, bits))

    if not ON_GPU:
        monkeypatch.setattr(trellis, "search", search)


def decode(own):
    """A Linear's padded weight, bit by bit."""
    words = own["trellis"].numpy().view("<u4")
    (down, across, _), bits = words.shape, words.shape[2] // 8
    ring = np.unpackbits(words.astype(">u4").view(np.uint8), axis=2)
    states = sum(np.roll(ring, back, 2)[..., bits - 1 :: bits].astype(np.uint32) << back for back in range(16))
    if "mul1" in own:
        step, bias = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(float)
        values = (np.ascontiguousarray(states * np.uint32(0x83DCD12D))[..., None].view(np.uint8).sum(3) + 1024) * step
        values += bias
    else:
        x = states * np.uint32(0xCBAC1FED) if "mcg" in own else states * np.uint32(89226354) + np.uint32(64248484)
        values = np.ascontiguousarray(x & 0x8FFF8FFF ^ 0x3B603B60)[..., None].view(np.float16).astype(float).sum(3)
    q = np.empty((down, 16, across, 16))
    for t, j in (divmod(i, 8) for i in range(256)):
        q[:, 2 * (t % 4) + j % 2 + 8 * (j // 2 % 2), :, t // 4 + 8 * (j // 4)] = values[..., 8 * t + j].astype("f2")
    block = np.array([[(-1) ** (p & r).bit_count() for p in range(128)] for r in range(128)]) / 128**0.5
    left, right = (np.kron(np.eye(count // 8), block) for count in (down, across))
    return torch.tensor(left @ q.reshape(16 * down, -1) @ right * own["svh"].numpy()).T * own["suh"]


def their_logits(folder, source, ids, scratch):
    shapes = {name: tensor.shape for name, tensor in tiny.tensors(source).items()}
    shapes.setdefault("lm_head.weight", shapes["model.embed_tokens.weight"])

    def change(tensors):
        for module in [name.removesuffix(".trellis") for name in tensors if name.endswith(".trellis")]:
            leaves = (leaf for leaf in ("trellis", "suh", "svh", "mcg", "mul1") if f"{module}.{leaf}" in tensors)
            tensors[f"{module}.weight"] = decode({leaf: tensors.pop(f"{module}.{leaf}") for leaf in leaves})
        tensors |= {name: tensors[name][tuple(map(slice, shapes[name]))].float().contiguous() for name in tensors}

    tiny.edit_tensors(shutil.copytree(folder, scratch), change)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"], config["transformers_weights"]
    (scratch / "config.json").write_text(json.dumps(config))
    return tiny.their_logits(scratch, ids)


def test_a_trellis_is_closer_than_integers(rows, out, tmp_path):
    source = tiny.save(tmp_path / "model", "llama", num_hidden_layers=1, intermediate_size=128, num_key_value_heads=4)
    words = ["quantize", source, "-o", out, "--method", "exl3", "--bits", 3, "--head-bits", 16, "--dataset", rows]
    result = CliRunner().invoke(app, [*map(str, words)])
    assert result.exit_code == 0 and "a trellis of 3 bits" in result.stderr
    assert ("This run will take about" in result.stderr.partition("Layer 1")[0]) != ON_GPU
    quantkit.quantize(source, tmp_path / "int", bits=3, group_size=64, dataset=rows)
    ids = tiny.read_rows(tiny.write_rows(tmp_path / "unseen.jsonl", [64] * 8, seed=1))
    kl = reader.divergence(their_logits(out, source, ids, tmp_path / "dense"), tiny.their_logits(source, ids)).mean()
    assert kl < 0.8 * tiny.their_kl(tmp_path / "int", source, ids)


def test_loud_and_dead_channels_do_no_harm():
    torch.manual_seed(0)
    weight, x = torch.randn(1, 128, 200) * torch.randn(128, 1).exp(), torch.randn(900, 40) @ torch.randn(40, 200)
    x += torch.randn(900, 200)
    x[:, 3] *= 300
    weight[..., 150] *= 30
    x[:, 7], weight[..., 9], weight[:, 5] = 0, 0, 0
    device = "cuda" if ON_GPU else "cpu"
    weight, hessian = weight.to(device), (x.T @ x)[None].to(device)
    ours = exl3(Problem(weight, hessian, Grid(3, None, codebook="mul1"), 1e-5), "fast", 0).weight()
    integers = gptq(Problem(weight, hessian, Grid(3, 50), 1e-5), "fast").weight()
    assert energy(ours - weight, hessian).sum() < 0.6 * energy(integers - weight, hessian).sum()
    assert not ours[:, 5].any()


@pytest.mark.parametrize("kind", MODELS)
def test_every_command_reads_what_the_format_says(quick, kind, rows, out, tmp_path):
    source, ids = tiny.save(tmp_path / "model", kind, **MODELS[kind][0]), tiny.read_rows(rows)
    report = quantkit.quantize(source, out, method="exl3", dataset=rows, **MODELS[kind][1])
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    theirs = their_logits(out, source, ids, tmp_path / "theirs")
    kl = float(reader.divergence(theirs, tiny.their_logits(source, ids)).mean())
    assert quantkit.evaluate(out, source, dataset=rows)["kl"] == pytest.approx(kl, rel=0.03)
    model = quantkit.load(out, dtype=torch.float32)
    quantkit.convert(out, tmp_path / "dense", format="dense")
    for logits in (reader.logits(model, ids.to(model.device)).cpu(), tiny.their_logits(tmp_path / "dense", ids)):
        assert (logits - theirs).norm() < 0.03 * theirs.norm()
    assert quantkit.inspect(out)["quantization"]["scheme"] == "exl3"
    with pytest.raises(OSError, match="would-load-this-model-wrongly"):
        reader.from_pretrained(out)


def test_a_resumed_run_gives_the_same_bytes(quick, llama, rows, out, tmp_path):
    quantkit.quantize(llama, tmp_path / "whole", method="exl3", dataset=rows)
    for call in (3, 3):  # in a layer, then in the head
        tiny.crash(Work, "commit_layer", call, lambda: quantkit.quantize(llama, out, method="exl3", dataset=rows))
    assert quantkit.quantize(llama, out, method="exl3", dataset=rows)["resumed_layers"] == 4
    assert tiny.contents(out) == tiny.contents(tmp_path / "whole")


def test_a_target_counts_padding_and_the_head(quick, rows, out, tmp_path):
    source = tiny.save(tmp_path / "model", "qwen2", **MODELS["qwen2"][0])
    report = quantkit.quantize(source, out, method="exl3", dataset=rows, target_size="0.48MB", effort="fast")
    assert 0.42e6 < sum(path.stat().st_size for path in out.iterdir()) <= 0.48e6
    assert len(report["schemes"]) > 1 and report["tables"][0]["bits"] == 6
    quantkit.quantize(source, tmp_path / "again", recipe=out / "quantkit-recipe.yaml", dataset=rows)
    assert tiny.contents(tmp_path / "again") == tiny.contents(out)
    integers = quantkit.quantize(source, tmp_path / "int", dataset=rows, target_bits=4, effort="fast")
    ours, theirs = (sum(each["target"]["sensitivity"].values()) for each in (report, integers))
    assert 0.1 * theirs < ours < theirs


def test_a_dense_head_may_be_padded(quick, rows, out, tmp_path):
    source = tiny.save(tmp_path / "model", "llama", hidden_size=96, vocab_size=600, num_hidden_layers=1)
    quantkit.quantize(source, out, method="exl3", dataset=rows, head_bits=16, effort="fast")
    before = quantkit.evaluate(out, source, dataset=rows)["kl"]
    tiny.edit_tensors(out, lambda all: all.update({"lm_head.weight": pad(all["lm_head.weight"], (0, 32, 0, 40))}))
    assert quantkit.evaluate(out, source, dataset=rows)["kl"] == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exl3", "group_size": 64}, "group size"),
        ({"method": "exl3", "symmetric": False}, "symmetric"),
        ({"method": "exl3", "format": "gptq"}, "Use --format exl3"),
        ({"method": "exl3", "engine": "vllm"}, "no reader"),
        ({"method": "exl3", "kv_cache": "fp8"}, "cache"),
        ({"method": "exl3", "head_bits": 9}, "head_bits"),
        ({"method": "gptq", "format": "exl3"}, "cannot make exl3"),
        ({"codebook": "mcg"}, "for --method exl3"),
        ({"engine": "exllamav3"}, "only what --method exl3 makes"),
        ({"bits": 1}, "exl3"),
    ],
)
def test_what_does_not_go_together_is_refused(llama, rows, out, options, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(llama, out, dataset=rows, **options)
