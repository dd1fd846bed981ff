"""Runs the reference once, then each checkpoint beside it, a layer at a time."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from quantkit.data.sampling import Sample, draw
from quantkit.errors import QuantkitError
from quantkit.evaluation.layers import LayerErrors
from quantkit.evaluation.scores import score
from quantkit.evaluation.subject import Subject
from quantkit.hardware import device_memory
from quantkit.model.activations import BATCH_TOKENS, Activations, Batch, advance, bytes_per_token, make_batches
from quantkit.progress import Progress
from quantkit.recipe import DataOptions

ROWS, LENGTH = 32, 512
READERS = {"cpu": 1, "cuda": 4}


def measure(
    subjects: list[Subject], reference: Subject | None, sample: Sample, limit: float | None, progress: Progress,
    layers: bool = True,
) -> None:  # fmt: skip
    """Adds the scores to each one's `result`, and with `layers` the error after each layer."""
    with tempfile.TemporaryDirectory() as scratch:
        batches, room = _plan(subjects, reference, sample, limit)
        original = errors = None
        if reference:
            room //= 2
            original = reference.model, Activations(reference.model, room, Path(scratch, "reference"))
            errors = LayerErrors(reference.model, batches, original[1].sibling()) if layers else None
            _run(reference, batches, original[1], errors.keep if errors else None, progress)
        for number, subject in enumerate(subjects):
            if number:
                subjects[number - 1].unload()
            subject.load()
            hidden = Activations(subject.model, room, Path(scratch, "model"))
            if errors:
                errors.begin(subject.model)
            _run(subject, batches, hidden, errors.compare if errors else None, progress)
            subject.result |= score((subject.model, hidden), original, batches, progress)
            subject.result["layer_errors"] = errors.end() if errors else None
            hidden.clear()
    if reference:
        reference.result |= {key: subjects[0].result[f"reference_{key}"] for key in ("perplexity", "perplexity_stderr")}


def common_rows(everyone: list[Subject], options: DataOptions) -> Sample:
    """Rows that every model can take, and that mean the same to all."""
    first, *others = everyone
    for other in others:
        if other.model.vocabulary != first.model.vocabulary:
            raise QuantkitError(
                f"{first.name} has {first.model.vocabulary} tokens and {other.name} {other.model.vocabulary}: "
                "they cannot be compared."
            )
    positions = min((each.model.positions for each in everyone if each.model.positions), default=None)
    options, encoder = options.model_copy(update={"samples": options.samples or ROWS}), first.encoder()
    sample = draw(options, encoder, positions, ROWS * LENGTH, LENGTH, seed=None)
    if sample.bos != "as given":
        # Only the ids in use, since tools rename reserved tokens.
        ids = torch.cat(sample.rows).unique().tolist()
        ours = theirs = encoder.tokenizer.convert_ids_to_tokens(ids)
        for other in others:
            with suppress(QuantkitError):  # it need not have a tokenizer
                theirs = other.encoder().tokenizer.convert_ids_to_tokens(ids)
            if theirs != ours:
                raise QuantkitError(
                    f"{first.name} and {other.name} have different tokenizers: they cannot be compared."
                )
    return sample


def _plan(
    subjects: list[Subject], reference: Subject | None, sample: Sample, limit: float | None
) -> tuple[list[Batch], int]:
    """Checks every model, and gives batches that suit all and the bytes left for hidden states."""
    first, length = subjects[0], max(map(len, sample.rows))
    if reference:
        reference.load()
    rooms, per_token = [], 1
    for subject in reversed(subjects):  # the first stays loaded for its turn
        subject.load()
        layer = max(subject.model.layer_bytes, reference.model.layer_bytes if reference else 0)
        rooms.append((device_memory(first.device, limit) - 4 * layer) // 2)
        per_token = max(per_token, bytes_per_token(subject.model, length))
        if subject is not first:
            subject.unload()
    most = min(BATCH_TOKENS[first.device.type], min(rooms) // per_token)
    return make_batches(sample.rows, most, first.device), min(rooms)


def _run(
    subject: Subject,
    batches: list[Batch],
    hidden: Activations,
    watch: Callable[[int, Activations], None] | None,
    progress: Progress,
) -> None:
    model = subject.model
    ahead = READERS[model.device.type] if len(batches) == 1 else 1  # one batch is done sooner than a layer is read
    with subject.blamed():
        for index, tensors in model.read_layers(range(len(model.layers)), ahead):
            progress.stage(f"Running {subject.name}", index, len(model.layers))
            advance(model, index, tensors, batches, hidden)
            if watch:
                watch(index, hidden)
