"""What every container of quantized weights provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import grid_in_words
from quantkit.formats.codec import Codec
from quantkit.formats.declaration import Declaration
from quantkit.grids import Grid
from quantkit.model.ends import End
from quantkit.model.shards import Entry
from quantkit.schemes import ENGINE_GROUPS, settings

Config = dict[str, Any]
KEY = "quantization_config"


class Unreadable(Exception):
    """A config declares something that quantkit has no decoder for. The message says what."""


class Format(ABC):
    name: str
    holds: str  # in words
    methods: tuple[str, ...]  # the values of `quant_method` that it reads
    mixes = False  # holds several grids at once
    fused = True  # its engines join q, k and v, or gate and up, which must then have one grid
    group_sizes: tuple[int, ...] = ENGINE_GROUPS  # of integers: the default is the first that fits
    cache_scales: tuple[str, str] | None = None  # the names of those of keys and values, within an attention
    scalar: tuple[int, ...] = ()  # the shape of a single number
    half_scales = False
    only_experts = False
    leaves_dense: tuple[str, ...] = ()  # the ends of the names of Linears that its engine reads only so

    @abstractmethod
    def takes(self, grid: Grid) -> bool: ...

    @abstractmethod
    def codec(self, grid: Grid) -> Codec: ...

    @abstractmethod
    def config(self, declaration: Declaration) -> Config:
        """`quantization_config`."""

    @abstractmethod
    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        """Each module that has codes."""

    @property
    def half_kernels(self) -> bool:
        """Whether some of its readers compute only in float16."""
        return self.half_scales

    def fitted(self, grid: Grid) -> Grid:
        """A scheme's grid, with only the scales that it can store."""
        return replace(grid, scale_format="half") if self.half_scales and not grid.floating else grid

    def table_codec(self, ends: tuple[End, ...], grid: Grid, bytewise: bool, config: Config) -> Codec | None:
        """For a table of tokens or a head, in a model with this config. None if the format has no form for it."""
        return None

    def with_tables(self, declared: Config, declaration: Declaration) -> Config:
        """Any tool's `quantization_config`, changed only to declare the new tables that the format has a form for."""
        return declared

    def reads(self, declared: Config) -> bool:
        return declared.get("quant_method") in self.methods

    def as_stored(self, tensors: Mapping[str, Entry]) -> "Format":
        """The variant of it that writes these tensors."""
        return self

    def cache(self, declared: Config, has_scales: bool) -> Grid | None:
        """What keys and values are rounded to."""
        return None

    def as_scalar(self, scale: Tensor) -> Tensor:
        return scale.float().reshape(self.scalar)

    def side_files(self, config: Config, declaration: Declaration) -> dict[str, Config]:
        return {}

    def bias(self, entry: Entry) -> Entry:
        """That of a quantized Linear, as it is stored."""
        return entry

    def multiples(self, grid: Grid) -> tuple[int, int]:
        """What a Linear's rows and columns must be multiples of."""
        return 1, 1

    def scattered(self, tensors: dict[str, Entry]) -> dict[str, Entry]:
        """The stored tensors, under the names that codecs give them."""
        return tensors

    def gathered(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `scattered`."""
        return shard

    def objection(self, declaration: Declaration) -> str | None:
        """Why it cannot hold this model."""
        grids = dict.fromkeys(declaration.grids.values())
        for grid in (grid for grid in grids if not self.takes(grid)):
            odd = "shuffled groups" if grid.shuffled else "rotated inputs" if grid.rounds else None
            return f"{odd or grid_in_words(settings(grid))}: it takes {self.holds}"
        if len(grids) > 1 and not self.mixes:
            return "several schemes at once"
        if declaration.cache and not self.cache_scales:
            return "the scales of a quantized cache"
        for key, (rows, columns) in declaration.shapes.items():
            tile = self.multiples(declaration.grids[key])
            if rows % tile[0] or columns % tile[1]:
                return f"the {rows} x {columns} of {key}: it takes multiples of {tile[0]} x {tile[1]}"
        return None


def modules_with(leaf: str, tensors: Mapping[str, Entry]) -> Iterator[str]:
    """Those whose tensor of this name holds codes, and not the floats of an unquantized weight."""
    for name, entry in tensors.items():
        coded = entry.dtype.itemsize == 1 or entry.dtype == torch.int32 or leaf != "weight"
        if name.endswith(f".{leaf}") and coded and len(entry.shape) > 1:
            yield name.removesuffix(f".{leaf}")
