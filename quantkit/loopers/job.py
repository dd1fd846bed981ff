"""What the commands that write a folder share: check, resume or begin, run, read back, publish."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from quantkit import __version__, kernels
from quantkit.errors import QuantkitError
from quantkit.hardware import calibration_dtype, working_on
from quantkit.loopers.files import hashing
from quantkit.loopers.output import REPORT, assemble, check_output, check_space, publish, side_bytes
from quantkit.loopers.work import Work, only_cleanup_left, open_work
from quantkit.model.checkpoint import CONFIG, Checkpoint, read_json
from quantkit.progress import Progress
from quantkit.ranks import Ranks

Report = dict[str, Any]


@dataclass(frozen=True)
class Job:
    summary: Report  # the part of the report that is known beforehand
    identity: dict[str, dict[str, Any]]  # what must be the same for a run to go on from another's work
    layers: int  # the first shards
    shards: int
    disk_bytes: int
    configs: dict[str, Any]  # the content of config.json and the like, by file name
    run: Callable[[Work], Report]  # writes the shards, and gives the leader the rest of the report
    check: Callable[[Path, Report], Report]  # reads the result's folder back, and raises unless it is sound
    settled: "Callable[[Work], Job] | None" = None  # the job to run, if it takes work to find out
    side_files: list[Path] | None = None  # those of the source to copy; by default all
    sharded: bool = True  # whether the shards are part of the result. `run` names any other files under "files"


def run_job(
    source: Checkpoint, output: str | Path, ranks: Ranks, force: bool, sync: bool, progress: Progress,
    prepare: Callable[[], Job],
) -> Report:  # fmt: skip
    started, folder = time.perf_counter(), Path(output).expanduser().resolve()
    if ranks.leads:
        check_output(folder, source.folder, force)
    progress.stage("Checking", 0, 1)
    with working_on(ranks.device), _noticing_a_full_disk(folder):
        with hashing(source.folder, ranks.share([source.folder / CONFIG, *source.shards])) as hashes:
            job = prepare()
            side_files = source.other_files()[0] if job.side_files is None else job.side_files
            if ranks.leads:
                check_space(folder, job.disk_bytes + side_bytes(source, side_files))
            files = {name: value for part in ranks.gather(hashes()) for name, value in part.items()}
        identity = {"quantkit": {"version": __version__}, **job.identity, "source": files}
        _require_alike(ranks, identity)
        with open_work(folder, job.layers, job.shards, ranks, identity, restart=force) as work:
            report: Report = {}
            if ranks.gather(ranks.leads and only_cleanup_left(folder))[0]:
                report = read_json(folder / REPORT)
            else:
                job = job.settled(work) if job.settled else job
                summary = job.summary | _machine(ranks) | {"resumed_layers": work.finished_layers()}
                progress.planned(summary | {"output": str(folder)})
                work.durable, work.shards = sync, work.result if job.sharded else work.folder / "shards"
                report = summary | job.run(work)
                if ranks.leads:
                    progress.stage("Reading the result back", 0, 1)
                    names = assemble(source, side_files, job.configs, work, report.get("files", []))
                    report |= {"check": _checked(job, work, report), "seconds": time.perf_counter() - started}
                    check_output(folder, source.folder, force)
                    report = publish(folder, work, names, report)
            if ranks.leads:
                work.remove()
        return ranks.gather(report if ranks.leads else {})[0] | {"output": str(folder)}


def _checked(job: Job, work: Work, report: Report) -> Report:
    try:
        return job.check(work.result, report)
    except BaseException:
        (work.result / CONFIG).unlink(missing_ok=True)  # so that nothing takes it for a model
        raise


def _require_alike(ranks: Ranks, identity: Report) -> None:
    """Ranks repeat parts of each solve and rely on getting the same bits."""
    threads = torch.get_num_threads() if ranks.device.type == "cpu" else None
    own = identity | _machine(ranks) | {"precision": calibration_dtype(ranks.device), "number of threads": threads}
    first, *others = ranks.gather(own)
    for rank, key in ((rank, key) for rank, other in enumerate(others, 1) for key in own if other[key] != first[key]):
        raise QuantkitError(f"Ranks 0 and {rank} differ in their {key}: {first[key]} and {others[rank - 1][key]}.")


@contextmanager
def _noticing_a_full_disk(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise QuantkitError(
            f"The disk took no more of {output} ({error.strerror}). Make room, and run the same command to go on."
        ) from None


def _machine(ranks: Ranks) -> Report:
    device = ranks.device
    return {
        "ranks": ranks.size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "kernels": kernels.on(device).NAME,
        "versions": {"quantkit": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    }
