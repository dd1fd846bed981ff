"""Several processes on one job. They run on the CPU with gloo, or share the one GPU that a machine may have."""

import json
import pickle
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import tiny
import torch

import quantkit
from quantkit.loopers.work import work_folder
from quantkit.progress import Progress

# Starting ranks takes longer than these jobs, so one launch runs them all.
PROGRAM = """
import os, pickle, sys, torch, torch.distributed as dist, quantkit
from quantkit.loopers.layer import Layer
from quantkit.model.stream import StreamedModel

dist.init_process_group("gloo")
rank, run, keep, solved = dist.get_rank(), StreamedModel.run_layer, Layer._keep, []
os.environ["LOCAL_RANK"] = "0"  # one GPU is enough

def cramped(self, index, ids, state):
    if name == "cramped" and rank == 1 and index == 2 and ids.numel() > 128:
        raise torch.OutOfMemoryError
    return run(self, index, ids, state)

def counted(self, group, solution, *rest):
    solved.append((self.index, len(solution.quantized) * bool(group.experts)))
    keep(self, group, solution, *rest)

StreamedModel.run_layer, Layer._keep, outcomes = cramped, counted, {}
for name, (source, settings) in pickle.load(open(sys.argv[1], "rb")).items():
    solved.clear()
    outcomes[name] = quantkit.quantize(source, f"{sys.argv[2]}/{name}", distributed=True, **settings), solved.copy()
pickle.dump(outcomes, open(f"{sys.argv[2]}/rank-{rank}", "wb"))
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
CALIBRATED = {
    "balanced": ("llama", {"embedding_bits": 8}),
    "cramped": ("llama", {"effort": "fast"}),
    "best": ("llama", {"effort": "best", "symmetric": False}),
    "awq": ("llama", {"method": "awq", "adapter_rank": 4}),
    "nvfp4": ("llama", {"scheme": "nvfp4", "kv_cache": "fp8", "max_memory": 1e-6}),
    "target": ("llama", {"target_bits": 3.6, "effort": "fast"}),
    "experts": ("experts", {}),
    "fp8-experts": ("experts", {"scheme": "fp8-tensor", "max_memory": 1e-6}),
    "exl3": ("small", {"method": "exl3", "bits": 2, "effort": "fast", "head_bits": 16, "rules": [
        {"match": "mlp", "skip": True}]}),
}  # fmt: skip
DATA_FREE = {"rtn": ("llama", {"method": "rtn", "embedding_bits": 8}), "fp8": ("experts", {"method": "fp8"})}


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    return subprocess.run([*TORCHRUN, "--master-port", port, *map(str, arguments)], capture_output=True, text=True)


def test_two_ranks_do_as_well_as_one(llama, tmp_path):
    moe = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    sources = {
        "llama": llama,
        "experts": tiny.save(tmp_path / "models" / "experts", "qwen3_moe", **moe),
        "small": tiny.save(tmp_path / "models" / "small", "llama", num_hidden_layers=1),
    }
    rows, unseen = tiny.write_rows(tmp_path / "rows.jsonl", [64] * 16 + [9]), torch.arange(1024).view(16, 64) * 7 % 509
    jobs = {name: (sources[kind], settings | {"dataset": rows}) for name, (kind, settings) in CALIBRATED.items()}
    jobs |= {name: (sources[kind], settings) for name, (kind, settings) in DATA_FREE.items()}
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    (tmp_path / "program.py").write_text(PROGRAM)
    done = torchrun(tmp_path / "program.py", tmp_path / "jobs", two := tmp_path / "two")
    assert done.returncode == 0, done.stderr
    first, second = (pickle.loads((two / f"rank-{rank}").read_bytes()) for rank in range(2))

    (scored := tmp_path / "unseen.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in unseen.tolist()))
    for name, (source, settings) in jobs.items():
        alone, report = quantkit.quantize(source, one := tmp_path / "one" / name, **settings), first[name][0]
        assert report["ranks"] == 2 and report["modules"] == second[name][0]["modules"], name
        assert len(report["modules"]) == len(alone["modules"]), name
        if name in DATA_FREE:
            assert tiny.contents(two / name) == tiny.contents(one), name
            continue
        ours, theirs = (row["kl"] for row in quantkit.compare([two / name, one], source, dataset=scored)["models"])
        assert ours == pytest.approx(theirs, rel=0.15), name
        # The first Linear's inputs do not depend on any rounding, so its error shows whether all rows were counted.
        if name not in ("best", "target"):
            assert report["modules"][0]["error"] == pytest.approx(alone["modules"][0]["error"], rel=0.01), name
        assert sum(report["tokens_per_expert"].values()) == sum(alone["tokens_per_expert"].values()), name

    assert first["cramped"][0]["batch_tokens"] < first["balanced"][0]["batch_tokens"]
    assert [{layer for layer, _ in each["rtn"][1]} for each in (first, second)] == [{0, 2}, {1, 3}]
    assert [sum(count for _, count in each["experts"][1]) for each in (first, second)] == [2 * 2 * 2, 2 * 2 * 3]


def test_the_command_under_torchrun_answers_once(llama, rows, out):
    done = torchrun("-m", "quantkit", "quantize", llama, "-o", out, "--dataset", rows, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ranks"] == 2 and done.stderr.count("Linears to quantize") == 1
    assert list(out.parent.iterdir()) == [out]


def test_a_killed_rank_ends_the_job_and_leaves_it_resumable(tmp_path, rows, out):
    source = tiny.save(tmp_path / "deep", "llama", num_hidden_layers=16)

    class Killer(Progress):
        def layer_finished(self, index, modules):
            if index == 1:
                self.ranks = [each for each in psutil.Process().children() if "quantkit.launch" in each.cmdline()]
                max(self.ranks, key=lambda each: each.create_time()).kill()

    def job(folder, **options):
        return quantkit.quantize(source, folder, dataset=rows, devices="cpu,cpu", **options)

    with pytest.raises(quantkit.QuantkitError, match=r"Rank \d on cpu has died"):
        job(out, progress=(killer := Killer()))
    assert len(killer.ranks) == 2 and not any(each.is_running() for each in killer.ranks) and not out.exists()
    shutil.copytree(work_folder(out), work_folder(alone := tmp_path / "alone"))
    assert 2 <= job(out)["resumed_layers"] < 16
    unbroken = job(whole := tmp_path / "whole")
    assert tiny.contents(out) == tiny.contents(whole)
    finished = quantkit.quantize(source, alone, dataset=rows, device="cpu")
    assert finished["resumed_layers"] >= 2
    assert finished["check"]["kl"] == pytest.approx(unbroken["check"]["kl"], rel=0.3)


def test_a_mistake_reaches_the_caller_once(llama, rows, out):
    with pytest.raises(quantkit.QuantkitError, match="2 ranks need at least 4 rows"):
        quantkit.quantize(llama, out, dataset=rows, samples=3, devices=["cpu", "cpu"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "0,99"}, "no device 'cuda:"),
        ({"devices": ""}, "takes different GPUs"),
        ({"devices": "cpu,cpu", "device": "cpu"}, "does not go with --device"),
        ({"distributed": True}, "torchrun"),
    ],
)
def test_bad_devices(llama, out, options, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize(llama, out, **options)
