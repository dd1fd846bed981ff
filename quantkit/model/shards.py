"""Safetensors files: writing them, and reading them one tensor at a time."""

import errno
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantkit.errors import QuantkitError, gist

_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "U16": torch.uint16,
    "I32": torch.int32, "U32": torch.uint32, "I64": torch.int64, "U64": torch.uint64, "F16": torch.float16,
    "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip
_PIECE = 32 << 20  # bytes on their way to a GPU


@dataclass(frozen=True)
class Entry:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Stored(Entry):
    path: Path
    offset: int

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        # The library either maps the whole shard, which fails when it is larger than memory, or reads while
        # holding the GIL, which stalls the thread that feeds the GPU.
        raw = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for piece in raw.split(_PIECE):
                staged = piece if piece.is_cpu else torch.empty(len(piece), dtype=torch.uint8, pin_memory=True)
                if file.readinto(staged.numpy().data) != len(piece):
                    raise QuantkitError(f"{self.path} was cut short during the run. Restore it and run again.")
                piece.copy_(staged)
        return (raw.view(self.dtype) if self.nbytes else raw.to(self.dtype)).view(self.shape)


@dataclass(frozen=True)
class Derived(Entry):
    """A tensor computed from others as it is read."""

    sources: tuple[Entry, ...]
    compute: Callable[..., Tensor]

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        return self.compute(*(source.read(device) for source in self.sources)).contiguous()


@dataclass(frozen=True)
class Joined(Entry):
    """A tensor that is stored in pieces, each with its place in the whole."""

    pieces: tuple[tuple[Entry, tuple[int, slice]], ...]

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device=device)
        for piece, place in self.pieces:
            whole[place] = piece.read(device)
        return whole


def transposed(stack: Entry) -> Entry:
    return Derived((stack.shape[0], *stack.shape[:0:-1]), stack.dtype, (stack,), lambda tensor: tensor.mT)


def in_shards(sizes: dict[str, int], most: int = 1 << 30) -> list[list[str]]:
    """The names, in order, in shards of at most `most` bytes, or of one name."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = most
        shards[-1].append(name)
        room -= size
    return shards


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Several keys of `metadata` would be written in any order."""
    try:
        save_file(tensors, path, metadata=metadata or {"format": "pt"})
    except SafetensorError as error:
        code = int(match[1]) if (match := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(code, os.strerror(code) if match else gist(error), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes files that only their owner can read


def list_shard(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise QuantkitError(f"The shard {path} is missing. Download or copy the model again.")
    try:
        with safe_open(path, "pt", backend="pread"):  # checks the header against the file's size
            pass
    except SafetensorError as error:
        raise QuantkitError(f"{path} is truncated or damaged ({gist(error)}). Download or copy it again.") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    if unknown := {item["dtype"] for item in header.values()} - _DTYPES.keys():
        raise QuantkitError(f"{path} holds tensors of type {min(unknown)}, which quantkit cannot read.")
    return {
        name: Stored(tuple(item["shape"]), _DTYPES[item["dtype"]], path, 8 + length + item["data_offsets"][0])
        for name, item in header.items()
    }


def _is_finite(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float8_e4m3fn:  # which has only NaN, and few operations
        return (tensor.view(torch.uint8) & 0x7F).amax() < 0x7F
    return torch.stack([tensor.amin(), tensor.amax()]).isfinite().all()


def not_finite(tensors: dict[str, Tensor]) -> list[str]:
    """Waits for the device only once."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()}
    finite = [_is_finite(tensor) for tensor in floats.values()]
    return [name for name, good in zip(floats, torch.stack(finite).tolist() if finite else [], strict=True) if not good]


def require_finite(tensors: dict[str, Tensor]) -> None:
    for name in not_finite(tensors):
        raise QuantkitError(f"{name} holds NaN or Inf. Check that the model is intact.")
