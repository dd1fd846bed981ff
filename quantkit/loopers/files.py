"""Writing files so that a crash leaves the old one or the new one, and telling whether a file has changed."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

_PIECE = 64 << 20


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    sync(draft)
    draft.replace(path)


def _seal(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def write_record(path: Path, content: dict[str, Any]) -> None:
    """JSON with its own hash."""
    write_json(path, {"content": content, "hash": _seal(content)})


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
        return record["content"] if record["hash"] == _seal(record["content"]) else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def read_intact(path: Path) -> dict[str, Any]:
    """A record whose "files" are `hashed` from its folder. Empty too if one of those has changed."""
    record = read_record(path)
    return {} if changed(path.parent, record.get("files", {})) else record


def hashed(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {str(path.relative_to(folder)): digest(path) for path in paths}


def changed(folder: Path, files: dict[str, str]) -> list[str]:
    """Those of the `hashed` files that are gone or different."""
    with hashing(folder, (folder / name for name in files if (folder / name).is_file())) as hashes:
        found = hashes()
    return [name for name in files if found.get(name) != files[name]]


def _hash_piece(path: Path, start: int) -> bytes:
    hashed, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while file.tell() < start + _PIECE and (size := file.readinto(buffer[: start + _PIECE - file.tell()])):
            hashed.update(buffer[:size])
    return hashed.digest()


def _pieces(path: Path) -> range:
    return range(0, path.stat().st_size, _PIECE)


def digest(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(_hash_piece(path, start) for start in _pieces(path)))


@contextmanager
def hashing(folder: Path, paths: Iterable[Path]) -> Iterator[Callable[[], dict[str, str]]]:
    """`hashed` for large files, in the background. The function that it gives waits for them."""
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        jobs = {
            str(path.relative_to(folder)): [pool.submit(_hash_piece, path, start) for start in _pieces(path)]
            for path in paths
        }
        yield lambda: {name: xxhash.xxh3_128_hexdigest(b"".join(j.result() for j in js)) for name, js in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
