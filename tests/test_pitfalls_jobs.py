"""What a whole job must get right: its data, what it saves, its memory and progress, and giving the same twice."""

import gc
import json
import os
import random
import subprocess
import sys
import threading
from importlib.metadata import version

import numpy as np
import pytest
import reader
import shrink
import tiny
import torch
from requantized import config_of
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.cli import app, display
from quantkit.data.encoder import Encoder
from quantkit.data.sampling import draw
from quantkit.kernels import twins
from quantkit.loopers import job, layer
from quantkit.model.stream import StreamedModel
from quantkit.recipe import DataOptions


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("stored_head", [False, True])
def test_a_tied_model_stays_tied(tmp_path, rows, out, stored_head):
    source = tiny.save(tmp_path / "source", "llama", tie_word_embeddings=True)
    if stored_head:
        tiny.edit_tensors(source, lambda all: all.update({"lm_head.weight": all["model.embed_tokens.weight"].clone()}))
    quantkit.quantize(source, out, dataset=rows, bits=8)
    after = tiny.tensors(out)
    assert config_of(out)["tie_word_embeddings"] and (stored_head or "lm_head.weight" not in after)
    assert torch.equal(reader.load(out).lm_head.weight, after["model.embed_tokens.weight"].float())
    assert tiny.their_kl(out, source, tiny.read_rows(rows)) < 1e-3


def test_a_real_eos_counts_and_padding_does_not(llama, tmp_path, monkeypatch):
    lists, seen = [[tiny.BOS, 5, tiny.EOS, tiny.EOS], [*range(64)]], []
    rows = write_records(tmp_path / "rows.jsonl", ({"input_ids": ids} for ids in lists))
    monkeypatch.setattr("quantkit.plan.calibration_dtype", lambda _: torch.float32)
    monkeypatch.setattr(layer, "temper", lambda hessian, _: seen.append(hessian[0].cpu().clone()) or hessian)
    model = reader.load(llama).model
    x = model.layers[0].input_layernorm(model.embed_tokens(torch.tensor(sum(lists, [])))).detach()
    assert model.config.pad_token_id == tiny.EOS
    for max_memory, batch_rows in ((None, 2), (1e-6, 1)):
        seen.clear()
        out = tmp_path / str(batch_rows)
        report = quantkit.quantize(llama, out, dataset=rows, effort="fast", max_memory=max_memory)
        assert min(report["batch_tokens"] // 64, 2) == batch_rows and (seen[0] - x.T @ x).norm() < 1e-4 * seen[0].norm()


@pytest.mark.parametrize("seed", [0, None], ids=["calibration", "eval"])
@pytest.mark.parametrize("bos", [True, False])
def test_a_row_has_one_bos_or_none(tmp_path, seed, bos):
    tiny.save_tokenizer(tmp_path, bos, tiny.TEMPLATE if bos else tiny.TEMPLATE.replace("{{ bos_token }}", ""))
    path = write_records(tmp_path / "a.jsonl", [{"text": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}])
    sample = draw(DataOptions(dataset=path), Encoder(tmp_path, tiny.VOCABULARY, False), 256, 1024, 128, seed)
    assert [(row == tiny.BOS).nonzero().flatten().tolist() for row in sample.rows] == [[0] * bos] * 2
    assert sample.bos == ("one per row" if bos else "none")


@pytest.mark.parametrize(("letters", "words"), [(40, "16 tokens, 48 tokens"), (4, "5 tokens, 15 tokens")])
def test_both_commands_print_the_rows_that_they_use(llama, tmp_path, out, letters, words):
    path = write_records(tmp_path / "a.jsonl", ({"text": letter * letters} for letter in "abc"))
    data = ["--dataset", str(path), "--seq-len", "16", "--samples", "3"]
    for command in (["quantize", str(llama), "-o", str(out), "--effort", "fast"], ["eval", str(out)]):
        assert f"3 rows of up to {words} in all (BOS: one per row)" in CliRunner().invoke(app, command + data).output


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"body": "x"}', "columns are 'body'"), ('{"text": "x"}\n\n{"te', "line 3"), ('{"text": ""}', "no usable rows")],
)
def test_bad_data_is_found_before_any_layer_is_read(llama, tmp_path, out, monkeypatch, content, message):
    (path := tmp_path / "a.jsonl").write_text(content)
    monkeypatch.setattr(StreamedModel, "read_layers", lambda *_: pytest.fail("the layers were read"))
    monkeypatch.setattr("quantkit.data.sampling.hub_records", lambda *_: pytest.fail("the hub was asked"))
    for command in (
        lambda: quantkit.quantize(llama, out, dataset=path),
        lambda: quantkit.evaluate(llama, dataset=path),
    ):
        with pytest.raises(QuantkitError, match=message):
            command()
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_for_images_keeps_all_but_its_linears(tmp_path, out):
    tiny.save_tokenizer(source := shrink.save(tmp_path / "source", "llava"))
    side = {
        "preprocessor_config.json": '{"size": 32}',
        "processor_config.json": '{"patch_size": 8}',
        "generation_config.json": '{"eos_token_id": [2, 7]}',
        "chat_template.jinja": tiny.TEMPLATE,
        "modeling_mine.py": "WIDTH = 128\n",
    }
    for name, text in side.items():
        (source / name).write_text(text)
    report = quantkit.quantize(source, out, samples=2, seq_len=32, effort="fast")
    assert {name: (out / name).read_text() for name in side} == side
    assert config_of(out) == config_of(source) | {"quantization_config": config_of(out)["quantization_config"]}
    before, after = tiny.tensors(source), tiny.tensors(out)
    for part in ("vision_tower.", "multi_modal_projector."):
        names = [name for name in before if part in name]
        assert names and all(torch.equal(before[name], after[name]) for name in names)
    assert before.keys() - after.keys() == {f"{module['name']}.weight" for module in report["modules"]}


