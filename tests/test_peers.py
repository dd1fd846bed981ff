"""On request, GPTQModel, llm-compressor, AutoRound and ModelOpt read what we write, and we read what they write."""

import subprocess
from contextlib import suppress
from pathlib import Path
from statistics import median

import pytest
import reader
import shrink
import sweep_exllama
import tiny
import torch

import quantkit
from quantkit.formats import every_format, gptqmodel
from quantkit.formats.contents import read_contents
from quantkit.formats.exl3 import GPTQMODEL_TYPES
from quantkit.model.checkpoint import open_checkpoint

SCRIPT = Path(__file__).with_name("peer.py")
MIXED = [{"match": "self_attn", "layers": 0, "bits": 8, "group_size": 64}, {"match": "mlp", "layers": 1, "skip": True}]
OURS = [
    *({"format": "gptq", "bits": bits} for bits in (2, 3, 4, 8)),
    *({"format": "gptq-v2", "bits": bits, "symmetric": False} for bits in (2, 3, 4, 8)),
    {"format": "gptq", "group_size": -1},
    {"format": "gptq", "rules": MIXED},
    {"format": "gptq", "rules": [{"match": "down_proj", "skip": True}]},
    {"format": "gptq", "embedding_bits": 8},
    {"format": "gptq-v2", "embedding_bits": 4, "embedding_part": "output", "rules": MIXED},
    {"format": "gptq", "embedding_bits": 3, "embedding_part": "input", "embedding_group_size": 32},
    {"format": "awq"},
    {"format": "awq", "symmetric": False, "method": "awq", "rules": [{"match": "down_proj", "skip": True}]},
    *(
        {"format": "modelopt", "scheme": each}
        for each in ("fp8", "fp8-tensor", "fp8-block", "mxfp8", "nvfp4", "nvfp4a16")
    ),
]


@pytest.fixture
def peer(request):
    if not (python := request.config.getoption("peer_python")):
        pytest.skip("needs --peer-python")

    def run(*arguments):
        done = subprocess.run([python, SCRIPT, *arguments], capture_output=True, text=True, cwd=arguments[1].parent)
        assert done.returncode == 0, done.stderr[-3000:]

    return run


@pytest.fixture
def source(tmp_path):
    return tiny.save(tmp_path / "source", "llama", tokenizer=True, hidden_size=256, head_dim=64, intermediate_size=384)


def distance(first, second):
    return float((first - second).norm() / second.norm())


def test_they_read_ours(peer, source, rows, tmp_path):
    experts, ids = shrink.save(tmp_path / "experts", "qwen3_moe", torch.bfloat16), tiny.read_rows(rows)
    tiny.save_tokenizer(experts)
    jobs = [*((source, settings) for settings in OURS), (experts, {"format": "gptq"}), (experts, {"format": "awq"})]
    folders = [tmp_path / f"ours-{number}" for number in range(len(jobs))]
    for folder, (model, settings) in zip(folders, jobs, strict=True):
        quantkit.quantize(model, folder, dataset=rows, **settings)
    torch.save(ids, tmp_path / "ids")
    peer("read", tmp_path / "ids", *folders)
    for folder, (model, settings) in zip(folders, jobs, strict=True):
        quantkit.convert(folder, dense := tmp_path / "dense", format="dense", force=True)
        ours, theirs = tiny.their_logits(dense, ids), torch.load(f"{folder}.logits")
        assert reader.divergence(theirs, ours).median() < (1e-3 if model is experts else 2e-4), settings  # bfloat16


def test_we_read_theirs(peer, source, rows, tmp_path):
    peer("write", source, tmp_path)
    assert len(paths := list(tmp_path.glob("*.weights"))) > 20
    moves = 0
    for path in paths:
        ours = tiny.decoded(folder := path.with_suffix(""))
        for name, theirs in torch.load(path).items():
            assert distance(ours[name], theirs) < 2**-8, (folder.name, name)  # they decode to bfloat16
        for format in ("dense", *every_format()):
            with suppress(quantkit.QuantkitError):
                quantkit.convert(folder, moved := tmp_path / "moved", format=format, force=True)
                for name, weight in tiny.decoded(moved).items():
                    assert distance(weight.float(), ours[name].float()) < (2**-8 if format == "dense" else 1e-7)
                moves += 1
        assert quantkit.inspect(folder)["quantization"]
        model, coded = (
            quantkit.load(folder, device="cpu", dtype="float32"),
            read_contents(open_checkpoint(folder)).grids,
        )
        for name, theirs in torch.load(path).items():
            module = model.get_submodule(key := name.removesuffix(".weight"))
            assert hasattr(module, "packed") == (key in coded), (folder.name, name)
            assert distance(module.weight.clone(), theirs) < 2**-8, (folder.name, name)
        quantkit.requantize_embeddings(folder, again := tmp_path / f"{folder.name}-tables", dataset=rows, part="output")
        for name, weight in tiny.decoded(again).items():
            assert distance(weight.float(), ours[name].float()) <= 0.02 * name.startswith("lm_head"), (again, name)
        if folder.name.startswith("llmcompressor"):  # transformers rounds their activations too
            tiny.agree(folder, source, rows)
            tiny.agree(again, source, rows)
        else:
            assert quantkit.evaluate(folder, source, dataset=rows)["kl"] < 1
    assert moves > 2 * len(paths)
    torch.save(ids := tiny.read_rows(rows), tmp_path / "ids")
    peer("read", tmp_path / "ids", *(folders := [tmp_path / f"gptqmodel-{name}-tables" for name in ("4", "mixed")]))
    for folder in folders:
        quantkit.convert(folder, dense := tmp_path / "dense", format="dense", force=True)
        assert reader.divergence(torch.load(f"{folder}.logits"), tiny.their_logits(dense, ids)).median() < 2e-4


