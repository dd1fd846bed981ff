"""The names by which a config declares modules quantized or not.

Readers go by a module's name on disk, its name in transformers, or one of their own. Their own differ from the others
in what comes before the layer, and inside towers, so for those there are patterns that leave both open.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from torch import nn

from quantkit.formats.table import Table
from quantkit.grids import Grid
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup, LayerTree

# For some models, SGLang looks up Linears that it has joined only under the joint name.
_JOINED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "q_a_proj": "fused_qkv_a_proj_with_mqa"}


def _anywhere(name: str) -> str:
    """The end of a name that all readers share: from the stack of layers on, or else its last part."""
    stack = re.search(r"[^.]+\.\d+(\..*)?$", name)
    return stack[0] if stack else name.rpartition(".")[2]


def _pattern(ending: str) -> str:
    return rf"re:(.*\.)?{re.escape(ending)}(\..*)?$"


def _joined(name: str) -> str:
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + _JOINED.get(leaf, leaf)


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def _as_regex(entry: str) -> str:
    return entry[3:] if entry.startswith("re:") else f"{re.escape(entry)}$"


@dataclass(frozen=True)
class Declaration:
    """What is quantized in a model. Lists of modules hold names, and patterns that start with `re:`."""

    model: StreamedModel
    trees: list[LayerTree]  # of what is quantized
    grids: dict[str, Grid]  # by name on disk. Another tool's may include Linears that the trees leave out
    shapes: dict[str, tuple[int, ...]]
    cache: bool
    tables: tuple[Table, ...] = ()  # the table of tokens and the head, if quantized. Nothing below considers them
    calibration: tuple[int, ...] = ()  # its rows, and their length
    file: str | None = None  # that holds all the tensors, in place of shards

    @property
    def new_tables(self) -> list[Table]:
        """Those that the format's config has yet to declare."""
        return [table for table in self.tables if table.native and not table.kept]

    @property
    def groups(self) -> Iterator[tuple[int, InputGroup]]:
        """Each with its layer's index."""
        return ((index, group) for index, tree in enumerate(self.trees) for group in tree.groups)

    def grid_of(self, index: int, group: InputGroup) -> Grid:
        return self.grids[self.model.parts(index, group.first)[0].key]

    @property
    def has_towers(self) -> bool:
        return self.model.module.config is not self.model.config

    @property
    def _renamed(self) -> bool:
        """Whether engines are known to put other things before the layers of such a model."""
        return self.has_towers or bool(self.model.experts)

    @cached_property
    def _quantized(self) -> dict[str, str]:
        """Each Linear's name in memory, by that on disk. The first expert stands for the others."""
        model, found, others = self.model, {}, dict(self.grids)
        for index, tree in enumerate(self.trees):
            for name in tree.shapes:
                found[model.parts(index, name)[0].key] = model.path(index, name)
                for part in model.parts(index, name):
                    others.pop(part.key, None)
        paths = {key: name.removesuffix(".weight") for name, key in model.names.stored.items()}
        return found | {key: paths.get(f"{key}.weight", key) for key in others}

    def _block(self, path: str) -> str | None:
        """The module of experts that a stack belongs to."""
        return block if (block := path.rpartition(".")[0]) in self.model.experts else None

    @cached_property
    def targets(self) -> dict[Grid, list[str]]:
        """The modules of each grid. That of the experts comes first, which is where transformers looks for it."""
        experts: dict[Grid, dict[str, None]] = defaultdict(dict)
        others: dict[Grid, dict[str, None]] = defaultdict(dict)
        for key, path in self._quantized.items():
            if block := self._block(path):
                blocks = (key.rsplit(".", 2)[0], block)
                experts[self.grids[key]] |= dict.fromkeys(_pattern(_anywhere(each)) for each in blocks)
            else:
                patterns = [_pattern(_anywhere(name)) for name in (key, path, _joined(key)) if self._renamed]
                others[self.grids[key]] |= dict.fromkeys([key, path, _joined(key), *patterns])
        return {grid: [*experts.get(grid, ()), *others.get(grid, ())] for grid in experts | others}

    def patterns(self, grid: Grid) -> list[str]:
        """A grid's modules as regular expressions."""
        return [*map(_as_regex, self.targets[grid])]

    @cached_property
    def in_layers(self) -> list[str]:
        """The names within a layer that are quantized in any."""
        names = (name for both in self._quantized.items() for name in both)
        return [*{re.split(r"\.\d+\.", name, maxsplit=1)[-1]: None for name in names}]

    @cached_property
    def unquantized(self) -> list[str]:
        """Each Linear, router and expert that stays as it is, and each matrix that the model's class does not know."""
        model = self.model
        paths = {path for path, module in model.module.named_modules() if isinstance(module, nn.Linear)}
        paths |= {model.path(index, name) for index, tree in enumerate(self.trees) for name in tree.dense}
        names = set()
        for path in paths - set(self._quantized.values()):
            if (weight := f"{path}.weight") in model.empty:
                keys = [] if weight in model.names.borrowed else model.names.sources.get(weight, [])
                names |= {path, *(key.removesuffix(".weight") for key in keys)}
        known = {key for keys in model.names.sources.values() for key in keys}
        for key, entry in model.checkpoint.tensors.items():
            if key not in known and key.endswith(".weight") and len(entry.shape) == 2:
                names.add(key.removesuffix(".weight"))
        return sorted(names - self.grids.keys())

    @cached_property
    def skipped(self) -> list[str]:
        """For formats without patterns: `unquantized`, and each module of experts that is."""
        return sorted({*self.unquantized, *filter(None, map(self._block, self.unquantized))})

    @cached_property
    def _parts(self) -> list[str]:
        """A pattern for each whole part of the model that is not quantized, such as a tower."""
        quantized = [name for names in self._quantized.items() for name in names]
        shared, endings = {prefix for name in quantized for prefix in _prefixes(name)}, set()
        for name in self.unquantized:
            whole = next((prefix for prefix in _prefixes(name) if prefix not in shared), name)
            if whole != name or ("." in name and (self._renamed or not re.search(r"\.\d+\.", name))):
                endings.add(_anywhere(whole))
        patterns = [_pattern(ending) for ending in sorted(endings)]
        if self.has_towers:  # SGLang gives some towers' Linears no name, or only the end of one
            patterns.append(rf"re:(?!.*{self.model.prefix.rpartition('.')[2]}\.\d)")
        return [each for each in patterns if not any(map(re.compile(each[3:]).match, quantized))]

    @property
    def ignore(self) -> list[str]:
        return self.unquantized + self._parts

    @cached_property
    def lookalikes(self) -> list[str]:
        """Regular expressions for what is not quantized, if some of it goes by one of `in_layers`."""
        names = [name for name in self.unquantized if any(each in name for each in self.in_layers)]
        alone = (name for name in names if not any(re.match(each[3:], name) for each in self._parts))
        entries = [*self._parts, *(_pattern(_anywhere(each)) for name in alone for each in (name, _joined(name)))]
        return [*dict.fromkeys(map(_as_regex, entries))] if names or self.has_towers else []
