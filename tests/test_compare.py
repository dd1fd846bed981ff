"""Several checkpoints, the error by layer, and the plot."""

import shutil
import weakref
from collections import Counter

import pytest
import reader
import tiny
import torch

import quantkit
from quantkit.evaluation import passes
from quantkit.evaluation.plot import check_plot, draw
from quantkit.model.stream import StreamedModel


@pytest.fixture(scope="module")
def three(llama, tmp_path_factory):
    """The first two have one name."""
    root = tmp_path_factory.mktemp("compared")
    settings = {"a/out": {"bits": 8}, "b/out": {"bits": 3}, "_$\\frac$": {"bits": 8, "rotate": True}}
    for name, options in settings.items():
        (root / name).parent.mkdir(exist_ok=True)
        quantkit.quantize(llama, root / name, method="rtn", **options)
    return [root / name for name in settings]


@pytest.fixture(scope="module")
def compared(three, llama, rows):
    return quantkit.compare(three, llama, dataset=rows)


@pytest.fixture
def no_layer_runs(monkeypatch):
    monkeypatch.setattr(passes, "advance", lambda *_: pytest.fail("a layer ran"))


def test_each_row_is_what_the_model_scores_alone(compared, three, llama, rows):
    assert [row["model"] for row in compared["models"]] == ["a/out", "b/out", "_$\\frac$"]
    alone, row, facts = (
        quantkit.evaluate(three[1], llama, dataset=rows),
        compared["models"][1],
        quantkit.inspect(three[1]),
    )
    assert alone["model"] == "out" and all(alone[key] == value for key, value in row.items() if key != "model")
    assert (row["bytes"], row["bits_per_weight_overall"]) == (facts["bytes"], facts["bits_per_weight_overall"])
    assert row["bits_per_weight"] == facts["quantization"]["bits_per_weight"]
    assert compared["reference"]["bits_per_weight"] == 16
    assert compared["reference"]["perplexity"] == quantkit.evaluate(llama, dataset=rows)["perplexity"]


def test_the_reference_runs_once_and_one_model_is_held_beside_it(three, llama, rows, monkeypatch):
    runs, loaded, held = Counter(), weakref.WeakSet(), []
    advance, load_outer = passes.advance, StreamedModel.load_outer

    def count(model, *args):
        runs[model.checkpoint.folder] += 1
        advance(model, *args)

    def load(model, head):
        loaded.add(model.embedding)
        held.append(len(loaded))
        load_outer(model, head)

    monkeypatch.setattr(passes, "advance", count)
    monkeypatch.setattr(StreamedModel, "load_outer", load)
    quantkit.compare(three, llama, dataset=rows, samples=2)
    assert runs == dict.fromkeys([llama, *three], 4) and max(held) == 2


def test_layer_errors_match_whole_model_forwards(three, llama, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [49, 47, 2, 64])

    def states(folder):
        model, found = reader.load(folder), [[] for _ in range(4)]
        for layer, kept in zip(model.model.layers, found, strict=True):
            layer.register_forward_hook(lambda _, __, output, kept=kept: kept.append(output[0].cpu()))
        for ids in tiny.read_lists(rows):
            reader.logits(model, torch.tensor([ids]))
        return torch.stack([torch.cat(kept) for kept in found])

    ours, theirs = states(three[1]), states(llama)
    expected = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).mean(1).tolist()
    for max_memory in (None, 1e-6):
        result = quantkit.evaluate(three[1], llama, dataset=rows, max_memory=max_memory)
        assert result["layer_errors"] == pytest.approx(expected, rel=1e-3)


def test_a_rotated_model_is_turned_back_before_its_layers_are_compared(compared):
    plain, coarse, rotated = (row["layer_errors"] for row in compared["models"])
    assert rotated == pytest.approx(plain, rel=0.5) and max(rotated) < 0.05 < min(coarse)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"num_hidden_layers": 4, "hidden_size": 64}])
def test_a_model_of_other_shapes_has_scores_but_no_layer_errors(llama, rows, out, change):
    result = quantkit.evaluate(tiny.save(out, "llama", **change), llama, dataset=rows, samples=1)
    assert result["kl"] > 0 and result["layer_errors"] is None


def test_the_last_model_is_checked_before_the_first_runs(three, llama, rows, tmp_path, no_layer_runs):
    damaged = shutil.copytree(llama, tmp_path / "damaged")
    tiny.edit_tensors(damaged, lambda tensors: tensors.pop("model.layers.3.input_layernorm.weight"))
    with pytest.raises(quantkit.QuantkitError, match="^damaged.*layers.3.input_layernorm"):
        quantkit.compare([three[0], damaged], llama, dataset=rows)


def test_another_tokenizer_is_refused(llama, own_llama, no_layer_runs):
    path = own_llama / "tokenizer.json"
    path.write_text(path.read_text().replace('"e":', '"€":'))
    with pytest.raises(quantkit.QuantkitError, match="different tokenizers"):
        quantkit.compare([llama, own_llama], samples=1)


def test_the_plot_shows_every_model(compared):
    pytest.importorskip("matplotlib")
    figure = draw(compared)
    sizes, layers = figure.axes
    for row, point, line in zip(compared["models"], sizes.containers, layers.lines, strict=True):
        assert point[0].get_xydata().tolist() == [[row["bytes"] / 1e6, row["kl"]]]
        assert list(line.get_ydata()) == row["layer_errors"]
    assert figure.legends[0].texts[2].get_text().startswith("_$\\frac$, 8.1")


def test_a_plot_replaces_only_an_earlier_plot(three, llama, rows, tmp_path):
    pytest.importorskip("matplotlib")
    for suffix, start in {".png": b"\x89PNG", ".svg": b"<?xml", ".pdf": b"%PDF"}.items():
        path = tmp_path / f"plot{suffix}"
        assert quantkit.evaluate(three[2], llama, dataset=rows, samples=1, plot=path)["plot"] == str(path)
        assert path.read_bytes().startswith(start) and check_plot(path, True) == path
    path.write_text("a thesis")
    with pytest.raises(quantkit.QuantkitError, match="not an earlier plot"):
        quantkit.evaluate(llama, llama, plot=path)
    assert path.read_text() == "a thesis"


@pytest.mark.parametrize(
    ("name", "reference", "message"),
    [("a.png", False, "--reference"), ("a.txt", True, "must end in"), ("absent/a.png", True, "cannot be written")],
)
def test_a_plot_that_cannot_be_drawn_is_refused_first(llama, tmp_path, no_layer_runs, name, reference, message):
    pytest.importorskip("matplotlib")
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.evaluate(llama, llama if reference else None, plot=tmp_path / name)
