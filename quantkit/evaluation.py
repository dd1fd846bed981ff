"""`quantkit.evaluate`: perplexity and distance from a reference, a layer at a time, in float32."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.data.encoder import Encoder
from quantkit.data.sampling import draw
from quantkit.errors import QuantkitError
from quantkit.formats.contents import read_contents
from quantkit.hardware import device_memory, pick_device, working_on
from quantkit.model.activations import Activations, advance, bytes_per_token, logit_slices, make_batches
from quantkit.model.checkpoint import open_checkpoint
from quantkit.model.rehearsal import rehearsal
from quantkit.model.shards import require_finite
from quantkit.model.stream import StreamedModel
from quantkit.progress import Progress
from quantkit.recipe import DataOptions, validate
from quantkit.simulation import simulate

ROWS, LENGTH = 32, 512
BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


def evaluate(
    model: str | Path,
    reference: str | Path | None = None,
    *,
    device: str | None = None,
    max_memory: float | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **data: Any,
) -> dict[str, Any]:
    """Score `model`: perplexity and, against `reference`, KL(reference || model) and top-1 agreement.

    `data` takes `dataset`, `dataset_config`, `split`, `column`, `samples` and `seq_len`.
    """
    progress = progress or Progress()
    options, target = validate(DataOptions, data), pick_device(device, max_memory)
    options = options.model_copy(update={"samples": options.samples or ROWS})
    contents = [read_contents(open_checkpoint(path)) for path in (model, reference) if path is not None]
    checkpoints = [each.dense(torch.float32) for each in contents]
    with working_on(target), tempfile.TemporaryDirectory() as scratch:
        models = [StreamedModel(checkpoint, target, torch.float32, trust_remote_code) for checkpoint in checkpoints]
        if (sizes := [each.vocabulary for each in models])[0] != sizes[-1]:
            raise QuantkitError(
                f"The model has {sizes[0]} tokens and the reference {sizes[-1]}: they cannot be compared."
            )
        positions = min((each.positions for each in models if each.positions), default=None)
        encoder = Encoder(checkpoints[0].folder, sizes[0], trust_remote_code)
        sample = draw(options, encoder, positions, ROWS * LENGTH, LENGTH, seed=None)
        for each, declared in zip(models, contents, strict=True):
            with rehearsal(each, head=True):
                pass
            simulate(each, declared)

        room = (device_memory(target, max_memory) - 4 * max(each.layer_bytes for each in models)) // 2
        per_token = bytes_per_token(models[0], max(map(len, sample.rows)))
        batches = make_batches(sample.rows, min(BATCH_TOKENS[target.type], room // per_token), target)
        states = [Activations(each, room // len(models), Path(scratch, str(n))) for n, each in enumerate(models)]
        for each, hidden, title in zip(models, states, ("Running the model", "Running the reference"), strict=False):
            for index, tensors in each.read_layers(range(len(each.layers))):
                progress.stage(title, index, len(each.layers))
                advance(each, index, tensors, batches, hidden)
        totals: list[list[float]] = []
        for number, batch in enumerate(batches):
            outputs = [hidden[number][0] for hidden in states]
            for row, length in enumerate(batch.lengths.tolist()):
                progress.stage("Scoring", len(totals), len(sample.rows))
                totals.append(_score_row(models, batch.ids[row, :length], outputs, row))
    rounds = {"activations": any(grid.inputs for grid in contents[0].grids.values()), "cache": contents[0].cache}
    simulated = [name for name, declared in rounds.items() if declared]
    return {"model": checkpoints[0].name, "simulated": simulated, **_summarize(totals), **sample.describe()}


def _score_row(models: list[StreamedModel], ids: Tensor, hidden: list[Tensor], row: int) -> list[float]:
    """The row's length, then its sums of loss and, with a reference, of that one's loss, KL and agreement."""
    sums = []
    for part in logit_slices(models[0], len(ids)):
        following = ids[part.start + 1 : part.stop + 1, None]
        logs = []
        for model, state in zip(models, hidden, strict=True):
            logits = model.logits(ids[None, part], model.piece(state, row, part))[0]
            require_finite({f"The output of {model.checkpoint.name}": logits})
            logs.append(logits.float().log_softmax(-1))
        scores = [-log.gather(1, following).sum() for log in logs]
        if len(logs) == 2:
            ours, theirs = logs
            agreed = (ours.max(-1).indices == theirs.max(-1).indices).sum()
            scores += [torch.sub(theirs, ours, out=ours).mul_(theirs.exp_()).sum(), agreed]
        sums.append(torch.stack(scores).double())
    return [len(ids), *torch.stack(sums).sum(0).tolist()]


def _summarize(totals: list[list[float]]) -> dict[str, float | None]:
    lengths, loss, *rest = torch.tensor(totals, dtype=torch.float64).T
    result: dict[str, float | None] = {}
    for name, sums in zip(("perplexity", "reference_perplexity"), (loss, *rest[:1]), strict=False):
        mean, error = _mean(sums, lengths - 1)  # a row's first token is not predicted
        value = math.exp(min(mean, 700))
        result |= {name: value, f"{name}_stderr": error and error * value}
    for place, name in enumerate(("kl", "top1_agreement"), 1):
        result[name], result[f"{name}_stderr"] = _mean(rest[place], lengths) if rest else (None, None)
    return result


def _mean(sums: Tensor, counts: Tensor) -> tuple[float, float | None]:
    """The mean over tokens and its standard error, taken over rows because a row's tokens are not independent."""
    mean, rows = float(sums.sum() / counts.sum()), len(sums)
    if rows < 2:
        return mean, None
    return mean, float((sums - mean * counts).norm() / counts.sum()) * math.sqrt(rows / (rows - 1))
