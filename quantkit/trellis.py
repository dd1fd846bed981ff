"""Matrices in EXL3's trellis codes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantkit import rings
from quantkit.rings import BLOCK, TILE


@dataclass(frozen=True)
class Trellis:
    """One Linear, or a stack: `W' = diag(inputs) H Q H diag(outputs)`, where H rotates blocks of 128.

    Its tensors are padded to such blocks.
    """

    codes: Tensor  # the rings of Q, int16 [..., K / 16, N / 16, 16 * bits]
    inputs: Tensor  # float16 [..., K]
    outputs: Tensor  # float16 [..., N]
    codebook: str
    shape: tuple[int, ...]  # rows and columns, without the padding

    @staticmethod
    def combine(change: Callable[..., Tensor], *parts: "Trellis") -> "Trellis":
        """`change`, applied to the parts' codes, and then to each kind of their scales."""
        fields = zip(*((part.codes, part.inputs, part.outputs) for part in parts), strict=True)
        codes, inputs, outputs = (change(*tensors) for tensors in fields)
        return replace(parts[0], codes=codes, inputs=inputs, outputs=outputs)

    def __getitem__(self, matrices: int | slice) -> "Trellis":
        return self.combine(lambda tensor: tensor[matrices], self)

    def split(self) -> list["Trellis"]:
        """In pieces of whole blocks of rows, that stay in a CPU's cache or take little of a GPU's memory."""
        size = max((1 << (18 if self.codes.is_cpu else 25)) // (self.inputs.numel() * BLOCK), 1) * BLOCK
        pieces = zip(self.codes.split(size // TILE, -2), self.outputs.split(size, -1), strict=True)
        return [
            replace(self, codes=codes, outputs=outputs, shape=(min(size, self.shape[0] - place * size), self.shape[1]))
            for place, (codes, outputs) in enumerate(pieces)
        ]

    def rotated(self) -> Tensor:
        """Q, in float32."""
        return rings.from_tiles(rings.lookup(rings.states(self.codes), self.codebook)).float()

    def dequantize(self) -> Tensor:
        weight = self.inputs.new_empty(*self.inputs.shape[:-1], *self.shape, dtype=torch.float32)
        pieces = self.split()
        for piece, rows in zip(pieces, weight.split(pieces[0].shape[0], -2), strict=True):
            whole = rings.mix(rings.mix(piece.rotated()).mT) * piece.inputs[..., None, :]
            rows.copy_(whole.mul_(piece.outputs[..., None])[..., : piece.shape[0], : piece.shape[1]])
        return weight


@dataclass(frozen=True)
class Trellises:
    """A stack of matrices that each hold one or more Linears on disk, by their rows."""

    linears: dict[range, Trellis]

    @staticmethod
    def of(linears: Iterable[tuple[range, Trellis]]) -> "Trellises":
        """From single Linears, in the order of their matrices."""
        stacks = defaultdict(list)
        for rows, linear in linears:
            stacks[rows].append(linear)
        return Trellises({rows: Trellis.combine(lambda *own: torch.stack(own), *each) for rows, each in stacks.items()})

    def __len__(self) -> int:
        return len(next(iter(self.linears.values())).codes)

    def __getitem__(self, index: int | slice | tuple[int | slice, slice]) -> "Trellises":
        """Some matrices, and of those the rows of some whole Linears."""
        matrices, rows = index if isinstance(index, tuple) else (index, slice(None))
        wanted = range(sum(map(len, self.linears)))[rows]
        kept = {own: linear for own, linear in self.linears.items() if own[0] in wanted}
        places = (range(wanted.index(own[0]), wanted.index(own[-1]) + 1, own.step // wanted.step) for own in kept)
        return Trellises({place: linear[matrices] for place, linear in zip(places, kept.values(), strict=True)})

    def dequantize(self) -> Tensor:
        first, *others = (linear.dequantize() for linear in self.linears.values())
        if not others:
            return first
        weight = first.new_empty(*first.shape[:-2], sum(map(len, self.linears)), first.shape[-1])
        for rows, part in zip(self.linears, (first, *others), strict=True):
            weight[..., rows.start : rows.stop : rows.step, :] = part
        return weight
