"""What a run checks before it publishes, and the model card."""

import pytest
import tiny
import torch
import yaml
from markdown_it import MarkdownIt

import quantkit
from quantkit import quantization, verification
from quantkit.data.sampling import HELD_OUT_ROWS
from quantkit.loopers import calibrated, work


def spoiling(monkeypatch, owner, change):
    """As a fault in packing would."""
    real = owner.packed
    monkeypatch.setattr(owner, "packed", lambda layer: change(real(layer)))


def reversed_codes(shard):
    return {name: tensor.flip(0) if name.endswith("_packed") else tensor for name, tensor in shard.items()}


@pytest.fixture
def confident(own_llama):
    """Its predictions are as sharp as a trained model's."""
    tiny.edit_tensors(own_llama, lambda tensors: tensors["lm_head.weight"].mul_(6))
    return own_llama


def test_the_kl_is_a_readers_on_rows_that_calibration_did_not_see(llama, tmp_path, out, monkeypatch):
    rows, samples, draw = tiny.write_rows(tmp_path / "rows.jsonl", [64] * 12), [], verification.held_out
    monkeypatch.setattr(verification, "held_out", lambda sample, *rest: samples.append(sample) or draw(sample, *rest))
    check = quantkit.quantize(llama, out, dataset=rows, samples=8)["check"]
    used = [row.tolist() for row in samples[0].rows]
    unseen = torch.tensor([row for row in tiny.read_lists(rows) if row not in used])
    assert len(unseen) == HELD_OUT_ROWS and check["held_out"] and check["tokens"] == unseen.numel()
    assert check["kl"] == pytest.approx(tiny.their_kl(out, llama, unseen), rel=0.05)
    assert check["tensors"] == len(tiny.tensors(out))


def test_without_spare_rows(llama, rows, tmp_path, out):
    check = quantkit.quantize(llama, out, dataset=rows)["check"]
    assert (check["dataset"], check["held_out"]) == ("built-in", True)
    check = quantkit.quantize(tiny.save(tmp_path / "bare", "llama"), tmp_path / "other", dataset=rows)["check"]
    assert (check["dataset"], check["held_out"]) == (rows.name, False)


def test_a_ruined_result_is_a_failure_that_keeps_the_work(confident, rows, out, tmp_path, monkeypatch):
    assert quantkit.quantize(confident, tmp_path / "sound", dataset=rows)["check"]["kl"] < 2
    spoiling(monkeypatch, calibrated, reversed_codes)
    with pytest.raises(quantkit.QuantkitError, match="not published: its KL .* explains at most 2"):
        quantkit.quantize(confident, out, dataset=rows)
    assert not out.exists() and not list(work.work_folder(out).rglob("config.json"))
    assert quantkit.quantize(confident, out, dataset=rows, max_kl=100)["resumed_layers"] == 4


def test_the_other_commands_with_data_are_judged_too(llama, rows, out, tmp_path):
    quantkit.quantize(llama, out, method="rtn")
    commands = {"table": (quantkit.requantize_embeddings, {}), "adapter": (quantkit.adapt, {"reference": llama})}
    for name, (command, options) in commands.items():
        with pytest.raises(quantkit.QuantkitError, match="--max-kl allows at most 1e-09"):
            command(out, tmp_path / name, dataset=rows, max_kl=1e-9, **options)
        assert 0 < command(out, tmp_path / name, dataset=rows, **options)["check"]["kl"] < 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (reversed_codes, "decodes 1...?.% off"),
        (lambda shard: {k: v for k, v in shard.items() if "input_layernorm" not in k}, "input_layernorm.weight"),
        (lambda shard: {k: v for k, v in shard.items() if "up_proj" not in k}, "up_proj"),
        (lambda shard: {k: v[:-1] if k.endswith("o_proj.weight_scale") else v for k, v in shard.items()}, "o_proj"),
    ],
)
def test_tensors_that_differ_from_the_plan(llama, out, monkeypatch, change, message):
    spoiling(monkeypatch, quantization, change)
    with pytest.raises(quantkit.QuantkitError, match=f"not published.*{message}"):
        quantkit.quantize(llama, out, method="rtn")
    assert not out.exists()


def blocks(folder):
    tokens = MarkdownIt().parse((folder / "README.md").read_text(errors="replace"))
    return {token.info: token.content for token in tokens if token.type == "fence"}


def test_the_card_keeps_the_sources_and_its_lines_work(own_llama, rows, out, tmp_path, monkeypatch):
    theirs = b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n# Caf\xe9\r\n"
    (own_llama / "README.md").write_bytes(theirs)
    (own_llama / "LICENSE").write_text("terms")
    report = quantkit.quantize(own_llama, out, dataset=rows)
    card = (out / "README.md").read_bytes()
    assert card.startswith(theirs) and (out / "LICENSE").read_text() == "terms"
    assert f"{report['check']['kl']:.2g} nats".encode() in card
    assert yaml.safe_load(blocks(out)["yaml"]) == report["recipe"]

    quantkit.convert(out, dense := tmp_path / "dense", format="dense")
    card = (dense / "README.md").read_bytes()
    assert card.startswith(theirs) and card.count(b"## Quantization") == 1 and b"nats" not in card
    for folder in (out, dense):
        monkeypatch.chdir(folder)
        exec(blocks(folder)["python"], names := {})
        assert names["model"](torch.tensor([[1, 2]])).logits.isfinite().all()


def test_a_card_that_the_user_wrote_outlives_force(llama, out):
    quantkit.quantize(llama, out, method="rtn")
    (out / "README.md").write_text(f"Before\n{(out / 'README.md').read_text()}After\n")
    quantkit.quantize(llama, out, method="rtn", bits=8, force=True)
    card = (out / "README.md").read_text()
    assert card.startswith("Before\nAfter\n") and "8 bits" in card and "4 bits" not in card


def test_names_in_the_card_stay_text(own_llama, out):
    name = "<img src=x> [a](b) **c** `d`\n# e"
    quantkit.quantize(own_llama.rename(own_llama.with_name(name)), out, method="rtn")
    tokens = MarkdownIt().parse((out / "README.md").read_text())
    (line,) = (token for token in tokens if token.content.startswith("Made"))
    assert [child.type for child in line.children] == ["text"] and " ".join(name.split()) in line.children[0].content