def test_names_are_those_on_disk(tmp_path, out):
    source, block = shrink.save(tmp_path / "source", "mixtral"), "model.layers.0.block_sparse_moe"
    quantkit.quantize(source, out, method="rtn")
    before, after = ({name.rpartition(".")[0] for name in tiny.tensors(folder)} for folder in (source, out))
    assert before == after and f"{block}.experts.0.w1.weight_packed" in tiny.tensors(out)
    assert f"{block}.gate" in config_of(out)["quantization_config"]["ignore"]


def test_a_float32_router_bias_stays_float32(tmp_path, rows, out):
    source = shrink.save(tmp_path / "source", "deepseek_v3", torch.bfloat16)
    name, bias = "model.layers.3.mlp.gate.e_score_correction_bias", torch.linspace(0.1, 0.2, 8)
    tiny.edit_tensors(source, lambda tensors: tensors.update({name: bias}))
    quantkit.quantize(source, out, dataset=rows, effort="fast")
    torch.testing.assert_close(tiny.tensors(out)[name], bias, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"symmetric": False, "engine": "transformers"}),
        ("llama", {"method": "exl3", "engine": "vllm"}),
        ("llama", {"method": "exl3", "engine": "sglang"}),
    ],
)
def test_the_engine_is_checked_before_any_work(kind, settings, tmp_path, rows, out):
    source = shrink.save(tmp_path / "source", kind)
    with pytest.raises(QuantkitError, match="would not load"):
        quantkit.quantize(source, out, dataset=rows, **settings)
    assert list(tmp_path.iterdir()) == [source]


