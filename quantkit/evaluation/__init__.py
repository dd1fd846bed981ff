"""`quantkit.evaluate` and `quantkit.compare`: size, perplexity, distance from a reference, and task scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError, gist, require_positive
from quantkit.evaluation.passes import common_rows, measure
from quantkit.evaluation.plot import check_plot, save_plot
from quantkit.evaluation.subject import Subject, distinct_names
from quantkit.evaluation.tasks import Suite, TaskOptions
from quantkit.hardware import pick_device, working_on
from quantkit.model.checkpoint import open_checkpoint
from quantkit.progress import Progress
from quantkit.recipe import DataOptions, validate


def evaluate(model: str | Path, reference: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """`compare` for one model, with its scores at the top level."""
    result = compare([model], reference, **options)
    return result.pop("models")[0] | result


def compare(
    models: Sequence[str | Path],
    reference: str | Path | None = None,
    *,
    adapter: str | Path | None = None,
    tasks: str | Path | Sequence[str | Path] | None = None,
    task_limit: int | None = None,
    task_shots: int | None = None,
    task_batch: int | None = None,
    plot: str | Path | None = None,
    device: str | None = None,
    max_memory: float | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **data: Any,
) -> dict[str, Any]:
    """Score `models` on the same tokens: perplexity and, against `reference`, KL, top-1 agreement and layer errors.

    `adapter` is for each of `models`, as in `load`. `data` takes `dataset`, `dataset_config`, `split`, `column`,
    `samples` and `seq_len`.
    """
    progress = progress or Progress()
    require_positive(max_memory=max_memory)
    options, target = validate(DataOptions, data), pick_device(device)
    if isinstance(models, str | Path) or not models:
        raise QuantkitError("Give a list of one or more models.")
    picture = None if plot is None else check_plot(Path(plot), reference is not None)
    settings = validate(TaskOptions, {"task_limit": task_limit, "task_shots": task_shots, "task_batch": task_batch})
    if tasks is None and settings.model_fields_set:
        raise QuantkitError("--task-limit, --task-shots and --task-batch apply to tasks only. Add --tasks.")
    suite = None if tasks is None else Suite(tasks, settings)

    checkpoints = [open_checkpoint(model) for model in models]
    named = [(*each, adapter) for each in zip(distinct_names(checkpoints), checkpoints, strict=True)]
    if reference is not None:
        named.append(((opened := open_checkpoint(reference)).name, opened, None))
    everyone = [Subject(*each, target, trust_remote_code) for each in named]
    subjects, original = (everyone, None) if reference is None else (everyone[:-1], everyone[-1])
    if suite:
        suite.load(everyone)

    with working_on(target):
        measure(subjects, original, sample := common_rows(everyone, options), max_memory, progress)
    if suite:
        suite.score(everyone, progress)
    rows = [each.result for each in subjects]
    result: dict[str, Any] = {"models": rows, "reference": original and original.result, "plot": None}
    if picture:
        try:
            save_plot(picture, result)
            result["plot"] = str(picture)
        except OSError as error:  # the scores took too long to lose
            progress.note(f"The plot could not be written: {gist(error)}")
    return result | sample.describe()
