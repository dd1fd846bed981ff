"""The processes that share a job, and what they exchange. For a process that works alone, each exchange is a no-op.

Every rank must make the same exchanges in the same order.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantkit.errors import QuantkitError, gist


class RankLost(QuantkitError):
    """Another process has stopped, and will have said why if it could."""


class _OutOfMemoryElsewhere(torch.OutOfMemoryError):
    pass


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader owns the work folder, does what is not shared out, and publishes."""
        return self.rank == 0

    @property
    def alone(self) -> bool:
        return self.size == 1

    def share[Item](self, items: Sequence[Item]) -> list[Item]:
        return list(items[self.rank :: self.size])

    def sum_(self, tensor: Tensor) -> Tensor:
        """Of a contiguous tensor. All ranks get the same bits, so whatever they compute from it agrees."""
        if not self.alone:
            self._ready()
            _exchange(dist.all_reduce, tensor)
        return tensor

    def piece(self, whole: Tensor, axis: int) -> Tensor:
        """This rank's run of an axis. Runs are equally long: past the end, the last entry repeats."""
        if self.alone:
            return whole
        length = -(-whole.shape[axis] // self.size)
        places = torch.arange(self.rank * length, (self.rank + 1) * length, device=whole.device)
        return whole.index_select(axis, places.clamp_(max=whole.shape[axis] - 1))

    def joined(self, piece: Tensor, axis: int, length: int) -> Tensor:
        """The inverse of `piece`, for an axis of this length."""
        if self.alone:
            return piece
        own = piece.movedim(axis, 0).contiguous()
        whole = own.new_empty(self.size * len(own), *own.shape[1:])
        self._ready()
        _exchange(dist.all_gather, list(_bytes(whole).chunk(self.size)), _bytes(own))
        return whole[:length].movedim(0, axis).contiguous()

    def gather[Content](self, content: Content) -> list[Content]:
        """That of every rank. Tensors within it go from device to device."""
        if self.alone:
            return [content]
        (packer := _Packer(file := io.BytesIO(), self.device)).dump(content)
        outlines: list[Any] = [None] * self.size
        self._ready()
        _exchange(dist.all_gather_object, outlines, file.getvalue())
        others = {rank: _Unpacker(outlines[rank], self.device) for rank in range(self.size) if rank != self.rank}
        contents = [others[rank].load() if rank in others else content for rank in range(self.size)]
        self._ready()
        for rank in range(self.size):
            for tensor in filter(Tensor.numel, others.get(rank, packer).tensors):
                _exchange(dist.broadcast, _bytes(tensor), rank)
        return contents

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one rank runs out of memory in here, all raise that error."""
        try:
            yield
            self._ready()
        except torch.OutOfMemoryError as error:
            if not (self.alone or isinstance(error, _OutOfMemoryElsewhere)):
                self._any(True)
            raise

    def _ready(self) -> None:
        """Comes before each exchange, once its memory is allocated. A rank that has run out says so here."""
        if not self.alone and self._any(False):
            raise _OutOfMemoryElsewhere

    def _any(self, flag: bool) -> bool:
        _exchange(dist.all_reduce, self._flag.fill_(flag))
        return bool(self._flag)

    @cached_property
    def _flag(self) -> Tensor:
        """Kept, since it is needed when no memory is left."""
        return torch.zeros(1, dtype=torch.int32, device=self.device)


ALONE = Ranks(torch.device("cpu"))


def _exchange(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLost(f"Another rank has stopped ({gist(error)}). Run the same command to go on.") from None


def _bytes(tensor: Tensor) -> Tensor:
    """The backends know only some types."""
    return tensor.view(-1).view(torch.uint8)


class _Packer(pickle.Pickler):
    """Sets the tensors aside, and writes only their shapes and types."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.device, self.tensors = device, list[Tensor]()

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return None
        self.tensors.append(item.to(self.device).contiguous())
        return tuple(item.shape), item.dtype


class _Unpacker(pickle.Unpickler):
    """Makes empty tensors in their places."""

    def __init__(self, outline: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(outline))
        self.device, self.tensors = device, list[Tensor]()

    def persistent_load(self, form: Any) -> Tensor:
        self.tensors.append(torch.empty(form[0], dtype=form[1], device=self.device))
        return self.tensors[-1]
