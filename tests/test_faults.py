"""Kills, full disks, damage and competing runs. None may lose finished work or publish a wrong result."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch

import quantkit
from quantkit.loopers.layer import Layer
from quantkit.loopers.work import work_folder
from quantkit.progress import Progress


class At(Progress):
    """Acts once, when a stage begins or reaches a step."""

    def __init__(self, title, action, done=0):
        self.when, self.action = (title, done), action

    def stage(self, title, done, total):
        if (title, done) == self.when:
            self.when = None
            self.action()


@pytest.mark.parametrize(
    ("phase", "kills"), [("calibrated", 16), ("data-free", 10), ("requantize", 10), ("publish", 14)]
)
def test_sigkill_at_seeded_moments(llama, rows, tmp_path, phase, kills):
    command, source, settings = (
        "quantize",
        llama,
        {"dataset": str(rows)} if phase == "calibrated" else {"method": "rtn"},
    )
    if phase == "requantize":
        quantkit.quantize(llama, source := tmp_path / "source", **settings)
        command, settings = "requantize_embeddings", {"dataset": str(rows)}
    arguments = tmp_path, command, source, json.dumps(settings), kills, phase == "publish"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("killer.py"), *map(str, arguments)],
        capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("resumed after") == kills


def test_ctrl_c(tmp_path, rows, out):
    source = tiny.save(tmp_path / "deep", "llama", num_hidden_layers=24)
    command = [sys.executable, "-m", "quantkit", "quantize", source, "-o", out, "--dataset", rows]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=_default_interrupt) as run:
        next(line for line in run.stderr if line.startswith("Layer  2/"))
        run.send_signal(signal.SIGINT)
        rest = run.stderr.read()
    assert run.returncode == 130 and "Run the same command" in rest and "Traceback" not in rest and not out.exists()
    assert quantkit.quantize(source, out, dataset=rows)["resumed_layers"] >= 2
    quantkit.quantize(source, tmp_path / "whole", dataset=rows)
    assert tiny.contents(out) == tiny.contents(tmp_path / "whole")


def _default_interrupt():
    """A shell has its background jobs ignore the signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def filling_disk():
    """Gives a function after which the system refuses all but the first bytes of any file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda room: resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("title", "done", "room"), [("Quantizing", 2, 20_000), ("Reading the result back", 0, 100), ("Scoring", 0, 100)]
)
def test_a_disk_that_fills_during_the_run(llama, rows, out, unbroken, title, done, room):
    with pytest.raises(quantkit.QuantkitError, match="The disk took no more"), filling_disk() as fill:
        quantkit.quantize(llama, out, dataset=rows, progress=At(title, lambda: fill(room), done))
    assert not out.exists()
    assert quantkit.quantize(llama, out, dataset=rows)["resumed_layers"] >= (1 if done else 4)
    assert tiny.contents(out) == unbroken


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("step-1.json", lambda text: text.replace("q_proj.weight_packed", "x_proj.weight_packed")),
        ("step-0.json", lambda _: "[]"),
        ("job.json", lambda text: text.replace('"split": [\n      2048', '"split": [\n      64')),
        ("job.json", lambda _: "null"),
    ],
)
def test_a_record_that_is_damaged_but_parses_is_not_trusted(llama, rows, out, unbroken, name, damage):
    tiny.crash(Layer, "report", 3, lambda: quantkit.quantize(llama, out, dataset=rows))
    text = (path := work_folder(out) / name).read_text()
    path.write_text(damage(text))
    assert path.read_text() != text
    assert quantkit.quantize(llama, out, dataset=rows)["resumed_layers"] < 2
    assert tiny.contents(out) == unbroken


def test_a_shard_that_is_damaged_during_the_run_is_not_published(llama, rows, out, unbroken):
    def damage():
        path = min(work_folder(out).glob("model/*.safetensors"))
        path.write_bytes(path.read_bytes()[:-4] + b"oops")

    with pytest.raises(quantkit.QuantkitError, match="model-00001-.* changed on disk"):
        quantkit.quantize(llama, out, dataset=rows, progress=At("Reading the result back", damage))
    quantkit.quantize(llama, out, dataset=rows)
    assert tiny.contents(out) == unbroken


def test_a_second_run_is_refused_and_the_first_is_unharmed(llama, rows, out, unbroken):
    def compete():
        for settings in ({"dataset": rows}, {"method": "rtn", "force": True}):
            with pytest.raises(quantkit.QuantkitError, match="Another run is writing"):
                quantkit.quantize(llama, out, **settings)

    quantkit.quantize(llama, out, dataset=rows, progress=(progress := At("Quantizing", compete, 2)))
    assert progress.when is None and tiny.contents(out) == unbroken


def test_force_spares_a_folder_that_appears_during_the_run(llama, out):
    def appear():
        out.mkdir()
        (out / "thesis.txt").write_text("mine")

    with pytest.raises(quantkit.QuantkitError, match="quantkit did not write it"):
        quantkit.quantize(llama, out, method="rtn", force=True, progress=At("Quantizing", appear))
    assert tiny.contents(out) == {"thesis.txt": b"mine"}


def test_an_old_result_is_not_taken_for_the_new_one(llama, out):
    quantkit.quantize(llama, out, method="rtn")
    tiny.crash(Layer, "report", 3, lambda: quantkit.quantize(llama, out, method="rtn", bits=8, force=True))
    shutil.rmtree(work_folder(out) / "model")
    assert quantkit.quantize(llama, out, method="rtn", bits=8, force=True)["recipe"]["bits"] == 8


def test_an_old_result_that_was_moved_aside_comes_back(llama, out):
    quantkit.quantize(llama, out, method="rtn")
    (out / "notes.txt").write_text("mine")
    old = tiny.contents(out)
    tiny.crash(Path, "rename", 2, lambda: quantkit.quantize(llama, out, method="rtn", bits=8, force=True))
    assert not out.exists()
    tiny.crash(Layer, "report", 1, lambda: quantkit.quantize(llama, out, method="rtn", bits=3, force=True))
    assert tiny.contents(out) == old


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_really_runs_out(tmp_path, out):
    source = tiny.save(tmp_path / "wide", "llama", intermediate_size=4096, max_position_embeddings=2048)
    rows, notes = tiny.write_rows(tmp_path / "rows.jsonl", [2048] * 64), []

    def crowd(spare):
        """As another program would, once the batches are planned."""
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + spare) / torch.cuda.mem_get_info()[1]
        )

    try:
        (progress := At("Quantizing", lambda: crowd(1 << 30))).note = notes.append
        assert quantkit.quantize(source, out, dataset=rows, progress=progress)["batch_tokens"] < 64 * 2048
        assert "Out of memory" in notes[0]
        with pytest.raises(quantkit.QuantkitError, match="do not fit"):
            quantkit.quantize(source, tmp_path / "other", dataset=rows, progress=At("Quantizing", lambda: crowd(0)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("file", "entries"),
    [
        ("config.json", {"transformers_weights": "../other/model.safetensors"}),
        ("config.json", {"configuration_files": ["/other/config.4.0.json"]}),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "../other/code.Model"}}),
        ("config.json", {"quantization_config": {"quant_method": "gguf", "file": "../other.gguf"}}),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.4.0.json"]}),
        ("model.safetensors.index.json", {"weight_map": {"lm_head.weight": "/other/model.safetensors"}}),
        ("model.safetensors.index.json", {"weight_map": {"lm_head.weight": None}}),
    ],
)
def test_a_pointer_out_of_the_folder_is_refused(own_llama, out, file, entries):
    (own_llama / file).write_text(json.dumps(json.loads((own_llama / file).read_text()) | entries))
    for command in (lambda: quantkit.quantize(own_llama, out), lambda: quantkit.inspect(own_llama)):
        with pytest.raises(quantkit.QuantkitError, match=f"{file} points outside"):
            command()


def test_a_link_brings_no_foreign_file_into_a_result(llama, tmp_path, out):
    (linked := tmp_path / "linked").mkdir()
    for path in llama.iterdir():
        (linked / path.name).symlink_to(path)
    quantkit.quantize(linked, out, method="rtn")
    (tmp_path / "diary.txt").write_text("private")
    (linked / "LICENSE").symlink_to(tmp_path / "diary.txt")
    with pytest.raises(quantkit.QuantkitError, match="LICENSE points outside"):
        quantkit.quantize(linked, tmp_path / "other", method="rtn")


def test_the_weights_that_a_config_names_are_the_ones_read(own_llama, llama, out, tmp_path):
    tiny.edit_tensors(own_llama, lambda _: None)
    (own_llama / "model.safetensors").rename(own_llama / "tuned.safetensors")
    tiny.edit_config(own_llama, transformers_weights="tuned.safetensors")
    quantkit.quantize(own_llama, out, method="rtn")
    quantkit.quantize(llama, tmp_path / "plain", method="rtn")
    assert tiny.contents(out) == tiny.contents(tmp_path / "plain")