def test_gptqmodel_refuses_a_table_that_only_quantkit_reads(peer, tmp_path, out):
    source = tiny.save(tmp_path / "source", "llama", tokenizer=True, tie_word_embeddings=True)
    quantkit.quantize(source, out, method="rtn", format="gptq", embedding_bits=8)
    with pytest.raises(AssertionError, match="would-load-this-table-wrongly"):
        peer("open", out)


def test_gptqmodel_decodes_our_trellises(peer, tmp_path):
    """Random codes reach more of a codebook than fitted ones."""
    source = tiny.save(tmp_path / "source", "llama", num_hidden_layers=1, intermediate_size=160, vocab_size=600)
    jobs = {tmp_path / f"{name}-{bits}": (name, bits) for name in ("mul1", "mcg", "3inst") for bits in range(1, 9)}
    for folder, (codebook, bits) in jobs.items():
        sweep_exllama.quantize(source, folder, codebook=codebook, bits=bits, head_bits=9 - bits)
    peer("decode", *jobs)
    for folder in jobs:
        ours, theirs = tiny.decoded(folder), torch.load(f"{folder}.weights")
        assert len(theirs) == 8 and "lm_head.weight" in theirs
        for name, weight in theirs.items():
            rows, columns = ours[name].shape
            assert not weight[rows:].any() and not weight[:, columns:].any()
            # It does not round the codebook's values to float16.
            assert distance(weight[:rows, :columns], ours[name]) < 2**-11, (folder.name, name)


def test_gptqmodel_runs_our_trellises(peer, rows, tmp_path):
    tied = {"tie_word_embeddings": True}
    jobs = {tmp_path / kind: (kind, {}, {}) for kind in GPTQMODEL_TYPES} | {
        tmp_path / "skipped": ("llama", {}, {"rules": [{"match": "mlp", "layers": 1, "skip": True}]}),
        tmp_path / "untied": ("qwen2", tied, {"codebook": "mcg", "bits": 2}),
        tmp_path / "tied": ("qwen2", tied, {"codebook": "3inst", "head_bits": 16}),
    }
    for folder, (kind, changes, settings) in jobs.items():
        source = shrink.save(tmp_path / f"{folder.name}-source", kind, torch.bfloat16, num_key_value_heads=4, **changes)
        tiny.save_tokenizer(source)
        sweep_exllama.quantize(source, folder, **settings)
    torch.save(ids := tiny.read_rows(rows)[:1], tmp_path / "ids")  # larger products it may compute in bfloat16
    peer("read", tmp_path / "ids", *jobs)
    for folder in jobs:
        ours, theirs = quantkit.load(folder, device="cpu", dtype="float32")(ids).logits, torch.load(f"{folder}.logits")
        by_token = (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)
        assert by_token.median() < 3e-3, folder.name  # the median, since a few tokens change their experts


@pytest.mark.parametrize("settings", [{"format": "qqq"}, {"method": "paroquant"}], ids=["qqq", "paroquant"])
def test_gptqmodel_gives_our_logits(settings, peer, source, rows, tmp_path):
    variants = [{}, {"group_size": -1 if "format" in settings else 32}, {"rules": [MIXED[1]]}]
    jobs = {tmp_path / f"llama-{number}": (source, each) for number, each in enumerate(variants)}
    for kind in gptqmodel.CHECKED:
        tiny.save_tokenizer(
            model := shrink.save(tmp_path / f"{kind}-source", kind, torch.float16, num_key_value_heads=4)
        )
        jobs[tmp_path / kind] = (
            model,
            {"method": "rtn", "group_size": -1} if "format" in settings else {"effort": "fast"},
        )
    for folder, (model, own) in jobs.items():
        assert quantkit.quantize(model, folder, dataset=rows, **settings | own)["engines"]["gptqmodel"]["loads"], folder
    torch.save(ids := tiny.read_rows(rows)[:2], tmp_path / "ids")
    peer("read", tmp_path / "ids", *jobs)
    misses = {}
    for folder in jobs:
        ours, theirs = quantkit.load(folder, device="cpu", dtype="float32")(ids).logits, torch.load(f"{folder}.logits")
        misses[folder.name] = float(((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median())
    # ParoQuant runs in float16. In QQQ, one input that rounds the other way changes the rounding of all that follow.
    assert max(misses.values()) < 0.02, misses
    assert median(misses.values()) < (1e-5 if "format" in settings else 4e-3), misses

    phi3 = tiny.save(tmp_path / "phi3", "phi3", tokenizer=True)
    quantkit.quantize(phi3, stopped := tmp_path / "stopped", dataset=rows, **settings | variants[1])
    with pytest.raises(AssertionError, match=gptqmodel.STOP):
        peer("open", stopped)


@pytest.mark.parametrize("kind", ["phi3", "mixtral"])
def test_gptqmodel_stops_where_it_would_not_find_our_trellises(kind, peer, tmp_path, out):
    sweep_exllama.quantize(tiny.save(tmp_path / "source", kind, tokenizer=True), out)
    with pytest.raises(AssertionError, match="Unknown quantization format"):
        peer("open", out)
