"""The hidden states between two layers, in batches, kept wherever they fit."""

import copy
import math
import os
import shutil
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from quantkit.hardware import host_memory
from quantkit.model import compat
from quantkit.model.experts import Stacked
from quantkit.model.handover import State
from quantkit.model.rehearsal import TOKENS
from quantkit.model.shards import list_shard, write_tensors
from quantkit.model.stream import StreamedModel, Weight

LOGITS = {"cpu": 1 << 23, "cuda": 1 << 26}  # held at a time
BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # at most, where layers are only run
PIECE = 16384  # tokens at a time, where a step needs a copy of them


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


def middle_token(lengths: Tensor) -> int:
    """Where to halve rows of these lengths. The halves share no row, since a row's tokens are not independent."""
    starts = lengths.cumsum(0) - lengths
    return int(starts[(2 * starts - lengths.sum()).abs().argmin()])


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
    linears = (module for module in model.layers.modules() if isinstance(module, nn.Linear | Stacked))
    widest = max((max(linear.weight.shape[-2:]) for linear in linears), default=4 * model.width)  # GPT-2 has none
    heads = model.size("num_attention_heads")
    scores = 12 * heads * length if heads and compat.uses_eager_attention(model.config) else 4 * length
    return (4 * widest + 6 * state_width(model)) * model.dtype.itemsize + scores


def state_width(model: StreamedModel) -> int:
    """The most numbers for each token that a layer hands over."""
    states = (each.save(each.output, each.mappings) for each in model.handovers)
    return max(sum(map(Tensor.numel, state)) for state in states) // (2 * TOKENS)


class Activations:
    """One state for each batch: on the device while they fit in `room` bytes, then on the host, then on disk."""

    def __init__(self, model: StreamedModel, room: int, scratch: Path) -> None:
        self._device, self._scratch, self._siblings = model.device, scratch, count()
        host = 0 if model.device.type == "cpu" else host_memory() // 2
        self._room = {"device": room, "host": host, "disk": math.inf}
        self._places: dict[int, tuple[str, int]] = {}
        self._tensors: dict[int, State] = {}

    def sibling(self) -> "Activations":
        """An empty store that draws on the same room."""
        other = copy.copy(self)
        other._scratch = self._scratch.with_name(f"{self._scratch.name}-{next(self._siblings)}")
        other._places, other._tensors = {}, {}
        return other

    def clear(self) -> None:
        for place, size in self._places.values():
            self._room[place] += size
        self._places, self._tensors = {}, {}
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _reserve(self, key: int, size: int) -> str:
        place, held = self._places.get(key, ("disk", 0))
        self._room[place] += held
        place = next(place for place, room in self._room.items() if room >= size)
        self._room[place] -= size
        self._places[key] = place, size
        return place

    def __getitem__(self, batch: int) -> State:
        """Empty before the first layer. Always a copy or a fresh read, since some layers change their input."""
        if batch not in self._places:
            return []
        if self._places[batch][0] == "disk":
            return read_state(self._scratch, batch, self._device)
        return [tensor.to(self._device, non_blocking=True, copy=True) for tensor in self._tensors[batch]]

    def __setitem__(self, batch: int, state: State) -> None:
        place = self._reserve(batch, sum(tensor.nbytes for tensor in state))
        self._tensors.pop(batch, None)
        if place == "disk":
            write_state(self._scratch, batch, state)
        else:
            self._tensors[batch] = state if place == "device" else [t.to("cpu", non_blocking=True) for t in state]

    def table(self, rows: int, like: Tensor) -> Tensor:
        """A matrix with the columns and type of `like`, to be read by rows, which takes up room until `clear`."""
        key, shape = -1 - len(self._places), (rows, like.shape[1])
        place = self._reserve(key, math.prod(shape) * like.itemsize)
        if place != "disk":
            return like.new_empty(shape, device=self._device if place == "device" else "cpu")
        self._scratch.mkdir(exist_ok=True)
        with (path := self._scratch / f"table{key}").open("wb") as file:
            if sys.platform == "linux":  # a mapped file that finds the disk full ends the process without a word
                os.posix_fallocate(file.fileno(), 0, math.prod(shape) * like.itemsize)
        return torch.from_file(str(path), shared=True, size=math.prod(shape), dtype=like.dtype).view(shape)


def advance(
    model: StreamedModel, index: int, tensors: dict[str, Weight], batches: list[Batch], hidden: Activations,
    into: Activations | None = None,
) -> None:  # fmt: skip
    """Pass every batch through layer `index`, with these weights. Outputs replace the inputs, or go `into` a store."""
    with model.holding(index, tensors):
        for number, batch in enumerate(batches):
            (into or hidden)[number] = model.run_layer(index, batch.ids, hidden[number])


def write_state(folder: Path, batch: int, state: State) -> Path:
    folder.mkdir(exist_ok=True)
    tensors = {str(place): tensor.to("cpu", copy=place > 0) for place, tensor in enumerate(state)}
    write_tensors(path := folder / f"{batch}.safetensors", tensors)
    return path


def read_state(folder: Path, batch: int, device: torch.device) -> State:
    entries = list_shard(folder / f"{batch}.safetensors")
    return [entries[str(place)].read(device) for place in range(len(entries))]
