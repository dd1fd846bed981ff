"""The hidden states between two layers, in batches, kept wherever they fit."""

import copy
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quantkit.hardware import host_memory
from quantkit.model import compat
from quantkit.model.shards import list_shard, write_tensors
from quantkit.model.stream import StreamedModel

LOGITS = {"cpu": 1 << 23, "cuda": 1 << 26}  # held at a time


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, length], padded on the right
    lengths: Tensor
    real: Tensor | None  # where the tokens are in the flattened batch; None without padding
    span: slice  # which of all the tokens these are; their order does not depend on the split into batches

    def tokens(self, x: Tensor) -> Tensor:
        """`x` as one row for each token, without the padding."""
        x = x.reshape(self.ids.numel(), -1)
        return x if self.real is None else x[self.real]


def make_batches(rows: list[Tensor], most_tokens: int, device: torch.device, padding: float = 1.0) -> list[Batch]:
    """Longest rows first, with little padding; or as one batch, if that is at most `padding` times the tokens."""
    padded = len(rows) * max(map(len, rows))
    least_filled = 0.0 if padded <= min(most_tokens, padding * sum(map(len, rows))) else 0.9
    groups: list[list[Tensor]] = []
    filled = 0
    for row in sorted(rows, key=len, reverse=True):
        size = (len(groups[-1]) + 1) * len(groups[-1][0]) if groups else 0
        if not groups or size > most_tokens or filled + len(row) < least_filled * size:
            groups.append([])
            filled = 0
        groups[-1].append(row)
        filled += len(row)
    batches: list[Batch] = []
    for group in groups:
        start = batches[-1].span.stop if batches else 0
        ids, lengths = pad_sequence(group, batch_first=True), torch.tensor([len(row) for row in group])
        real = (torch.arange(ids.shape[1]) < lengths[:, None]).flatten()
        places = None if real.all() else real.nonzero()[:, 0].to(device)
        batches.append(Batch(ids.to(device), lengths, places, slice(start, start + int(lengths.sum()))))
    return batches


def logit_slices(model: StreamedModel, length: int) -> list[slice]:
    """A row in pieces whose logits are small enough to hold."""
    step = max(16, LOGITS[model.device.type] // model.vocabulary)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def bytes_per_token(model: StreamedModel, length: int) -> int:
    """A bound on the memory that a layer's forward takes for each token of a batch."""
    widest = max(max(weight.shape) for weight in model.layers.parameters() if weight.ndim > 1)
    heads = getattr(model.config, "num_attention_heads", None)
    scores = 12 * heads * length if isinstance(heads, int) and compat.uses_eager_attention(model.module) else 4 * length
    return (4 * widest + 6 * model.width) * model.dtype.itemsize + scores


class Activations:
    """One tensor for each batch: on the device while they fit in `room` bytes, then on the host, then on disk."""

    def __init__(self, model: StreamedModel, room: int, scratch: Path) -> None:
        self._device, self._scratch, self._siblings = model.device, scratch, count()
        self._room = {"device": room, "host": 0 if model.device.type == "cpu" else host_memory() // 2}
        self._places: dict[int, str] = {}
        self._tensors: dict[int, Tensor] = {}

    def sibling(self) -> "Activations":
        """An empty store that draws on the same room."""
        other = copy.copy(self)
        other._scratch = self._scratch.with_name(f"{self._scratch.name}-{next(self._siblings)}")
        other._places, other._tensors = {}, {}
        return other

    def clear(self) -> None:
        for batch, tensor in self._tensors.items():
            self._room[self._places[batch]] += tensor.nbytes
        self._places, self._tensors = {}, {}
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __getitem__(self, batch: int) -> Any:
        """None before the first layer. Always a copy or a fresh read, since some layers change their input."""
        if batch not in self._places:
            return None
        if self._places[batch] == "disk":
            return read_hidden(self._scratch, batch, self._device)
        return self._tensors[batch].to(self._device, non_blocking=True, copy=True)

    def __setitem__(self, batch: int, hidden: Tensor) -> None:
        if batch not in self._places:
            self._places[batch] = next((place for place, room in self._room.items() if room >= hidden.nbytes), "disk")
            if self._places[batch] != "disk":
                self._room[self._places[batch]] -= hidden.nbytes
        if self._places[batch] == "disk":
            write_hidden(self._scratch, batch, hidden)
        else:
            self._tensors[batch] = hidden if self._places[batch] == "device" else hidden.to("cpu", non_blocking=True)


def advance(
    model: StreamedModel, index: int, tensors: dict[str, Tensor], batches: list[Batch], hidden: Activations,
    into: Activations | None = None,
) -> None:  # fmt: skip
    """Pass every batch through layer `index`, with these weights. Outputs replace the inputs, or go `into` a store."""
    with model.holding(index, tensors):
        for number, batch in enumerate(batches):
            (into or hidden)[number] = model.run_layer(index, batch.ids, hidden[number])


def write_hidden(folder: Path, batch: int, hidden: Tensor) -> Path:
    folder.mkdir(exist_ok=True)
    write_tensors(path := folder / f"{batch}.safetensors", {"hidden": hidden.cpu()})
    return path


def read_hidden(folder: Path, batch: int, device: torch.device) -> Tensor:
    return list_shard(folder / f"{batch}.safetensors")["hidden"].read(device)
