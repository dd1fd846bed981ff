"""The work folder beside the output, which holds a job's finished steps until all are done.

job.json            what the job is, how it is split, and what a trial for a target has measured
model/              the result so far; it has no config.json, so nothing takes it for a model
shards/             the shards, if the result is to be made of them and they are not part of it
step-N.json         says that shard N is finished: its report and the hashes of its files
step-N.safetensors  what a resumed run needs to run layer N again
hidden-N/           a snapshot of the input to layer N
sensitivity-N.*     what the backward pass measured of layer N, and its hash
"""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from quantkit.errors import QuantkitError, some
from quantkit.loopers.files import digest, sync, write_json
from quantkit.model.activations import Activations, read_state, write_state
from quantkit.model.shards import Entry, list_shard, write_tensors


class Split(NamedTuple):
    """How much is done at once. It decides the order of sums, so a resumed run repeats it. 0 until it is chosen."""

    batch_tokens: int = 0
    solver_numbers: int = 0  # weights and Hessian entries in a chunk of experts


def work_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.quantkit-partial")


def only_cleanup_left(output: Path) -> bool:
    """Whether a run was stopped after it had published its result."""
    folder = work_folder(output)
    return (folder / "job.json").exists() and not (folder / "model").exists() and output.exists()


@contextmanager
def open_work(
    output: Path, layers: int, shards: int, device: torch.device, job: dict[str, Any], restart: bool
) -> Iterator["Work"]:
    """Begin `job`, or resume it. Other unfinished work is an error, or with `restart` is thrown away."""
    folder = work_folder(output)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise QuantkitError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    with lock:
        work = Work(folder, layers, shards, device, job, restart)
        with work.writers, work.carriers:  # a layer that is being written is finished, whatever stops the run
            yield work


