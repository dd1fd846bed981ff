"""Starting a job: in this process, as one rank of torchrun, or in a new process for each of several devices."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from quantkit.errors import QuantkitError
from quantkit.hardware import pick_device, pick_devices
from quantkit.progress import Progress
from quantkit.ranks import RankLost, Ranks

Task = Callable[[Ranks, Progress], dict[str, Any]]  # it must be picklable
PATIENCE = timedelta(days=1)  # ranks wait for the leader to check and publish. Launchers notice one that has died
GRACE_SECONDS = 5  # to hear of the cause, once a rank has lost another


def launch(
    task: Task, device: str | None, devices: str | Sequence[str | int] | None, distributed: bool, progress: Progress
) -> dict[str, Any]:
    if devices is None:
        return _under_torchrun(task, device, progress) if distributed else task(Ranks(pick_device(device)), progress)
    if device or distributed:
        raise QuantkitError(f"--devices does not go with {'--device' if device else 'torchrun'}. Leave out one.")
    chosen = pick_devices(devices)
    return _supervise(task, chosen, progress) if len(chosen) > 1 else task(Ranks(chosen[0]), progress)


def _under_torchrun(task: Task, name: str | None, progress: Progress) -> dict[str, Any]:
    if "LOCAL_RANK" not in os.environ:
        raise QuantkitError("distributed=True is for a program that torchrun has started. On one host, use `devices`.")
    if ":" in (name or ""):
        raise QuantkitError("Under torchrun each rank takes the GPU of its number. Leave out --device.")
    gpu = pick_device(name).type == "cuda"
    return _as_rank(task, pick_device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu"), progress)


def _as_rank(task: Task, device: torch.device, progress: Progress, **meeting: Any) -> dict[str, Any]:
    """Joins the program's process group, or makes one. After an error that is left open: closing it could hang."""
    gpu, own = device.type == "cuda", not dist.is_initialized()
    with torch.cuda.device(device if gpu else -1):
        if own:
            dist.init_process_group(
                "nccl" if gpu else "gloo", timeout=PATIENCE, device_id=device if gpu else None, **meeting
            )
        ranks = Ranks(device, dist.get_rank(), dist.get_world_size())
        report = task(ranks, progress if ranks.leads else Progress())
        if own:
            dist.destroy_process_group()
    return report


def _supervise(task: Task, devices: list[torch.device], progress: Progress) -> dict[str, Any]:
    """This process only watches, so it can end all ranks at once even if they hang in an exchange."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | os.environ.copy()
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // len(devices)))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        lines: dict[Any, str] = {}
        for rank, device in enumerate(devices):
            ours, theirs = map(stack.enter_context, Pipe())
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # In a session of its own, so that Ctrl-C comes only here.
            child = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True)
            stack.enter_context(child)
            stack.callback(child.kill)
            theirs.close()
            meeting = {"init_method": Path(folder, "store").as_uri(), "rank": rank, "world_size": len(devices)}
            ours.send((pickle.dumps(task), device, meeting))
            lines[ours] = f"Rank {rank} on {device}"
        return _listen(lines, progress)


def _listen(lines: dict[Any, str], progress: Progress) -> dict[str, Any]:
    """Pass on the ranks' progress until the job ends. A rank that has only lost another is not the cause."""
    lost = None
    while ready := lines and wait(list(lines), GRACE_SECONDS if lost else None):
        line: Any
        for line in ready:
            try:
                kind, content = line.recv()
            except (EOFError, ConnectionError):
                raise QuantkitError(f"{lines[line]} has died. Run the same command to go on.") from None
            if kind == "report":
                return content
            if kind != "error":
                getattr(progress, kind)(*content)
            elif isinstance(lost := content, RankLost):
                del lines[line]
            else:
                raise content
    raise lost or RankLost


class _Relay(Progress):
    def __init__(self, line: Connection) -> None:
        self._line, self._lock = line, threading.Lock()

    def send(self, kind: str, content: Any) -> None:
        with self._lock:
            self._line.send((kind, content))

    def planned(self, summary: dict[str, Any]) -> None:
        self.send("planned", (summary,))

    def stage(self, title: str, done: int, total: int) -> None:
        self.send("stage", (title, done, total))

    def layer_finished(self, index: int, modules: list[dict[str, Any]]) -> None:
        self.send("layer_finished", (index, modules))

    def note(self, message: str) -> None:
        self.send("note", (message,))


def _supervised(line: Connection) -> None:
    """The life of a rank, which ends with its supervisor's."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            line.recv()
        os._exit(1)

    relay, (task, device, meeting) = _Relay(line), line.recv()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        relay.send("report", _as_rank(pickle.loads(task), device, relay, **meeting))
    except (QuantkitError, OSError) as error:
        relay.send("error", error)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # a usual exit would wait for the other ranks
    watcher.join()


if __name__ == "__main__":
    _supervised(Connection(int(sys.argv[1])))
