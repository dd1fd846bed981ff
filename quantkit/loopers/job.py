"""What `quantize` and `convert` share: check, resume or begin, run, publish."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from quantkit import __version__, kernels
from quantkit.hardware import working_on
from quantkit.loopers.files import hashing
from quantkit.loopers.output import REPORT, check_output, check_space, publish, side_bytes
from quantkit.loopers.work import Work, only_cleanup_left, open_work
from quantkit.model.checkpoint import CONFIG, Checkpoint, read_json
from quantkit.progress import Progress


@dataclass(frozen=True)
class Job:
    summary: dict[str, Any]  # the part of the report that is known beforehand
    identity: dict[str, dict[str, Any]]  # what must be the same for a run to go on from another's work
    layers: int  # the first shards
    shards: int
    disk_bytes: int
    configs: dict[str, Any]  # the content of config.json and the like, by file name
    run: Callable[[Work], dict[str, Any]]  # writes the shards, and gives the rest of the report
    settled: "Callable[[Work], Job] | None" = None  # the job to run, if it takes work to find out
    side_files: list[Path] | None = None  # those of the source to copy; by default all
    sharded: bool = True  # whether the shards are part of the result. `run` names any other files under "files"


def run_job(
    source: Checkpoint, output: str | Path, device: torch.device, force: bool, sync: bool, progress: Progress,
    prepare: Callable[[], Job],
) -> dict[str, Any]:  # fmt: skip
    started, folder = time.perf_counter(), Path(output).expanduser().resolve()
    check_output(folder, source.folder, force)
    progress.stage("Checking", 0, 1)
    with working_on(device):
        with hashing([source.folder / CONFIG, *source.shards]) as hashes:
            job = prepare()
            side_files = source.other_files()[0] if job.side_files is None else job.side_files
            check_space(folder, job.disk_bytes + side_bytes(source, side_files))
            identity = {"quantkit": {"version": __version__}, **job.identity, "source": hashes()}
        with open_work(folder, job.layers, job.shards, device, identity, restart=force) as work:
            if only_cleanup_left(folder):
                report = read_json(folder / REPORT)
            else:
                job = job.settled(work) if job.settled else job
                summary = job.summary | _machine(device) | {"resumed_layers": work.finished_layers()}
                progress.planned(summary | {"output": str(folder)})
                work.durable, work.shards = sync, work.result if job.sharded else work.folder / "shards"
                outcome = job.run(work)
                check_output(folder, source.folder, force)
                report = summary | {"seconds": time.perf_counter() - started} | outcome
                report = publish(folder, source, side_files, job.configs, work, report)
            work.remove()
    return report | {"output": str(folder)}


def _machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "kernels": kernels.on(device).NAME,
        "versions": {"quantkit": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    }
