"""Perplexity, KL and top-1 agreement, from the last layer's hidden states."""

import math

import torch
from torch import Tensor

from quantkit.model.activations import Activations, Batch, logit_slices
from quantkit.model.shards import require_finite
from quantkit.model.stream import StreamedModel
from quantkit.progress import Progress

Run = tuple[StreamedModel, Activations]  # a model, and what its last layer gave


def score(run: Run, reference: Run | None, batches: list[Batch], progress: Progress) -> dict[str, float | None]:
    models, states = zip(*filter(None, (run, reference)), strict=True)
    rows = sum(len(batch.lengths) for batch in batches)
    totals: list[list[float]] = []
    divergences: list[Tensor] = []
    for number, batch in enumerate(batches):
        outputs = [hidden[number][0] for hidden in states]
        for row, length in enumerate(batch.lengths.tolist()):
            progress.stage("Scoring", len(totals), rows)
            totals.append(_score_row(models, batch.ids[row, :length], outputs, row, divergences))
    tail = None
    if divergences:
        every = torch.cat(divergences)
        tail = float(every.kthvalue(math.ceil(0.99 * len(every))).values)
    return _summarize(totals) | {"kl_p99": tail}


def _score_row(
    models: tuple[StreamedModel, ...], ids: Tensor, hidden: list[Tensor], row: int, divergences: list[Tensor]
) -> list[float]:
    """The row's length, then its sums of loss and, with a reference, of that one's loss, KL and agreement.

    Each token's KL is added to `divergences`.
    """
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
            divergences.append(torch.sub(theirs, ours, out=ours).mul_(theirs.exp_()).sum(-1))
            scores += [divergences[-1].sum(), agreed]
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
