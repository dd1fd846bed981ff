"""Choosing the rows to calibrate or evaluate on."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from quantkit.data.documents import Document, documents
from quantkit.data.encoder import Encoder
from quantkit.data.sources import TEXT, file_kind, file_records, hub_records, open_text
from quantkit.errors import QuantkitError
from quantkit.recipe import DataOptions, validate

CORPUS = Path(__file__).parent / "calibration.jsonl.xz"
EVALUATION_TEXT = Path(__file__).parent / "evaluation.jsonl.xz"
MOST_ROWS = 16384  # candidates kept from a data set; several short ones may go into a row
HELD_OUT_ROWS, HELD_OUT_LENGTH = 4, 256
_CHARS_PER_TOKEN, _USUAL_CHARS = 32, 8  # more than any tokenizer averages on any text, and on prose or code


@dataclass(frozen=True)
class Sample:
    name: str  # never a path
    rows: list[Tensor]
    bos: str
    spare: tuple[Tensor, ...] = ()  # the next few rows of the same data

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    def describe(self) -> dict[str, Any]:
        digest = xxhash.xxh3_64()
        for row in self.rows:
            digest.update(len(row).to_bytes(8, "little") + row.numpy().tobytes())
        counts = {"rows": len(self.rows), "tokens": self.tokens, "seq_len": max(map(len, self.rows))}
        return {"dataset": self.name, **counts, "bos": self.bos, "hash": digest.hexdigest()}


def default_amount(widest: int) -> tuple[int, int]:
    """Calibration tokens and row length: 32 tokens for each column of the widest Hessian, within bounds."""
    tokens = min(max(1 << (32 * widest - 1).bit_length(), 1 << 15), 1 << 18)
    return tokens, max(512, tokens // 128)


def draw(
    options: DataOptions, encoder: Encoder, positions: int | None, tokens: int, length: int, seed: int | None
) -> Sample:
    """Rows for calibration, drawn with `seed`, or with no seed the first rows, for evaluation.

    `tokens` and `length` are the defaults for the amount and the row length.
    """
    if options.seq_len and positions and options.seq_len > positions:
        raise QuantkitError(f"--seq-len {options.seq_len} is more than the model's {positions} positions.")
    length = options.seq_len or min(length, positions or length)
    path = Path(options.dataset or (EVALUATION_TEXT if seed is None else CORPUS)).expanduser()
    local = path.is_file()
    if local and (options.dataset_config or options.split):
        raise QuantkitError("--dataset-config and --split apply to hub data sets only. Leave them out for a file.")

    found: Iterable[Document]
    if plain_text := local and file_kind(path) in TEXT:
        if options.column not in (None, "text"):
            raise QuantkitError(f"{path} is plain text and has no column '{options.column}'.")
        # Evaluation tokenizes all that it needs as one piece, so that no cut changes a token.
        needed = options.samples * length if options.samples else tokens + length
        found = _passages(path, needed * _USUAL_CHARS if seed is None else length * 4)
    else:
        split = options.split or ("test" if seed is None else "train")
        records = (
            file_records(path) if local else hub_records(str(path), options.dataset_config, split, options.samples or 0)
        )
        found = documents(records, options.column, encoder.vocabulary)
    if seed is not None:
        # A uniform draw that reads, and so checks, every row but keeps only as many as could be used.
        rng = random.Random(seed)
        found = heapq.nsmallest(max(MOST_ROWS, 16 * (options.samples or 0)), found, key=lambda _: rng.random())

    if plain_text or not options.dataset:
        rows = _packed(found, encoder, length, separate=not plain_text)
    else:
        rows = _one_each(found, encoder, length, options.seq_len or positions)
    rows = (row for row in rows if len(row) > (1 if seed is None else 0))
    chosen = list(islice(rows, options.samples) if options.samples else _up_to(rows, tokens))
    if not chosen:
        raise QuantkitError(f"{options.dataset} has no usable rows: all are empty or too short.")
    name = (path.name if path.exists() else options.dataset) if options.dataset else "built-in"
    bos = "as given" if "start" not in vars(encoder) else "one per row" if encoder.start else "none"
    spare: list[list[int]] = []
    with suppress(QuantkitError):  # a fault in rows that were not asked for stops nothing
        spare += islice(rows, 0 if seed is None else HELD_OUT_ROWS)
    return Sample(str(name), [*map(torch.tensor, chosen)], bos, tuple(map(torch.tensor, spare)))


def held_out(sample: Sample, encoder: Callable[[], Encoder], positions: int | None) -> tuple[Sample, bool]:
    """A few rows to score a result on, and whether calibration has not seen them.

    They are the sample's spare ones, or else built-in text. A model without a tokenizer gets the sample's own.
    """
    seen = {tuple(row[:HELD_OUT_LENGTH].tolist()) for row in sample.rows}
    rows = [row for row in sample.spare if len(row) > 1 and tuple(row[:HELD_OUT_LENGTH].tolist()) not in seen]
    if len(rows) < HELD_OUT_ROWS:
        with suppress(QuantkitError):
            tokens = HELD_OUT_ROWS * HELD_OUT_LENGTH
            return draw(validate(DataOptions, {}), encoder(), positions, tokens, HELD_OUT_LENGTH, seed=None), True
    return replace(sample, rows=[row[:HELD_OUT_LENGTH] for row in rows or sample.rows[:HELD_OUT_ROWS]]), bool(rows)


def _passages(path: Path, size: int) -> Iterator[Document]:
    """A text file in pieces of about `size` characters."""
    with open_text(path) as file:
        while text := file.read(size):
            if "\0" in text:
                raise QuantkitError(f"{path} is not UTF-8 text. Save it as UTF-8.")
            text += file.readline(1000)
            if text.strip():
                yield Document(str(path), text=text)


def _packed(found: Iterable[Document], encoder: Encoder, length: int, separate: bool) -> Iterator[list[int]]:
    """Full rows cut from the documents laid end to end. A short row only if there is no full one."""
    step = length - len(encoder.start)
    pending: list[int] = []
    filled = False
    for document in found:
        pending += encoder.encode(document, any_form=True) + (encoder.separator if separate else [])
        whole = len(pending) - len(pending) % step
        for start in range(0, whole, step):
            filled = True
            yield encoder.start + pending[start : start + step]
        del pending[:whole]
    if pending and not filled:
        yield encoder.start + pending


def _one_each(found: Iterable[Document], encoder: Encoder, length: int, limit: int | None) -> Iterator[list[int]]:
    """A row from the start of each document. When those run out, rows from further into the long ones."""
    long = []
    for document in found:
        if document.ids is not None:
            yield list(document.ids[:limit])
        elif ids := encoder.encode(document, most_chars=length * _CHARS_PER_TOKEN):
            yield (encoder.start + ids)[:length]
            long += [document] * (len(ids) > length)
    for document in long:
        ids, step = encoder.encode(document), length - len(encoder.start)
        yield from (encoder.start + ids[start : start + step] for start in range(step, len(ids) - step + 1, step))


def _up_to(rows: Iterable[list[int]], tokens: int) -> Iterator[list[int]]:
    for row in rows:
        yield row
        if (tokens := tokens - len(row)) <= 0:
            return
