"""Reading records from files and from the hub."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from quantkit.errors import QuantkitError, gist
from quantkit.model.checkpoint import HUB_ID

Record = tuple[str, Any]  # where it stands, for messages, and its content

HUB_ROWS = 5000  # how far into a hub data set the sample is drawn from
TEXT = (".txt", ".text", ".md", ".raw", "")
_LONGEST_CELL = (1 << 31) - 1


def _zstd(path: Path) -> Any:
    import pyarrow  # the standard library has Zstandard only from Python 3.14 on

    return pyarrow.input_stream(path, compression="zstd")


_UNPACK: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstd}


def file_kind(path: Path) -> str:
    """The ending that says what a file holds. Editors add .txt to those that they do not know."""
    name = Path(path.name.lower())
    if name.suffix in _UNPACK and Path(name.stem).suffix:
        name = Path(name.stem)
    inner = Path(name.stem).suffix
    return inner if name.suffix == ".txt" and inner in _READERS else name.suffix


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    unpack = _UNPACK.get(path.suffix.lower())
    try:
        with io.TextIOWrapper(unpack(path) if unpack else path.open("rb"), encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise QuantkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise QuantkitError(f"{path} cannot be read: {gist(error)}") from None


def file_records(path: Path) -> Iterator[Record]:
    kind = file_kind(path)
    if kind in (".zip", ".tar", ".tgz", ".7z") or (kind == ".parquet" and path.suffix.lower() in _UNPACK):
        raise QuantkitError(f"{path} is an archive. Unpack it, and name the data file inside.")
    if kind in _UNPACK:
        raise QuantkitError(f"The name of {path} does not say what it holds. End it as in .txt{kind} or .jsonl{kind}.")
    if kind not in _READERS:
        raise QuantkitError(f"quantkit does not read {kind} files. Use .txt, {', '.join(_READERS)}.")
    return _READERS[kind](path)


def _broken(path: Path, line: int, problem: str) -> QuantkitError:
    return QuantkitError(f"{path}, line {line}: {problem}. Fix or remove that row.")


def _jsonl(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                if number == 1 and line.strip() in ("[", "{", "[{"):
                    raise QuantkitError(
                        f"{path} does not have one record on each line. End its name in .json."
                    ) from None
                raise _broken(path, number, f"not valid JSON ({error.msg})") from None


def _json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        try:
            content = json.load(file)
            rows = enumerate(content if isinstance(content, list) else [content], 1)
            return ((f"{path}, row {number}", row) for number, row in rows)
        except json.JSONDecodeError as error:
            # The datasets library writes a record on each line, also in .json files.
            if error.msg != "Extra data" or "\n" in error.doc[: error.pos].strip():
                raise _broken(path, error.lineno, f"not valid JSON ({error.msg})") from None
    return _jsonl(path)


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    with open_text(path) as file:
        # Excel's line sep=; says nothing that the header does not show.
        lines = ((above, line) for above, line in enumerate(file) if not re.fullmatch(r"(sep=.)?\s*", line))
        above, header = next(lines, (0, ""))
        # A header of one column shows no separator, and then the file's ending decides.
        separator = max("\t,;|" if file_kind(path) == ".tsv" else ",;\t|", key=header.count)
        spaced = f"{separator} " in header  # otherwise a space at the start of a cell belongs to its text
        reader = csv.reader(chain([header], file), delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            rows = (row for row in reader if any(cell.strip() for cell in row))
            names = next(rows, [])
            if twice := next((name for name in names if name.strip() and names.count(name) > 1), None):
                raise QuantkitError(f"{path} has two columns named {twice!r}. Rename one.")
            for row in rows:
                if any(cell.strip() for cell in row[len(names) :]):
                    fix = f"quote text that holds {separator!r}, and put nothing above the header"
                    problem = f"{len(row)} cells under a header of {len(names)} ({fix})"
                    raise _broken(path, above + reader.line_num, problem)
                yield f"{path}, line {above + reader.line_num}", dict(zip(names, row, strict=False))
        except csv.Error as error:
            raise _broken(path, above + reader.line_num, f"not valid CSV ({error})") from None


def _parquet(path: Path) -> Iterator[Record]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            # Without a buffer size it reads a whole row group, which is often the whole file.
            batches = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (ArrowException, OSError, UnicodeError) as error:
        raise QuantkitError(f"{path} is not a readable Parquet file: {gist(error)}") from None


_READERS = {".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _json, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}


def hub_records(name: str, config: str | None, split: str, least: int) -> Iterator[Record]:
    """The first rows of a hub data set, or of a folder laid out like one, streamed."""
    looks_like_file = file_kind(Path(name)) in (".txt", *_READERS, *_UNPACK)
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
