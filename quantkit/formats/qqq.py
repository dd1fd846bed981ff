"""The container of QQQ's kernel: integers of 4 bits, which it widens to 8 and multiplies by inputs of 8."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantkit.formats import gptqmodel
from quantkit.formats.codec import Codec, Linear, Shape, pack
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable, modules_with
from quantkit.grids import Grid, Quantized
from quantkit.kernels.twins import unpack
from quantkit.model.shards import Entry
from quantkit.schemes import PER_CHANNEL, name_of

CODES, GROUP = "B", 128
MULTIPLES = 16  # of the 8-bit step. With whole ones, widening rounds nothing
_INPUTS = Grid(8, None, balanced_levels=True)


def _reordered(values: Tensor, sizes: tuple[int, ...], order: tuple[int, ...], back: bool) -> Tensor:
    """Flat, with the axes of these sizes in this order, or the other way."""
    if back:
        return values.reshape([sizes[axis] for axis in order]).permute([*map(order.index, range(len(order)))]).flatten()
    return values.reshape(sizes).permute(order).flatten()


def _channels(scales: Tensor, back: bool = False) -> Tensor:
    return _reordered(scales, (-1, 4, 4, 2), (0, 2, 1, 3), back)


def _groups(scales: Tensor) -> Tensor:
    """Its own inverse."""
    return _reordered(scales, (-1, 8, 8), (0, 2, 1), False).view(scales.shape)


@dataclass(frozen=True)
class Tiles(Codec):
    """With 8 bits in its grid, it reads the widened codes of a writer whose groups have any scales."""

    codes: str = CODES
    scale: str = "s_channel"
    unit: str = "s_group"
    grouped: bool = False

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        down, across = entry(CODES).shape
        return across // 2, down * 16

    def layout(self, shape: Shape) -> dict[str, Entry]:
        rows, columns = shape
        return {
            CODES: Entry((columns // 16, 2 * rows), torch.int32),
            self.scale: Entry((1, rows), torch.float32),
            self.unit: Entry((columns // GROUP, rows) if self.grouped else (0,), torch.float16),
        }

    def _tiled(self, codes: Tensor, shape: Shape, back: bool) -> Tensor:
        """A word holds four inputs of two outputs that are 8 apart."""
        sizes = shape[0] // 64, 4, 2, 8, shape[1] // 16, 4, 2, 2
        if self.grouped:
            return _reordered(codes, sizes, (4, 0, 3, 5, 1, 7, 2, 6), back)
        if back:
            codes = codes.view(-1, 2).flip(1)
        codes = _reordered(codes, sizes, (4, 0, 3, 5, 1, 6, 7, 2), back)
        return codes if back else codes.view(-1, 2).flip(1)

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        codes, scales = linear.weight.codes, linear.weight.scales.float()
        units, counts = scales / 16, scales.new_empty(0)
        if self.grouped:
            units, counts = self.grid.factored(scales)
            counts = _groups(counts[:, 0].T)
        tiled = self._tiled(codes if self.grouped else (codes + 16) % 16 - 8, codes.shape, back=False)
        words = pack(tiled.reshape(codes.shape[1] // 16, -1), 4)
        return {CODES: words, self.scale: _channels(units)[None], self.unit: counts.half()}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        codes = self._tiled(unpack(tensors[CODES], 4, 16 * shape[0]), shape, back=True).view(shape)
        units = _channels(tensors[self.scale].float(), back=True)[:, None]
        if not self.grouped:
            return Linear(Quantized((codes + 16) % 16 - 8, units * 16))
        counts = _groups(tensors[self.unit].float()).T
        if self.grid.bits == 4:
            return Linear(Quantized(codes, counts * units))
        return Linear(Quantized(Quantized(codes, counts).dequantize().round_().clamp_(-128, 127).to(torch.int8), units))


class Qqq(Format):
    name, methods, fused, group_sizes = "qqq", ("qqq",), False, (GROUP, PER_CHANNEL)
    holds = "w4a8 with a scale for each channel, or with groups of 128 whose scales were chosen for it"

    @property
    def half_kernels(self) -> bool:
        return True

    def fitted(self, grid: Grid) -> Grid:
        if name_of(grid) != "w4a8":
            return grid
        factored = replace(grid, multiples=MULTIPLES, dtype=torch.float32) if grid.group_size else grid
        return replace(factored, inputs=_INPUTS)

    def takes(self, grid: Grid) -> bool:
        rounds = grid.inputs and replace(grid.inputs, balanced_levels=True) == _INPUTS
        plain = bool(rounds) and name_of(grid) == "w4a8" and grid.symmetric and grid.block_rows == 1
        return plain and (grid.group_size, grid.multiples) in ((None, 0), (GROUP, MULTIPLES))

    def multiples(self, grid: Grid) -> tuple[int, int]:
        return 64, 64

    def codec(self, grid: Grid) -> Codec:
        return Tiles(grid, grouped=bool(grid.group_size))

    def objection(self, declaration: Declaration) -> str | None:
        if reason := super().objection(declaration):
            return reason
        for key, (rows, columns) in declaration.shapes.items():
            if rows % 128 and columns % 128:
                return f"the {rows} x {columns} of {key}: it takes multiples of 128 x 64 or of 64 x 128"
            if columns == declaration.grids[key].group_size:  # its reader takes that for a scale for each channel
                return f"the one group of {key}. Add --group-size -1"
        return None

    def config(self, declaration: Declaration) -> Config:
        return gptqmodel.config(self.name, declaration)

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        if declared["bits"] != 4:
            raise Unreadable(f"QQQ codes of {declared['bits']} bits")
        grid = Grid(4, None, dtype=torch.float32, inputs=_INPUTS)
        for module in modules_with(CODES, tensors):
            counts = tensors[f"{module}.s_group"].read().float()
            if not counts.numel():
                yield module, Tiles(grid)
            elif torch.equal(counts, counts.round().clamp(1, MULTIPLES)):
                yield module, Tiles(replace(grid, group_size=GROUP), grouped=True)
            else:
                yield module, Tiles(replace(grid, bits=8), grouped=True)
