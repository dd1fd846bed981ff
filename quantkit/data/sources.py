"""Reading records from files and from the hub."""

import csv
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import fsspec

from quantkit.errors import QuantkitError, gist
from quantkit.model.checkpoint import HUB_ID

Record = tuple[str, Any]  # where it stands, for messages, and its content

HUB_ROWS = 5000  # how far into a hub data set the sample is drawn from
TEXT = (".txt", ".text", ".md", ".raw", "")
_COMPRESSED = (".gz", ".bz2", ".xz")
_LONGEST_CELL = (1 << 31) - 1


def file_kind(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    compression = fsspec.utils.infer_compression(path.name) if path.suffix.lower() in _COMPRESSED else None
    try:
        with fsspec.filesystem("file").open(path, "rt", compression=compression, encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise QuantkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise QuantkitError(f"{path} cannot be read: {gist(error)}") from None


def file_records(path: Path) -> Iterator[Record]:
    readers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _json, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
    if (reader := readers.get(file_kind(path))) is None:
        raise QuantkitError(f"quantkit does not read {file_kind(path)} files. Use .txt, {', '.join(readers)}.")
    return reader(path)


def _broken(path: Path, line: int, problem: str) -> QuantkitError:
    return QuantkitError(f"{path}, line {line}: {problem}. Fix or remove that row.")


def _jsonl(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise _broken(path, number, f"not valid JSON ({error.msg})") from None


def _json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise _broken(path, error.lineno, f"not valid JSON ({error.msg})") from None
            yield from _jsonl(path)  # as the datasets library writes .json files
            return
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, row {number}", row


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
        file.seek(0)
        # A header of one column shows no separator, and then the file's ending decides.
        separator = max("\t,;" if file_kind(path) == ".tsv" else ",;\t", key=header.count)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            rows = (row for row in reader if any(cell.strip() for cell in row))
            names = next(rows, [])
            for row in rows:
                if any(row[len(names) :]):
                    problem = f"{len(row)} cells under a header of {len(names)} (quote text that holds {separator!r})"
                    raise _broken(path, reader.line_num, problem)
                yield f"{path}, line {reader.line_num}", dict.fromkeys(names) | dict(zip(names, row, strict=False))
        except csv.Error as error:
            raise _broken(path, reader.line_num, f"not valid CSV ({error})") from None


def _parquet(path: Path) -> Iterator[Record]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            rows = (row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (ArrowException, OSError) as error:
        raise QuantkitError(f"{path} is not a readable Parquet file: {gist(error)}") from None


def hub_records(name: str, config: str | None, split: str, least: int) -> Iterator[Record]:
    """The first rows of a hub data set, or of a folder laid out like one, streamed."""
    looks_like_file = file_kind(Path(name)) in (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")
    if not Path(name).is_dir() and (looks_like_file or not HUB_ID.fullmatch(name)):
        raise QuantkitError(f"The data file {name} does not exist.")
    from datasets import load_dataset

    try:
        rows = islice(load_dataset(name, config, split=split, streaming=True), max(HUB_ROWS, 4 * least))
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:
        raise QuantkitError(
            f"{name} is no file, and did not load as a data set (see --dataset-config and --split): {gist(error)}"
        ) from None
