import json

import pytest
import tiny
import torch
from safetensors.torch import save_file

import quantkit
from quantkit.model.checkpoint import open_checkpoint
from quantkit.model.probe import probe
from quantkit.model.rotation import Rotation, random_signs, rotated
from quantkit.model.stream import StreamedModel

NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.mark.parametrize("width", [1, 7, 96, 127, 576, 4096])
def test_the_rotation_is_orthogonal_and_even_at_any_width(width):
    rotation, some = Rotation(random_signs(width, 0)), torch.eye(width, dtype=torch.float64)[:100]
    rows = rotation(some)
    torch.testing.assert_close(rows @ rows.T, torch.eye(len(some), dtype=torch.float64))
    torch.testing.assert_close(rotation(rows, back=True), some)
    assert rows.abs().max() <= (2 / width) ** 0.5 + 1e-12


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_size": 75, **NARROW}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"hidden_size": 96}),
        ("phi3", {}),
        ("granite", {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "tie_word_embeddings": True}),
        ("gemma", {}),  # 1 + w norms
    ],
)
def test_rotation_alone_changes_no_logit(kind, changes, rows, tmp_path, out, monkeypatch):
    monkeypatch.setattr("quantkit.model.rotation.known_exceptions", lambda _: {})
    source = tiny.save(tmp_path / kind, kind, torch.float32, **changes)
    with torch.no_grad():
        model = StreamedModel(open_checkpoint(source), torch.device("cpu"), torch.float32)
        view = rotated(model, probe(model), random_signs(model.width, 0))
    out.mkdir()
    save_file({name: entry.read() for name, entry in view.tensors.items()}, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(view.config))
    ids, name = tiny.read_rows(rows), "model.layers.0.mlp.down_proj.weight"
    torch.testing.assert_close(tiny.their_logits(out, ids), tiny.their_logits(source, ids), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(tiny.tensors(out)[name], tiny.tensors(source)[name], atol=1e-2)


@pytest.mark.parametrize("method", ["rtn", "awq", "gptq"])
def test_a_tied_head_is_untied_and_counted(method, rows, out, tmp_path):
    source = tiny.save(tmp_path / "source", "qwen2", tie_word_embeddings=True)
    report = quantkit.quantize(source, out, dataset=rows, method=method, bits=8, rotate=True)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    assert any("unties" in note for note in report["notes"])
    assert tiny.their_kl(out, source, tiny.read_rows(rows)) < 1e-4


def test_rotation_helps_where_channels_stand_out(own_llama, rows, tmp_path):
    def spike(tensors):
        for name in (name for name in tensors if name.endswith(("q_proj.weight", "up_proj.weight"))):
            tensors[name][:, ::32] *= 8

    tiny.edit_tensors(own_llama, spike)
    kl = []
    for rotate in (False, True):
        quantkit.quantize(own_llama, out := tmp_path / str(rotate), method="rtn", rotate=rotate)
        kl.append(tiny.their_kl(out, own_llama, tiny.read_rows(rows)))
    assert kl[1] < 0.6 * kl[0]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("gpt2", "LayerNorm with a bias"),
        ("gpt_neox", "LayerNorm with a bias"),
        ("cohere", "subtracts the mean"),
        ("olmo", "one RMS norm"),
        ("gemma2", "a norm or a gate between"),
        ("olmo2", "a norm or a gate between"),
        ("gemma", "SGLang"),
    ],
)
def test_what_would_not_be_exact_is_refused(kind, reason, rows, out, tmp_path):
    source = tiny.save(tmp_path / kind, kind)
    with pytest.raises(quantkit.QuantkitError, match=reason):
        quantkit.quantize(source, out, dataset=rows, rotate=True)
    assert list(tmp_path.iterdir()) == [source]


def test_an_extra_head_would_read_the_wrong_basis(own_llama, rows, out):
    tiny.edit_tensors(own_llama, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(128, 256)}))
    with pytest.raises(quantkit.QuantkitError, match="mtp.fc.weight"):
        quantkit.quantize(own_llama, out, dataset=rows, rotate=True)
    assert not quantkit.quantize(own_llama, out, dataset=rows, effort="best")["recipe"]["rotate"]


@pytest.mark.parametrize(
    ("tied", "settings", "expected"),
    [
        (False, {}, True),
        (True, {}, False),
        (False, {"rotate": False}, False),
        (False, {"bits": 8}, False),
        (False, {"rules": [{"match": "o_proj", "skip": True}]}, False),
    ],
)
def test_best_rotates_only_where_it_costs_nothing(tied, settings, expected, rows, out, tmp_path):
    source = tiny.save(tmp_path / "source", "llama", tie_word_embeddings=tied)
    fast = quantkit.quantize(source, tmp_path / "fast", dataset=rows, effort="fast", **settings)
    best = quantkit.quantize(source, out, dataset=rows, effort="best", **settings)
    assert (best["recipe"]["rotate"], fast["recipe"]["rotate"]) == (expected, False)
    assert best["output_bytes"] == fast["output_bytes"]