def test_gptq_needs_no_index_at_run_time(llama, rows, out):
    quantkit.quantize(llama, out, dataset=rows, format="gptq", group_size=32, effort="fast")
    indices = [tensor for name, tensor in tiny.tensors(out).items() if name.endswith("g_idx")]
    assert indices and all(each.tolist() == [k // 32 for k in range(len(each))] for each in indices)
    assert config_of(out)["quantization_config"]["desc_act"] is False


def tensor_bytes():
    """Of every tensor that is alive, on any device."""
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_memory_does_not_follow_the_depth(tmp_path, rows):
    def held(depth):
        """In the last layer, and as the result is published."""
        source, found = tiny.save(tmp_path / f"source-{depth}", "llama", num_hidden_layers=depth), []
        report, publish = layer.Layer.report, job.publish

        def in_layer(self):
            found.extend([tensor_bytes()] if self.index == depth - 1 else [])
            return report(self)

        gc.collect()
        before = tensor_bytes()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layer.Layer, "report", in_layer)
            patch.setattr(job, "publish", lambda *args: found.append(tensor_bytes()) or publish(*args))
            size = quantkit.quantize(source, tmp_path / str(depth), dataset=rows, samples=1, effort="fast", sync=False)
        return np.array(found) - before, size["output_bytes"]

    (shallow, small), (deep, large) = held(4), held(32)
    assert shallow[0] > 0 and max(deep - shallow) < (large - small) / 4


def test_a_layer_runs_on_as_few_tokens_however_many_rows_there_are(tmp_path, monkeypatch):
    source, sizes, run = tiny.save(tmp_path / "source", "llama", num_hidden_layers=1), {}, StreamedModel.run_layer

    def watch(self, index, ids, hidden):
        sizes[count] = max(sizes.get(count, 0), ids.numel())
        return run(self, index, ids, hidden)

    monkeypatch.setattr(StreamedModel, "run_layer", watch)
    for count in (8, 256):
        rows, out = tiny.write_rows(tmp_path / "rows.jsonl", [64] * count), tmp_path / str(count)
        report = quantkit.quantize(source, out, dataset=rows, samples=count, effort="fast", max_memory=1e-6)
        assert report["data"]["rows"] == count
    assert sizes[8] == sizes[256]


class Results(TorchDispatchMode):
    """The shapes of what each operation gives."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.shapes += [result.shape] if isinstance(result, torch.Tensor) else []
        return result


def test_calibration_makes_no_logits_and_eval_makes_them_in_pieces(tmp_path, out):
    vocabulary = 128_000
    source = tiny.save(tmp_path / "source", "llama", vocab_size=vocabulary, hidden_size=32, num_hidden_layers=1)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [256])

    def logits(task):
        with Results() as results:
            task()
        return [shape[:-1].numel() for shape in results.shapes if shape[-1:] == (vocabulary,) and shape[0] != 32]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantkit.verification.Judge.score", lambda *_: {})  # the final check is an evaluation
        assert not logits(lambda: quantkit.quantize(source, out, dataset=rows, device="cpu"))
    assert 1 < max(logits(lambda: quantkit.evaluate(out, dataset=rows, device="cpu"))) < 128


@pytest.mark.parametrize("bits", [3, 4])
def test_packing_a_large_matrix_takes_few_operations(bits):
    with Results() as results:
        twins.pack(torch.zeros(4096, 4096, dtype=torch.int8), bits)
    assert 0 < len(results.shapes) < 1000  # far from one for each row or column


def test_many_experts_take_few_threads_and_every_stage_shows_its_time_left(tmp_path, rows, out):
    sizes = {"num_local_experts": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    source = shrink.save(tmp_path / "source", "qwen3_moe", **sizes)
    before, threads, stages = threading.active_count(), [], {}

    class Watch(display.Bar):
        def stage(self, title, done, total):
            super().stage(title, done, total)
            threads.append(threading.active_count() - before)
            stages.setdefault(title, []).append(self.time_left(done))

    with Watch() as progress:
        quantkit.quantize(source, out, dataset=rows, samples=2, effort="best", progress=progress)
    assert max(threads) < 32 and "Checking" in stages
    for title in ("Running the original", "Measuring sensitivity", "Quantizing"):
        assert any(words.endswith("left") for words in stages[title]), title


def test_another_process_gives_the_same_bytes(llama, out, tmp_path):
    options = ["--samples", "4", "--seq-len", "64", "--seed", "3"]
    command = [sys.executable, "-m", "quantkit", "quantize", llama, "-o", tmp_path / "other", *options]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    ours = quantkit.quantize(llama, out, samples=4, seq_len=64, seed=3)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    assert tiny.contents(out) == tiny.contents(tmp_path / "other")
    theirs = json.loads((tmp_path / "other" / "quantkit-report.json").read_text())
    assert theirs["recipe"]["seed"] == 3 and theirs["data"]["hash"] == ours["data"]["hash"]
    assert all(theirs["versions"][name] == version(name) for name in ("torch", "transformers"))


def test_eval_names_a_missing_shard(llama, own_llama, rows):
    (shard := min(own_llama.glob("*.safetensors"))).unlink()
    for pair in ((llama, own_llama), (own_llama, llama)):
        with pytest.raises(QuantkitError, match=f"{shard.name} is missing"):
            quantkit.evaluate(*pair, dataset=rows)
