"""What reaches the output folder, and the bad input that is refused before any layer."""

import json
import os
import shutil

import pytest
import tiny
import torch

import quantkit
from quantkit.loopers.layer import Layer


@pytest.fixture
def refused(monkeypatch, tmp_path):
    """Expect an error before the first layer, with every file as it was."""

    def check(message, model, output, **settings):
        before = tiny.contents(tmp_path), set(tmp_path.rglob("*"))
        with monkeypatch.context() as patch, pytest.raises(quantkit.QuantkitError, match=message):
            patch.setattr(Layer, "__init__", lambda *_: pytest.fail("a layer was started"))
            quantkit.quantize(model, output, **settings)
        assert (tiny.contents(tmp_path), set(tmp_path.rglob("*"))) == before

    return check


def test_every_other_tensor_and_file_is_carried_over(own_llama, rows, out):
    extra = {
        "mtp.fc.weight": torch.randn(8, 16),
        "model.layers.4.mlp.up_proj.weight": torch.randn(8, 16).half(),
        "steps": torch.tensor(7),
    }
    tiny.edit_tensors(own_llama, lambda tensors: tensors.update(extra))
    tiny.edit_config(own_llama, rope_theta=500000, unknown={"kept": ["é"]})
    (own_llama / "generation_config.json").write_text('{"temperature": 0.9, "do_sample": false}')
    (own_llama / "templates").mkdir()
    (own_llama / "templates" / "tools.jinja").write_bytes(b"\xff\r\n")
    (own_llama / "pytorch_model.bin").write_bytes(b"the same weights again")
    report = quantkit.quantize(own_llama, out, dataset=rows)

    before, after = tiny.contents(own_llama), tiny.contents(out)
    for name in before.keys() - {"config.json", "model.safetensors", "pytorch_model.bin"}:
        assert after[name] == before[name]
    assert "pytorch_model.bin" not in after and "pytorch_model.bin" in report["notes"][0]
    config = json.loads(after["config.json"])
    patterns = [r"re:(.*\.)?layers\.4(\..*)?$", r"re:(.*\.)?mtp(\..*)?$"]
    assert config.pop("quantization_config")["ignore"] == ["lm_head", "model.layers.4.mlp.up_proj", "mtp.fc", *patterns]
    assert config == json.loads(before["config.json"])

    source, result = tiny.tensors(own_llama), tiny.tensors(out)
    assert all((name in result) != (f"{name}_packed" in result) for name in source)
    for name in [*extra, "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]:
        assert result[name].dtype == source[name].dtype and torch.equal(result[name], source[name])
    assert json.loads(after["model.safetensors.index.json"])["weight_map"].keys() == result.keys()
    assert not any(str(out.parent.parent).encode() in path.read_bytes() for path in out.glob("*.*"))
    assert len({path.stat().st_mode for path in out.glob("*.*")}) == 1


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_the_disk_has_every_shard_before_the_folder_appears(command, llama, out, tmp_path, monkeypatch):
    quantkit.quantize(llama, coded := tmp_path / "coded", method="fp8")
    source, settings = (llama, {"method": "fp8"}) if command == "quantize" else (coded, {"format": "modelopt"})

    def unsynced(folder, **options):
        synced, old = set(), folder.exists() and folder.stat().st_ino

        def fsync(descriptor):
            if old == (folder.exists() and folder.stat().st_ino):
                synced.add(os.fstat(descriptor).st_ino)

        monkeypatch.setattr(os, "fsync", fsync)
        getattr(quantkit, command)(source, folder, **settings, **options)
        return [shard for shard in folder.glob("*.safetensors") if shard.stat().st_ino not in synced]

    assert not unsynced(out)
    assert not unsynced(out, sync=False, force=True)  # the old result must not go first
    assert unsynced(tmp_path / "hasty", sync=False)


def test_a_tied_head_is_not_added(tmp_path, out):
    source = tiny.save(tmp_path / "tied", "llama", tie_word_embeddings=True)
    quantkit.quantize(source, out, method="rtn")
    assert "lm_head.weight" not in tiny.tensors(out)


def test_the_saved_recipe_repeats_the_run(llama, out, tmp_path):
    quantkit.quantize(llama, out, bits=3, symmetric=False, samples=4, seq_len=32, seed=5)
    quantkit.quantize(llama, tmp_path / "again", recipe=out / "quantkit-recipe.yaml")
    assert tiny.contents(tmp_path / "again") == tiny.contents(out)


def test_outputs_that_overlap_the_source(refused, own_llama, tmp_path):
    (tmp_path / "link").symlink_to(own_llama)
    for output in (own_llama, own_llama / "inside", tmp_path / "link", tmp_path / "link" / "inside"):
        refused("source folder or lies inside", own_llama, output, force=True)
    refused("source lies inside", own_llama, tmp_path, force=True)


def test_only_our_own_result_is_replaced_and_only_with_force(refused, llama, out):
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    refused("quantkit did not write it", llama, out, force=True)
    refused("quantkit did not write it", llama, out / "thesis.txt", force=True)
    refused("not a folder", llama, out / "thesis.txt" / "below")
    quantkit.quantize(llama, result := out / "result", method="rtn")
    refused("--force", llama, result)
    (result / "scores.txt").write_text("mine too")
    (result / "model-00009-of-00009.safetensors").write_text("stale")
    report = quantkit.quantize(llama, result, method="rtn", bits=8, force=True)
    assert {path.name for path in result.iterdir()} == {*report["files"], "scores.txt"}


def test_too_little_disk(refused, llama, out, monkeypatch):
    usage = shutil.disk_usage(llama)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused("too little disk space", llama, out, method="rtn")


def test_damaged_sources(refused, own_llama, out):
    last = max(own_llama.glob("*.safetensors"))
    whole = last.read_bytes()
    last.write_bytes(whole[:-1])
    refused(f"{last.name} is truncated", own_llama, out)
    last.unlink()
    refused(f"{last.name} is missing", own_llama, out)
    last.write_bytes(whole)
    index = own_llama / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(last.name, f"../llama/{last.name}"))
    refused("points outside", own_llama, out)
    tiny.edit_tensors(own_llama, lambda _: None)
    tiny.edit_config(own_llama, intermediate_size=512)
    refused("config.json implies", own_llama, out)
    tiny.edit_tensors(own_llama, lambda tensors: tensors.pop("model.layers.3.input_layernorm.weight"))
    refused("lacks model.layers.3.input_layernorm.weight", own_llama, out)
    (own_llama / "config.json").write_text("{")
    refused("not valid JSON", own_llama, out)
    refused("not a folder", own_llama / "nowhere", out)


