"""Reading a result back before it is published: is it what was planned, and is it still close to the original?"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from quantkit.data.sampling import Sample, held_out
from quantkit.errors import QuantkitError, some
from quantkit.evaluation.passes import measure
from quantkit.evaluation.subject import Subject
from quantkit.formats.contents import Contents, read_contents
from quantkit.grids import Grid
from quantkit.hardware import calibration_dtype
from quantkit.model.checkpoint import Checkpoint, open_checkpoint
from quantkit.model.shards import Entry
from quantkit.progress import Progress

SPOT_CHECKS = 8  # Linears


def _rejected(fault: str) -> QuantkitError:
    return QuantkitError(f"The result is not published, because it is not what was planned: {fault}")


def open_result(folder: Path) -> Checkpoint:
    return replace(open_checkpoint(folder), name="the result")


def read_back(
    result: Checkpoint, linears: Mapping[str, tuple[tuple[int, ...], Grid]], others: Mapping[str, Entry], trusted: bool
) -> Contents:
    """It must hold just these `linears`, each with its shape and grid, and all `others` in their shapes."""
    try:
        contents = read_contents(result, trusted)
    except QuantkitError as error:
        raise _rejected(str(error)) from None
    found = {key: _form(coded.shape, coded.codec.grid) for key, coded in contents.linears.items()}
    found |= {key: contents.rest.tensors[key].shape for key in others if key in contents.rest.tensors}
    planned = {key: _form(*each) for key, each in linears.items()} | {key: each.shape for key, each in others.items()}
    if wrong := [key for key in planned | found if planned.get(key) != found.get(key)]:
        raise _rejected(f"{some(wrong)}; the first is {found.get(wrong[0])} and should be {planned.get(wrong[0])}.")
    return contents


def _form(shape: tuple[int, ...], grid: Grid) -> Any:
    return f"{' x '.join(map(str, shape))} at {grid.bits} bits with {grid.tiles(*shape[-2:])} scales"


def spot_check(contents: Contents, source: Checkpoint, modules: list[dict[str, Any]], device: torch.device) -> None:
    """Without data, a few Linears are decoded, and must be as close to the source as they were before packing."""
    plain = [row for row in modules if row["name"] in contents.linears and f"{row['name']}.weight" in source.tensors]
    for row in plain[:: len(plain) // SPOT_CHECKS + 1]:
        wanted = source.tensors[f"{row['name']}.weight"].read(device).float()
        missed = contents.linears[row["name"]].read(device).dequantize().sub_(wanted).norm()
        if not missed <= (1.1 * row["error"] + 1e-3) * wanted.norm():
            raise _rejected(f"{row['name']} decodes {missed / wanted.norm():.1%} off, not {row['error']:.1%}.")


def most_kl(grids: Iterable[Grid]) -> float:
    """In nats. By the narrowest of these widths, at which even a small model loses about half as much at worst."""
    bits = min(min(grid.bits, grid.inputs.bits if grid.inputs else 16) for grid in grids)
    return max(2.0 ** (5 - bits), 0.5)


@dataclass(frozen=True)
class Judge:
    """Scores a result on rows that it was not calibrated on."""

    device: torch.device
    trust_remote_code: bool
    max_kl: float | None  # in place of `most_kl`
    progress: Progress

    def score(
        self, result: Checkpoint, original: Checkpoint, sample: Sample, grids: Iterable[Grid],
        adapter: Path | None = None,
    ) -> dict[str, Any]:  # fmt: skip
        limit, device, dtype = self.max_kl or most_kl(grids), self.device, calibration_dtype(self.device)
        scores = self._measure(result, original, sample, adapter, device, dtype)
        if scores["kl"] > limit and dtype != torch.float32:  # some models are that noisy in bfloat16
            scores = self._measure(result, original, sample, adapter, device, torch.float32)
        if scores["kl"] > limit:
            why = "--max-kl allows" if self.max_kl else "its bit width explains"
            raise QuantkitError(
                f"The result is not published: its KL from {original.name} is {scores['kl']:.3g} nats, and {why} at "
                f"most {limit:g}. Try other settings with --force, or accept the finished work with a higher --max-kl."
            )
        return scores | {"reference": original.name, "most_kl": limit}

    def _measure(
        self, result: Checkpoint, original: Checkpoint, sample: Sample, adapter: Path | None, device: torch.device,
        dtype: torch.dtype,
    ) -> dict[str, Any]:  # fmt: skip
        def on(device: torch.device) -> dict[str, Any]:
            subject = Subject(result.name, result, adapter, device, self.trust_remote_code, dtype)
            reference = Subject(original.name, original, None, device, self.trust_remote_code, dtype)
            rows, unseen = held_out(sample, reference.encoder, reference.model.positions)
            measure([subject], reference, rows, None, self.progress, layers=False)
            scores = {key: subject.result[key] for key in ("kl", "top1_agreement")}
            return scores | {"dataset": rows.name, "tokens": rows.tokens, "held_out": unseen}

        if device.type == "cuda":
            with suppress(torch.OutOfMemoryError):
                return on(device)
            self.progress.note("The check of the result does not fit on the GPU, so it runs on the CPU.")
        return on(torch.device("cpu"))