class Work:
    def __init__(
        self, folder: Path, layers: int, shards: int, device: torch.device, job: dict[str, Any], restart: bool
    ) -> None:
        self.folder, self.result, self.scratch = folder, folder / "model", folder / "scratch"
        self.layers, self.steps, self.device = layers, shards, device
        self._state = _read(folder / "job.json")
        if self._state and (changes := _differences(self._state["job"], job)):
            if not restart:
                raise QuantkitError(
                    f"{folder} holds unfinished work for another job: {some(changes)}. "
                    "Run the original command to finish it, or add --force to start again."
                )
            self._state = {}
        if not self._state:
            (folder / "job.json").unlink(missing_ok=True)
            self._clear()
            self.result.mkdir()
            self._state = {"job": job, "split": Split()}
            write_json(folder / "job.json", self._state)
        records = {step: _read(folder / f"step-{step}.json") for step in range(self.steps)}
        self.records = {step: record for step, record in records.items() if _intact(folder, record)}
        self.durable = True  # whether to wait until the disk has each shard
        self.shards = self.result
        self.behind = 1  # how many layers may wait in memory to be written
        self.writers, self.carriers = ThreadPoolExecutor(16), ThreadPoolExecutor(2)
        self._writing: deque[Future[None]] = deque()
        self._carrying: list[Future[None]] = []

    @property
    def split(self) -> Split:
        return Split(*self._state["split"])

    @split.setter
    def split(self, split: Split) -> None:
        self._state["split"] = split
        write_json(self.folder / "job.json", self._state)

    def remembered(self, key: str, make: Callable[[], Any]) -> Any:
        """What `make` gave in an earlier run, if it got that far."""
        if key not in self._state:
            self._state[key] = make()
            write_json(self.folder / "job.json", self._state)
        return self._state[key]

    def shard(self, step: int) -> Path:
        return self.shards / f"model-{step + 1:05d}-of-{self.steps:05d}.safetensors"

    def finished_layers(self) -> int:
        return next((step for step in range(self.layers) if step not in self.records), self.layers)

    def modules(self) -> list[dict[str, Any]]:
        """The rows of the report."""
        return [module for step in sorted(self.records) for module in self.records[step]["modules"]]

    def layer_tensors(self, index: int) -> dict[str, Entry]:
        files = self.records[index]["files"]
        return {name: entry for file in files for name, entry in list_shard(self.folder / file).items()}

    def tensors(self, states: bool) -> dict[str, Entry]:
        """Those of all shards, or else all the others that the steps have kept."""
        steps = ((self.records[step]["tensors"], self.layer_tensors(step)) for step in sorted(self.records))
        return {name: entry for own, found in steps for name, entry in found.items() if (name in own) != states}

    def commit_layer(
        self, index: int, shard: dict[str, Tensor], state: dict[str, Tensor], done: Callable[[Any], None], modules: Any
    ) -> None:
        """Write a layer in the background, then call `done(modules)`, in the order of the layers."""
        before = list(self._writing)[-1:]

        def write(shard: dict[str, Tensor], state: dict[str, Tensor]) -> None:
            self._commit(index, shard, state, modules)
            wait(before)
            done(modules)

        self._write_behind(write, shard, state)

    def _write_behind(self, write: Callable[..., None], *tensors: dict[str, Tensor]) -> None:
        """Call `write` on another thread, with copies on the host."""
        copies = [*map(_to_host, tensors)]
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.flush(leave=self.behind - 1)
        self._writing.append(self.writers.submit(write, *copies))

    def carry_over(self, shards: list[Callable[[], dict[str, Tensor]]]) -> None:
        """Start writing the shards after the layers, given a way to read each."""

        def carry(step: int) -> None:
            self._commit(step, shards[step - self.layers](), {}, [])

        steps = (step for step in range(self.layers, self.layers + len(shards)) if step not in self.records)
        self._carrying = [self.carriers.submit(carry, step) for step in steps]

    def _commit(self, step: int, shard: dict[str, Tensor], state: dict[str, Tensor], modules: Any) -> None:
        files = {}
        for path, tensors in ((self.shard(step), shard), (self.folder / f"step-{step}.safetensors", state)):
            if tensors:
                write_tensors(draft := self.folder / f"step-{step}.draft", tensors)
                if self.durable:
                    sync(draft)
                path.parent.mkdir(exist_ok=True)
                files[str(path.relative_to(self.folder))] = digest(draft.replace(path))
        record = {
            "files": files,
            "tensors": {name: tensor.nbytes for name, tensor in shard.items()},
            "modules": modules,
        }
        write_json(self.folder / f"step-{step}.json", record)
        self.records[step] = record

    def flush(self, everything: bool = False, leave: int = 0) -> None:
        """Wait for all but the last `leave` layers to be written, and raise what went wrong in the background."""
        while len(self._writing) > leave:
            self._writing.popleft().result()
        for carrying in self._carrying:
            if everything or carrying.done():
                carrying.result()

    def save_snapshot(self, streams: list[Activations], batches: int, layer: int) -> None:
        """Not synced: its hashes show a damaged one, and then the finished layers are run again."""
        self.flush()
        older = list(self.folder.glob("hidden-*"))
        folder, states = self.folder / f"hidden-{layer}", enumerate(product(streams, range(batches)))
        paths = [write_state(folder, place, hidden[batch]) for place, (hidden, batch) in states]
        record = {"batch_tokens": self.split.batch_tokens, "files": {path.name: digest(path) for path in paths}}
        write_json(folder / "snapshot.json", record)
        for stale in set(older) - {folder}:
            shutil.rmtree(stale)

    def load_snapshot(self, streams: list[Activations], batches: int, finished: int) -> int:
        """Fill `streams` from the latest usable snapshot, and give the layer that it is the input to."""
        for layer in range(finished, 0, -1):
            folder = self.folder / f"hidden-{layer}"
            record = _read(folder / "snapshot.json")
            if record.get("batch_tokens") == self.split.batch_tokens and _intact(folder, record):
                for place, (hidden, batch) in enumerate(product(streams, range(batches))):
                    hidden[batch] = read_state(folder, place, self.device)
                return layer
        return 0

    def save_sensitivity(self, index: int, tensors: dict[str, Tensor]) -> None:
        """In the background, and like a snapshot not synced."""

        def write(tensors: dict[str, Tensor]) -> None:
            write_tensors(path := self.folder / f"sensitivity-{index}.safetensors", tensors)
            write_json(path.with_suffix(".json"), {"files": {path.name: digest(path)}})

        self._write_behind(write, tensors)

    def has_sensitivity(self, index: int) -> bool:
        return _intact(self.folder, _read(self.folder / f"sensitivity-{index}.json"))

    def sensitivity(self, index: int) -> dict[str, Entry]:
        return list_shard(self.folder / f"sensitivity-{index}.safetensors")

    def _clear(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in ("lock", "job.json"):
                path.unlink()

    def remove(self) -> None:
        self._clear()  # job.json goes last, so that `only_cleanup_left` holds to the end
        shutil.rmtree(self.folder, ignore_errors=True)


def _to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Separate copies, since safetensors refuses tensors that share memory."""
    return {name: tensor.contiguous().to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _intact(folder: Path, record: dict[str, Any]) -> bool:
    files = record.get("files", {})
    return bool(files) and all((folder / name).is_file() and digest(folder / name) == files[name] for name in files)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = []
    for part in new:
        before, after = old.get(part) or {}, new[part] or {}
        for key in (key for key in before | after if before.get(key) != after.get(key)):
            if part in ("source", "reference"):
                changes.append(f"the {part}'s {key} has changed")
            elif key == "hash":
                changes.append("the calibration data has changed")
            else:
                changes.append(f"{part} {key} was {before.get(key)} and is now {after.get(key)}")
    return changes