def test_group_sizes(refused, tmp_path, out):
    source = tiny.save(tmp_path / "narrow", "llama", intermediate_size=192)
    refused(r"128 does not divide .*down_proj \(192\).* 64 or 32 or -1", source, out, group_size=128)
    report = quantkit.quantize(source, out, method="rtn")
    assert report["recipe"]["group_size"] == 64 and "group size is 64" in report["notes"][0]
    ragged = tiny.save(tmp_path / "ragged", "llama", intermediate_size=200)
    refused(r"down_proj \(200\).* 8 or -1", ragged, tmp_path / "other")
    quantkit.quantize(ragged, tmp_path / "other", method="rtn", group_size=-1, bits=7, symmetric=False)
    assert tiny.their_kl(tmp_path / "other", ragged, torch.arange(64)[None]) < 2e-3


@pytest.mark.parametrize("method", ["gptq", "rtn"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.1.mlp.down_proj.weight", torch.nan),
        ("model.layers.2.input_layernorm.weight", -torch.inf),
        ("model.embed_tokens.weight", torch.inf),
        ("lm_head.weight", torch.nan),
    ],
)
def test_nan_and_inf_are_named(own_llama, rows, out, method, name, value):
    tiny.edit_tensors(own_llama, lambda tensors: tensors[name].view(-1)[-3].fill_(value))
    with pytest.raises(quantkit.QuantkitError, match=f"{name} holds NaN or Inf"):
        quantkit.quantize(own_llama, out, method=method, dataset=rows)
    assert not out.exists()


def test_activations_that_overflow_are_named(own_llama, rows, out):
    tiny.edit_tensors(own_llama, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].fill_(1e30))
    with pytest.raises(quantkit.QuantkitError, match="input of model.layers.1.self_attn.q_proj"):
        quantkit.quantize(own_llama, out, dataset=rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 9}, "bits cannot be 9"),
        ({"group_size": 0}, "group_size cannot be 0"),
        ({"method": "spqr"}, "'gptq', 'awq', 'rtn', 'fp8', 'exl3' or 'paroquant'"),
        ({"groupsize": 32}, "Did you mean 'group_size'"),
        ({"scheme": "w8a16", "bits": 4}, "contradicts"),
        ({"scheme": "w4a4"}, "no scheme"),
        ({"recipe": "nonsense"}, "w4a16"),
        ({"device": "cuda:99"}, "no device"),
        ({"seq_len": 1000}, "256 positions"),
        ({"dataset": "absent.jsonl"}, "does not exist"),
        ({"max_memory": -1}, "positive"),
    ],
)
def test_bad_settings(refused, llama, out, settings, message):
    refused(message, llama, out, **settings)
