"""The work folder beside the output, which holds a job's finished steps until all are done.

job.json            what the job is, how it is split, and what a trial for a target has measured
model/              the result so far; it has no config.json, so nothing takes it for a model
shards/             the shards, if the result is to be made of them and they are not part of it
step-N.json         says that shard N is finished: its report and the hashes of its files
step-N.safetensors  what a resumed run needs to run layer N again
sensitivity-N.*     what the backward pass measured of layer N, and its hash
rank-R/hidden-N/    a snapshot of the input to layer N, for the rows of rank R
replaced/           the earlier result, from the moment that the new one takes its place
"""

import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from quantkit.errors import QuantkitError, some
from quantkit.loopers.files import changed, hashed, read_intact, read_record, sync, write_record
from quantkit.model.shards import Entry, list_shard, write_tensors
from quantkit.ranks import Ranks


class Split(NamedTuple):
    """How much is done at once. It decides the order of sums, so a resumed run repeats it. 0 until it is chosen."""

    batch_tokens: int = 0
    solver_numbers: int = 0  # weights and Hessian entries in a chunk of experts


def work_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.quantkit-partial")


def only_cleanup_left(output: Path) -> bool:
    """Whether a run was stopped after it had published its result."""
    published = read_record(work_folder(output) / "job.json").get("published", {})
    return bool(published) and not changed(output, published)


@contextmanager
def open_work(
    output: Path, layers: int, shards: int, ranks: Ranks, job: dict[str, Any], restart: bool
) -> Iterator["Work"]:
    """Begin `job`, or resume it. Other unfinished work is an error, or with `restart` is thrown away."""
    work = Work(work_folder(output), layers, shards, ranks)
    with ExitStack() as stack:
        if ranks.leads:
            work.folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(work.folder / "lock").acquire(blocking=False))
            except Timeout:
                raise QuantkitError(
                    f"Another run is writing {output}. Wait for it, or choose another output."
                ) from None
            if work.replaced.exists() and not output.exists():  # stopped between the two renames
                work.replaced.rename(output)
            work.begin(job, restart)
        work.join()
        stack.callback(work.carriers.shutdown, cancel_futures=True)
        stack.enter_context(work.writers)  # a layer that is being written is finished, whatever stops the run
        yield work


class Work:
    """All ranks see the one folder. Only the leader writes job.json."""

    def __init__(self, folder: Path, layers: int, shards: int, ranks: Ranks) -> None:
        self.folder, self.result, self.replaced = folder, folder / "model", folder / "replaced"
        self.own = folder / f"rank-{ranks.rank}"
        self.scratch = self.own / "scratch"
        self.layers, self.steps, self.ranks, self.device = layers, shards, ranks, ranks.device
        self.records: dict[int, dict[str, Any]] = {}  # of the finished steps
        self.durable = True  # whether to wait until the disk has each shard
        self.shards = self.result
        self.behind = 1  # how many layers may wait in memory to be written
        self.writers, self.carriers = ThreadPoolExecutor(16), ThreadPoolExecutor(2)
        self._state: dict[str, Any] = {}
        self._writing: deque[Future[None]] = deque()
        self._carrying: list[Future[None]] = []

    def begin(self, job: dict[str, Any], restart: bool) -> None:
        self._state = read_record(self.folder / "job.json")
        if self._state and (changes := _differences(self._state["job"], job)):
            if not restart:
                raise QuantkitError(
                    f"{self.folder} holds unfinished work for another job: {some(changes)}. "
                    "Run the original command to finish it, or add --force to start again."
                )
            self._state = {}
        if not self._state:
            (self.folder / "job.json").unlink(missing_ok=True)
            self._clear()
            self.remember(job=job, split=Split())
        self.result.mkdir(exist_ok=True)

    def join(self) -> None:
        """Take on the leader's state, and find the steps that are finished."""
        self._state = self.ranks.gather(self._state)[0]
        if not (self.folder / "job.json").is_file():
            raise QuantkitError(f"Rank {self.ranks.rank} does not see {self.folder}. Write to a shared file system.")
        self.own.mkdir(exist_ok=True)
        records = {step: read_intact(self.folder / f"step-{step}.json") for step in self.ranks.share(range(self.steps))}
        self.records = {step: record for step, record in records.items() if record}
        self.agree()

    def agree(self) -> None:
        """Wait until every rank has written its layers, and learn of them."""
        self.flush()
        for records in self.ranks.gather(self.records.copy()):
            self.records |= records

    @property
    def split(self) -> Split:
        return Split(*self._state["split"])

    def remember(self, **entries: Any) -> None:
        self._state |= entries
        if self.ranks.leads:
            write_record(self.folder / "job.json", self._state)

    def remembered(self, key: str, make: Callable[[], Any]) -> Any:
        """What `make` gave in an earlier run, if it got that far."""
        if key not in self._state:
            self.remember(**{key: make()})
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
        self._carrying = [self.carriers.submit(carry, step) for step in steps if self.ranks.leads]

    def _commit(self, step: int, shard: dict[str, Tensor], state: dict[str, Tensor], modules: Any) -> None:
        paths = []
        for path, tensors in ((self.shard(step), shard), (self.folder / f"step-{step}.safetensors", state)):
            if tensors:
                write_tensors(draft := self.folder / f"step-{step}.draft", tensors)
                if self.durable:
                    sync(draft)
                path.parent.mkdir(exist_ok=True)
                paths.append(draft.replace(path))
        record = {
            "files": hashed(self.folder, paths),
            "tensors": {name: tensor.nbytes for name, tensor in shard.items()},
            "modules": modules,
        }
        write_record(self.folder / f"step-{step}.json", record)
        self.records[step] = record

    def flush(self, everything: bool = False, leave: int = 0) -> None:
        """Wait for all but the last `leave` layers to be written, and raise what went wrong in the background."""
        while len(self._writing) > leave:
            self._writing.popleft().result()
        for carrying in self._carrying:
            if everything or carrying.done():
                carrying.result()

    def damaged(self) -> list[str]:
        """The files of finished steps that have changed since they were written."""
        return changed(self.folder, {k: v for record in self.records.values() for k, v in record["files"].items()})

    def save_sensitivity(self, index: int, tensors: dict[str, Tensor]) -> None:
        """In the background, and like a snapshot not synced."""

        def write(tensors: dict[str, Tensor]) -> None:
            write_tensors(path := self.folder / f"sensitivity-{index}.safetensors", tensors)
            write_record(path.with_suffix(".json"), {"ranks": self.ranks.size, "files": hashed(self.folder, [path])})

        if self.ranks.leads:
            self._write_behind(write, tensors)

    def has_sensitivity(self, index: int) -> bool:
        return read_intact(self.folder / f"sensitivity-{index}.json").get("ranks") == self.ranks.size

    def sensitivity(self, index: int) -> dict[str, Entry]:
        return list_shard(self.folder / f"sensitivity-{index}.safetensors")

    def _clear(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in ("lock", "job.json"):
                path.unlink()

    def remove(self) -> None:
        self._clear()
        (self.folder / "lock").unlink(missing_ok=True)  # job.json goes last, so that `only_cleanup_left` holds
        shutil.rmtree(self.folder, ignore_errors=True)


def _to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Separate copies, since safetensors refuses tensors that share memory."""
    return {name: tensor.contiguous().to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}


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
