"""Quantizing the table of tokens and the head, some rows at a time. Neither step makes any logits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.codec import Linear
from quantkit.grids import Quantized
from quantkit.hardware import device_memory, power_of_two
from quantkit.loopers.snapshots import Snapshots
from quantkit.loopers.work import Split, Work
from quantkit.model.activations import BATCH_TOKENS, Activations, Batch, advance, bytes_per_token, make_batches
from quantkit.model.rehearsal import head_input
from quantkit.model.shards import require_finite
from quantkit.model.stream import StreamedModel
from quantkit.processors import Problem
from quantkit.processors.exl3 import exl3
from quantkit.processors.statistics import Hessian, energy, temper
from quantkit.processors.table import DAMPING, quantize_rows
from quantkit.progress import Progress
from quantkit.ranks import Ranks
from quantkit.tables import Tables, Task

WEIGHTS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 26}


def unfinished(tables: Tables, work: Work) -> dict[int, Task]:
    """By step. The tables are a job's last."""
    steps = enumerate(tables.tasks, work.steps - len(tables.tasks))
    return {step: task for step, task in steps if step not in work.records}


def needs_states(tables: Tables, work: Work) -> bool:
    return any(task.calibrated for task in unfinished(tables, work).values())


def head_hessian(model: StreamedModel, ranks: Ranks, batches: list[Batch], hidden: Activations) -> Tensor:
    """From what the last layer hands over."""
    hessian = None
    for number, batch in enumerate(batches):
        x = batch.tokens(head_input(model, partial(model.logits, batch.ids, hidden[number][0])))
        hessian = hessian or Hessian(x.shape[1], model.device)
        hessian.add(x)
    assert hessian
    require_finite({"The input of the head": (result := ranks.sum_(hessian.finish()))})
    return temper(result, sum(ranks.gather(batches[-1].span.stop)))


def run_to_head(
    model: StreamedModel, work: Work, rows: list[Tensor], max_memory: float | None, progress: Progress
) -> Tensor:
    """The head's Hessian, for layers that stay as they are."""
    room = (device_memory(model.device, max_memory) - 4 * model.layer_bytes) // 2
    if not work.split.batch_tokens:
        fits = room // bytes_per_token(model, max(map(len, rows)))
        work.remember(split=Split(min(BATCH_TOKENS[model.device.type], power_of_two(fits))))
    batches, total = make_batches(rows, work.split.batch_tokens, model.device), len(model.layers)
    hidden = Activations(model, room, work.scratch)
    snapshots = Snapshots(work, model, [hidden], batches)
    if start := snapshots.load(total):
        progress.note(f"Resuming: the rows have passed {start} of {total} layers.")
    for index, tensors in model.read_layers(range(start, total)):
        progress.stage("Running the layers", index, total)
        advance(model, index, tensors, batches, hidden)
        snapshots.save_if_due(index + 1)
    return head_hessian(model, work.ranks, batches, hidden)


def write(tables: Tables, work: Work, hessian: Tensor | None, seed: int, progress: Progress) -> None:
    for step, task in unfinished(tables, work).items():
        if task.coded:
            linear, outcome = task.coded.read(), {"error": 0.0, "fallback": None}
        elif task.table.codec.grid.codebook and hessian is not None:
            linear, outcome = _trellis(task, hessian, seed, progress)
        else:
            linear, outcome = _quantized(task, hessian if task.calibrated else None, work.device, progress)
        work.commit_layer(step, task.table.encode(linear), {}, lambda _: None, [task.describe() | outcome])
        work.flush()


def _quantized(
    task: Task, hessian: Tensor | None, device: torch.device, progress: Progress
) -> tuple[Linear, dict[str, Any]]:
    """The weight and its codes stay on the host."""
    table, end = task.table, task.table.ends[0]
    weight = end.weight.read().T if table.transposed else end.weight.read()
    pieces, parts = weight.split(max(1, WEIGHTS_AT_ONCE[device.type] // weight.shape[1])), list[Quantized]()
    energies, fallback = torch.zeros(2, dtype=torch.float64), None
    for piece in pieces:
        progress.stage(f"Quantizing the {end.words}", len(parts), len(pieces))
        target = piece.contiguous().to(device, torch.float32)[None]
        require_finite({f"{end.source}.weight": target})
        solution = quantize_rows(target, table.codec.grid, hessian)
        energies += _energies(solution.weight(), target, hessian)
        parts.append(Quantized.combine(Tensor.cpu, solution.quantized[0]))
        fallback = fallback or solution.fallbacks.get(0)
    return Linear(Quantized.join_rows(parts)), _outcome(task, energies, fallback)


def _trellis(task: Task, hessian: Tensor, seed: int, progress: Progress) -> tuple[Linear, dict[str, Any]]:
    """All rows at once, since they share the scales of the inputs."""
    progress.stage("Quantizing the head", 0, 1)
    end = task.table.ends[0]
    require_finite({f"{end.source}.weight": (weight := end.weight.read(hessian.device)[None])})
    solution = exl3(Problem(weight, hessian, task.table.codec.grid, DAMPING), "fast", seed)
    (whole,) = solution.quantized.linears.values()
    pieces, energies = whole.split(), torch.zeros(2, dtype=torch.float64)
    for piece, target in zip(pieces, weight.split(pieces[0].shape[0], 1), strict=True):
        energies += _energies(piece.dequantize(), target.float(), hessian)
    return Linear(whole[0]), _outcome(task, energies, solution.fallbacks.get(0))


def _energies(weight: Tensor, target: Tensor, hessian: Tensor | None) -> Tensor:
    return torch.stack([energy(each, hessian).sum() for each in (weight - target, target)]).cpu()


def _outcome(task: Task, energies: Tensor, fallback: str | None) -> dict[str, Any]:
    if not energies.isfinite().all():
        raise QuantkitError(f"Quantizing {task.table.key} gave NaN or Inf. Check that the model is intact.")
    return {"error": float(energies[0].clamp(min=0) / energies[1].clamp(min=1e-30)) ** 0.5, "fallback": fallback}
