"""Saving the hidden states between layers, so that a resumed run need not pass the rows through all finished ones.

Snapshots are not synced: their hashes show a damaged one, and then the finished layers are run again.
"""

import shutil
import time
from collections.abc import Iterator
from itertools import product

from quantkit.loopers.files import hashed, read_intact, write_record
from quantkit.loopers.work import Work
from quantkit.model.activations import Activations, Batch, read_state, state_width, write_state
from quantkit.model.stream import StreamedModel

BYTES_PER_SECOND = 20e6  # snapshots are spaced out to average this rate, which costs a few percent of the time


class Snapshots:
    """Each rank keeps its own, and may go on from another layer than the others."""

    def __init__(self, work: Work, model: StreamedModel, streams: list[Activations], batches: list[Batch]) -> None:
        self._work, self._streams, self._batches = work, streams, len(batches)
        self._split = [work.split.batch_tokens, work.ranks.size]
        numbers = work.ranks.size * len(streams) * sum(batch.ids.numel() for batch in batches) * state_width(model)
        self._interval, self._saved = numbers * model.dtype.itemsize / BYTES_PER_SECOND, time.monotonic()

    def _places(self) -> Iterator[tuple[int, tuple[Activations, int]]]:
        return enumerate(product(self._streams, range(self._batches)))

    def load(self, finished: int) -> int:
        """Fill the streams from the latest usable snapshot, and give the layer that it is the input to."""
        for layer in range(finished, 0, -1):
            folder = self._work.own / f"hidden-{layer}"
            if read_intact(folder / "snapshot.json").get("split") == self._split:
                for place, (hidden, batch) in self._places():
                    hidden[batch] = read_state(folder, place, self._work.device)
                self._saved = time.monotonic()
                return layer
        return 0

    def save_if_due(self, layer: int) -> None:
        if time.monotonic() - self._saved <= self._interval:
            return
        self._work.flush()
        folder, older = self._work.own / f"hidden-{layer}", set(self._work.own.glob("hidden-*"))
        paths = [write_state(folder, place, hidden[batch]) for place, (hidden, batch) in self._places()]
        write_record(folder / "snapshot.json", {"split": self._split, "files": hashed(folder, paths)})
        for stale in older - {folder}:
            shutil.rmtree(stale)
        self._saved = time.monotonic()
