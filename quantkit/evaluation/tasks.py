"""Task scores from lm-evaluation-harness, on the whole model with its weights packed."""

import gc
import logging
import math
import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from quantkit import extras
from quantkit.errors import QuantkitError, gist, some
from quantkit.evaluation.subject import Subject
from quantkit.hardware import total_memory, working_on
from quantkit.progress import Progress
from quantkit.recipe import Settings
from quantkit.runtime.loading import load

_YAML = (".yaml", ".yml")
_GROUP = re.compile(r"""^group: *["']?([\w.-]+)""", re.MULTILINE)  # the harness loads one only by its name
_SEED = 1234  # the harness's own for examples and for torch, so that scores match its command's


class TaskOptions(Settings):
    task_limit: int | None = Field(None, ge=1)
    task_shots: int | None = Field(None, ge=0)
    task_batch: int = Field(8, ge=1)


class Suite:
    def __init__(self, tasks: str | Path | Sequence[str | Path], options: TaskOptions) -> None:
        extras.require("tasks", "--tasks")
        given = [tasks] if isinstance(tasks, str | Path) else tasks
        names = (name for each in map(str, given) for name in ([each] if _is_file(each) else each.split(",")))
        self._names, self._options = list(dict.fromkeys(filter(None, map(str.strip, names)))), options
        if not self._names:
            raise QuantkitError("--tasks is empty. Give names such as arc_easy,hellaswag, or a task's YAML file.")
        if lost := [name for name in self._names if name.lower().endswith(_YAML) and not _is_file(name)]:
            raise QuantkitError(f"There is no task file {some(lost)}. Check the path.")

    def load(self, subjects: list[Subject]) -> None:
        """Fetch the data and try each task's prompts, so that a mistake shows before any model runs."""
        for subject in subjects:
            _ = subject.encoder().tokenizer
            if subject.result["bytes"] > total_memory(subject.device):
                raise QuantkitError(
                    f"Tasks need all of {subject.name} in memory, and {subject.device} has too little. "
                    "Use another --device, or leave out that model or --tasks."
                )
        with _harness(f"The tasks {some(self._names)} cannot be loaded"):
            import lm_eval
            from lm_eval.tasks import TaskManager

            # Indexing the harness's own thousands of files takes seconds, and of files only a group names others.
            files = {name: Path(name).expanduser() for name in self._names if _is_file(name)}
            groups = {name: found[1] for name in files if (found := _GROUP.search(files[name].read_text("utf-8-sig")))}
            named = bool(groups) or len(files) < len(self._names)
            manager = TaskManager(include_path=[files[name].parent for name in groups], include_defaults=named)
            if unknown := [name for name in self._names if name not in files and name not in manager.all_tasks]:
                raise QuantkitError(
                    f"{some(unknown)} is neither a file nor a task of the harness. `lm-eval ls tasks` lists those."
                )
            self._loaded = manager.load([groups.get(name, name) for name in self._names])
            for name, task in self._loaded["tasks"].items():
                if getattr(task, "UNSAFE_CODE", False):
                    raise QuantkitError(f"{name} runs code that the model writes. Run it with lm-eval, in a sandbox.")
                own = task.get_config("num_fewshot")  # 0 means that the task must have none
                shots = own if own == 0 or self._options.task_shots is None else self._options.task_shots
                task.set_config(key="num_fewshot", value=shots or 0)
                task.build_all_requests(limit=1)
                source = (task.config.metadata or {}).get("config_source", "")
                if _is_file(source) and not Path(source).is_relative_to(Path(lm_eval.__file__).parent):
                    _check_labels(name, task, self._options.task_limit)

    def score(self, subjects: list[Subject], progress: Progress) -> None:
        """Adds `tasks` to each one's result, with one model in memory at a time."""
        for subject in subjects:
            subject.unload()
        for subject in subjects:
            progress.note(f"Running the tasks on {subject.name}.")
            with subject.blamed(), working_on(subject.device), _harness("The tasks failed"):
                results = self._run(subject)
            subject.result["tasks"] = {name: _metrics(row) for name, row in results.items()}
            gc.collect()

    def _run(self, subject: Subject) -> dict[str, dict[str, Any]]:
        # Not `simple_evaluate`, which asks the hub about every model and would load the tasks anew.
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        logging.getLogger(HFLM.__module__).addFilter(_concerns_the_user)
        model = load(
            subject.folder, adapter=subject.adapter, device=subject.device, trust_remote_code=subject.trust_remote_code
        )
        wrapped = HFLM(model, "causal", tokenizer=subject.encoder().tokenizer, batch_size=self._options.task_batch)
        torch.manual_seed(_SEED)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)  # every model sees the same examples
        return evaluate(wrapped, self._loaded, limit=self._options.task_limit, log_samples=False)["results"]


def _check_labels(name: str, task: Any, limit: int | None) -> None:
    """The harness counts a label that names no choice as a wrong answer. Its own tasks keep that rule."""
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results:
        return
    for index, question in task.doc_iterator(limit=limit):
        choices = task.doc_to_choice(question)
        gold = (task.doc_to_text if task.multiple_input else task.doc_to_target)(question)
        for label in gold if isinstance(gold, list) else [gold]:
            if label not in (range(len(choices)) if isinstance(label, int) else choices):
                raise QuantkitError(
                    f"Question {index + 1} of {name} has the label {label!r}. "
                    f"Give a choice's text, or a whole number from 0 to {len(choices) - 1} without quotes or a point."
                )


def _concerns_the_user(record: logging.LogRecord) -> bool:
    """The harness warns twice about every model that it did not load itself."""
    return "`pretrained`" not in record.getMessage()


def _is_file(name: str) -> bool:
    return name.lower().endswith(_YAML) and Path(name).expanduser().is_file()


@contextmanager
def _harness(failure: str) -> Iterator[None]:
    """The harness prints to stdout and shuffles with Python's global generator; `datasets` reports every load."""
    from datasets import config

    state, reports = random.getstate(), config.HF_UPDATE_DOWNLOAD_COUNTS
    random.seed(0)
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        with redirect_stdout(sys.stderr):
            yield
    except QuantkitError:
        raise
    except torch.OutOfMemoryError:
        raise QuantkitError("The tasks do not fit in the device's memory. Use a smaller --task-batch.") from None
    except Exception as error:
        cause = error.__cause__ or error  # `datasets` wraps a parser's message in one that says nothing
        raise QuantkitError(f"{failure}: {type(cause).__name__}: {gist(cause)}") from error
    finally:
        random.setstate(state)
        config.HF_UPDATE_DOWNLOAD_COUNTS = reports


def _metrics(row: dict[str, Any]) -> dict[str, float | None]:
    """The harness writes `metric,filter` and `metric_stderr,filter`, and "N/A" for what it lacks."""
    metrics = {}
    for key, value in row.items():
        metric, comma, variant = key.partition(",")
        if comma:
            base = metric.removesuffix("_stderr")
            name = base + f",{variant}" * (variant != "none") + metric.removeprefix(base)
            metrics[name] = float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    return metrics
