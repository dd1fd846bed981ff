import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import quantkit
from quantkit.loopers import layer
from quantkit.model import exceptions
from quantkit.model.activations import make_batches
from quantkit.model.stream import StreamedModel


@pytest.fixture
def hessians(monkeypatch):
    """Each Hessian that reaches the solver, computed in float32."""
    seen, solve = [], layer.gptq
    monkeypatch.setattr("quantkit.plan.calibration_dtype", lambda _: torch.float32)
    monkeypatch.setattr(
        layer, "gptq", lambda task, effort: seen.append(task.hessian.cpu().clone()) or solve(task, effort)
    )
    return seen


@pytest.mark.parametrize("max_memory", [None, 1e-6], ids=["one batch", "one row at a time, on disk"])
def test_hessians_are_those_of_the_quantized_model_without_padding(hessians, tmp_path, out, max_memory):
    kinds = ["sliding_attention", "full_attention"]
    source = tiny.save(tmp_path / "source", "gemma3_text", torch.float32, sliding_window=8, layer_types=kinds)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [64, 4, 50, 64, 33])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer, "storable", lambda absorber, values, wanted, **_: torch.ones_like(wanted))
        quantkit.quantize(source, out, dataset=rows, max_memory=max_memory)

    model, inputs = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "o_proj", "gate_proj", "down_proj")):
            module.register_forward_pre_hook(lambda _, args, name=name: inputs.setdefault(name, []).append(args[0][0]))
    with torch.no_grad():
        for row in tiny.read_lists(rows):
            model(torch.tensor([row]))
    assert len(hessians) == len(inputs) == 8
    for hessian, x in zip(hessians, map(torch.cat, inputs.values()), strict=True):
        assert (hessian - x.T @ x).norm() < 1e-4 * hessian.norm()


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_only_one_layer_holds_weights(llama, rows, out, monkeypatch, effort):
    held, solve = set(), layer.Layer.solve

    def watch(self, *args):
        model = self.plan.model
        held.add(sum(not next(each.parameters()).is_meta for each in model.layers))
        assert model.module.lm_head.weight.is_meta
        return solve(self, *args)

    monkeypatch.setattr(layer.Layer, "solve", watch)
    quantkit.quantize(llama, out, dataset=rows, effort=effort)
    assert held == {1}


def test_batches_hold_every_row_with_little_padding():
    rows = [torch.ones(length, dtype=torch.long) for length in (100, 3, 3, 90, 3, 3, 3, 100, 100)]
    batches = make_batches(rows, 300, torch.device("cpu"))
    assert sum(int(batch.tokens(batch.ids).sum()) for batch in batches) == sum(map(len, rows))
    assert all(batch.ids.numel() <= min(300, 1.5 * batch.lengths.sum()) for batch in batches)


def test_running_out_of_memory_halves_the_batches(llama, rows, out, monkeypatch):
    run, limit = StreamedModel.run_layer, [128]
    monkeypatch.setattr("quantkit.data.sampling.HELD_OUT_LENGTH", 32)

    def cramped(self, index, ids, hidden):
        if index == 2 and ids.numel() > limit[0]:
            raise torch.OutOfMemoryError
        return run(self, index, ids, hidden)

    monkeypatch.setattr(StreamedModel, "run_layer", cramped)
    report = quantkit.quantize(llama, out, dataset=rows)
    assert report["batch_tokens"] == 128 and len(report["modules"]) == 28
    limit[0] = 32
    with pytest.raises(quantkit.QuantkitError, match="do not fit"):
        quantkit.quantize(llama, out.with_name("other"), dataset=rows)


def test_fallbacks_are_reported_and_strict_refuses_them(own_llama, rows, out):
    tiny.edit_tensors(own_llama, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].zero_())
    with pytest.raises(quantkit.QuantkitError, match=r"--strict: model.layers.1.mlp.down_proj"):
        quantkit.quantize(own_llama, out, dataset=rows, strict=True)
    assert not out.exists()
    report = quantkit.quantize(own_llama, out, dataset=rows)
    rounded = [module["name"] for module in report["modules"] if module["method"] == "rtn"]
    assert rounded == list(report["fallbacks"]) == ["model.layers.1.mlp.down_proj"]


def test_float16_weights_calibrate_beyond_float16s_range(tmp_path, rows, out):
    source = tiny.save(tmp_path / "source", "llama", torch.float16)
    tiny.edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(2e5))
    assert not quantkit.quantize(source, out, dataset=rows, bits=8)["fallbacks"]
    assert tiny.tensors(out)["model.layers.0.mlp.down_proj.weight_scale"].dtype == torch.float16
    assert tiny.their_kl(out, source, tiny.read_rows(rows)) < 1e-3


def test_the_global_random_state_is_left_alone(llama, rows, out):
    before = torch.get_rng_state()
    quantkit.quantize(llama, out, dataset=rows, effort="best")
    assert torch.equal(torch.get_rng_state(), before)


def test_an_exception_in_yaml_keeps_a_linear_dense(llama, rows, out, monkeypatch):
    monkeypatch.setitem(exceptions._read("models.yaml"), "llama", {"dense": {"*.o_proj": "too narrow"}})
    assert quantkit.inspect(llama)["tree"][0]["dense"] == {"self_attn.o_proj": "too narrow"}
    assert "model.layers.3.self_attn.o_proj" in quantkit.quantize(llama, out, dataset=rows, bits=8)["unquantized"]
    assert tiny.their_kl(out, llama, tiny.read_rows(rows)) < 1e-3
