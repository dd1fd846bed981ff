"""A quantized table of tokens or head, and taking its name out of the lists in a config."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from quantkit.formats.codec import Codec, Linear, Shape
from quantkit.model.ends import End


@dataclass(frozen=True)
class Table:
    ends: tuple[End, ...]  # what it serves as. It is stored under the name of the first
    codec: Codec
    shape: Shape  # of its codes
    native: bool = True  # whether the format's own config declares it
    lends: bool = False  # the tied head has a copy of the scales, since transformers ties only the codes
    kept: bool = False  # as the source has it

    @property
    def key(self) -> str:
        return self.ends[0].key

    @property
    def tied(self) -> bool:
        return len(self.ends) > 1

    @property
    def transposed(self) -> bool:
        """GPTQ stores a table as a Linear whose inputs are the tokens."""
        return self.ends[0].part == "input" and self.codec.codes == "qweight"

    @property
    def declared(self) -> tuple[End, ...]:
        return self.ends[: 1 + self.lends]

    @property
    def nbytes(self) -> int:
        layout = self.codec.layout(self.shape)
        return sum(entry.nbytes for entry in layout.values()) + self.lends * layout[self.codec.scale].nbytes

    def serves(self, part: str) -> bool:
        return any(end.part == part for end in self.ends)

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        """Its tensors, by their whole names."""
        tensors, scale = self.codec.encode(linear), self.codec.scale
        lent = {f"{end.key}.{scale}": tensors[scale] for end in self.declared[1:]}
        return {f"{self.key}.{leaf}": tensor for leaf, tensor in tensors.items()} | lent


def is_transposed_table(module: str, tokens: int, config: dict[str, Any]) -> bool:
    """Whether GPTQ's tensors of this name, with this many inputs, are a table of tokens."""
    sizes = (each.get("vocab_size") for each in (config, config.get("text_config") or {}))
    return bool(re.search("embed|wte", module.rpartition(".")[2])) and tokens in sizes


def picks(entry: str, names: Iterable[str], mark: str = "re:") -> bool:
    """Whether an entry of a config stands for any of these modules. After `mark` comes a regular expression."""
    return any(re.match(entry[len(mark) :], name) if entry.startswith(mark) else entry == name for name in names)


def excepting(entry: str, end: End, modules: set[str], mark: str = "re:") -> str | None:
    """The entry, changed if need be so that it leaves out `end`. None if it stands for no other of `modules`."""
    own = {end.key, end.path}
    if not picks(entry, own, mark):
        return entry
    return f"{mark}(?!{end.pattern})(?:{entry[len(mark) :]})" if picks(entry, modules - own, mark) else None
