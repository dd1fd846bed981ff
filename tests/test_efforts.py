"""What the looper measures for `balanced` and `best`, against whole-model passes in transformers."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit.loopers import backward, layer, work
from quantkit.processors.drift import Drift


@pytest.fixture
def in_float32(monkeypatch):
    monkeypatch.setattr("quantkit.plan.calibration_dtype", lambda _: torch.float32)


@pytest.mark.parametrize(
    ("kind", "changes", "writers"),
    [
        ("llama", {}, {"self_attn.o_proj": 1, "mlp.down_proj": 1}),
        ("granite", {"residual_multiplier": 0.22}, {"self_attn.o_proj": 0.22, "mlp.down_proj": 0.22}),
        ("gpt_neox", {}, {"attention.dense": 1, "mlp.dense_4h_to_h": 1}),
        ("gemma2", {}, {}),
        ("opt", {"ffn_dim": 256, "word_embed_proj_dim": 128, "do_layer_norm_before": False}, {}),
    ],
)
def test_the_probe_finds_what_adds_to_the_residual_stream(kind, changes, writers, tmp_path):
    assert quantkit.inspect(tiny.save(tmp_path / kind, kind, **changes))["tree"][0]["writers"] == pytest.approx(
        writers, rel=0.05
    )


def watched(folder, rows):
    """For each module, its inputs and outputs, one row for each token."""
    model, seen = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for name, module in model.model.layers.named_modules():
        if name.endswith(("_proj", "layernorm")) or name.isdigit():
            module.register_forward_hook(lambda _, x, y, name=name: seen.setdefault(name, []).append((x[0][0], y[0])))
    with torch.no_grad():
        for row in tiny.read_lists(rows):
            model(torch.tensor([row]))
    return {name: [*map(torch.cat, zip(*pairs, strict=True))] for name, pairs in seen.items()}


@pytest.mark.parametrize("max_memory", [None, 1e-6], ids=["one batch", "one row at a time, on disk"])
def test_drift_is_measured_against_the_original_stream(in_float32, monkeypatch, tmp_path, out, max_memory):
    source = tiny.save(tmp_path / "source", "granite", torch.float32, residual_multiplier=0.5, mlp_bias=True)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [64, 4, 50, 64, 33])
    sums, correct = [], Drift.correct
    monkeypatch.setattr(layer, "storable", lambda absorber, values, wanted, **_: torch.ones_like(wanted))
    monkeypatch.setattr(
        Drift, "correct", lambda self, *args: sums.append(self.sums.sum(0).cpu()) or correct(self, *args)
    )
    quantkit.quantize(source, out, dataset=rows, max_memory=max_memory)

    before, after, weights = watched(source, rows), watched(out, rows), tiny.tensors(source)
    x = after["1.self_attn.q_proj"][0]
    expected = {4: x.T @ (before["1.self_attn.q_proj"][0] - x)}
    x, name = after["1.mlp.down_proj"][0], "model.layers.1.mlp.down_proj"
    stream = after["1.post_attention_layernorm"][0] + 0.5 * (x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])
    expected[7] = x.T @ (before["1"][1] - stream) / 0.5
    assert len(sums) == 8 and not sums[0].any()
    for place, exact in expected.items():
        assert (sums[place] - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("max_memory", [None, 1e-6], ids=["in memory", "one row at a time, on disk"])
def test_the_streamed_backward_pass_is_the_whole_models(in_float32, monkeypatch, tmp_path, out, max_memory):
    source = tiny.save(tmp_path / "source", "llama", torch.float32, num_hidden_layers=5)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [40, 38, 20, 5])
    saved, save = {}, work.Work.save_sensitivity

    def loss(hidden):
        return hidden.sin().sum()

    def seed(model, batches, states, *_):
        for number, batch in batches.items():
            real = torch.arange(batch.ids.shape[1]) < batch.lengths[:, None]
            states[number] = [states[number][0].cos() * real[..., None].to(model.device)]

    monkeypatch.setattr(backward, "_seed", seed)
    monkeypatch.setattr(work.Work, "save_sensitivity", lambda *args: saved.update([args[1:]]) or save(*args))
    quantkit.quantize(source, out, dataset=rows, effort="best", rotate=False, max_memory=max_memory)

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).model
    model.norm = torch.nn.Identity()
    gradients = {index: [] for index in range(5)}
    for index, block in enumerate(model.layers):
        block.self_attn.o_proj.register_full_backward_hook(lambda _, __, g, i=index: gradients[i].append(g[0][0]))
    for row in tiny.read_lists(rows):
        loss(model(torch.tensor([row])).last_hidden_state).backward()
    for index, block in enumerate(model.layers):
        g = torch.cat(gradients[index])
        norms = (g * block.self_attn.o_proj.weight.detach().norm(dim=1)).norm(dim=1)
        outputs, trust = g.T @ (g / norms[:, None]), len(g) / (len(g) + 128)
        outputs = trust * outputs / outputs.diagonal().mean() + (1 - trust) * torch.eye(128)
        ours = {name: saved[index][f"self_attn.o_proj.{name}"].cpu().float() for name in ("tokens.0", "outputs")}
        torch.testing.assert_close(ours["tokens.0"], trust * norms / norms.mean() + 1 - trust, rtol=1e-2, atol=1e-3)
        torch.testing.assert_close(ours["outputs"], outputs, rtol=1e-2, atol=1e-2)


def test_each_effort_is_closer_than_the_last_on_unseen_rows(tmp_path):
    source = tiny.save(tmp_path / "source", "llama", torch.float32, num_hidden_layers=3)
    rows, unseen = (tiny.write_rows(tmp_path / f"{seed}.jsonl", [64] * 96, seed) for seed in (0, 1))
    kl = []
    for effort in ("fast", "balanced", "best"):
        quantkit.quantize(source, tmp_path / effort, dataset=rows, samples=96, bits=3, effort=effort, rotate=False)
        kl.append(tiny.their_kl(tmp_path / effort, source, tiny.read_rows(unseen)))
    assert kl[1] < 0.95 * kl[0] and kl[2] < 0.95 * kl[1]


@pytest.mark.parametrize("length", [8, 64])
@pytest.mark.parametrize("settings", [{"effort": "fast"}, {}, {"effort": "best"}, {"method": "awq"}])
def test_one_short_row_is_no_worse_than_no_data(llama, rows, out, tmp_path, length, settings):
    quantkit.quantize(llama, plain := tmp_path / "plain", method="rtn")
    ids, kl = tiny.read_rows(rows), []
    for seed in (1, 2, 3):  # a random model's KL moves by 5% with any change of its codes
        row = tiny.write_rows(tmp_path / "row.jsonl", [length], seed)
        report = quantkit.quantize(llama, out, dataset=row, force=True, **settings)
        assert not any(module["drift_strength"] for module in report["modules"])  # there is no row to hold out
        kl.append(tiny.their_kl(out, llama, ids))
    assert sum(kl) / 3 < tiny.their_kl(plain, llama, ids)


def test_best_survives_a_block_that_no_gradient_reaches(own_llama, rows, out):
    tiny.edit_tensors(own_llama, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].zero_())
    assert not quantkit.quantize(own_llama, out, dataset=rows, bits=8, effort="best")["fallbacks"]
    assert tiny.their_kl(out, own_llama, tiny.read_rows(rows)) < 1e-4
    assert not torch.are_deterministic_algorithms_enabled()
