"""llama.cpp's container. Layers are committed as shards like any others, and `writing` makes one file of them."""

from collections.abc import Iterator, Mapping

from quantkit import ggml
from quantkit.formats.codec import Codec
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable
from quantkit.formats.gguf.blocks import Blocks
from quantkit.grids import Grid
from quantkit.model.ends import End
from quantkit.model.gguf_tensors import BLOCKS, METHOD
from quantkit.model.shards import Entry


class Gguf(Format):
    name, methods, mixes, fused = METHOD, (METHOD,), True, False
    holds = ", ".join([*ggml.TYPES, *ggml.MIXES])

    def takes(self, grid: Grid) -> bool:
        return grid.name in ggml.TYPES

    def multiples(self, grid: Grid) -> tuple[int, int]:
        return 1, ggml.block_length(grid)

    def codec(self, grid: Grid) -> Codec:
        return Blocks(grid, codes=f"{BLOCKS}{grid.name}", scale=f"{BLOCKS}{grid.name}")

    def table_codec(self, ends: tuple[End, ...], grid: Grid, bytewise: bool, config: Config) -> Codec | None:
        return self.codec(grid)

    def objection(self, declaration: Declaration) -> str | None:
        quantized = {declaration.model.path(index, group.inlet) for index, group in declaration.groups}
        if reason := super().objection(declaration):
            return reason
        return "experts that are not quantized" if declaration.model.experts.keys() - quantized else None

    def config(self, declaration: Declaration) -> Config:
        return {"quant_method": self.name, "file": declaration.file}

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        for module, found, kind in (name.rpartition(f".{BLOCKS}") for name in tensors):
            if found and kind not in ggml.TYPES:
                raise Unreadable(f"blocks of {kind}")
            if found:
                yield module, self.codec(ggml.TYPES[kind])
