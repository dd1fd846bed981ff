"""Which tensors on disk make each tensor in memory, and what each quantized matrix is called on disk."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from quantkit.errors import QuantkitError, some
from quantkit.model import compat
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.experts import Experts
from quantkit.model.shards import Joined, transposed

_SPELLINGS = {"down_proj": ("gate_proj", "up_proj"), "w2": ("w1", "w3")}
_FIRST_EXPERT = re.compile(rf"(.*)\.0\.({'|'.join(_SPELLINGS)})\.weight")


@dataclass(frozen=True)
class Part:
    """A Linear on disk, and the rows that it is of a stack of matrices in memory."""

    key: str
    matrix: int
    rows: range

    @property
    def place(self) -> tuple[int, slice]:
        return self.matrix, slice(self.rows.start, self.rows.stop, self.rows.step)


class Names:
    def __init__(self, checkpoint: Checkpoint, conversions: compat.Conversions, experts: dict[str, Experts]) -> None:
        self._model, self._tensors, self._conversions = checkpoint.name, checkpoint.tensors, conversions
        self._parts: dict[str, list[Part]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # that single experts' tensors must have
        self.unread_experts: list[str] = []  # transformers would not find their packed tensors
        # Experts that are stored one by one need no conversion, which would take long for thousands.
        single = self._single_experts()
        blocks = {single[path] for path in experts if path in single}
        rest = {key: entry for key, entry in self._tensors.items() if _block_of(key) not in blocks}
        # Everything below is by name in memory. `stored` has only the tensors that load as they are.
        self.stored, converted = conversions.match(rest)
        self.sources = {name: [key] for name, key in self.stored.items()}
        self.entries = {name: self._tensors[key] for name, key in self.stored.items()}
        for name, (keys, entry) in converted.items():
            self.sources[name], self.entries[name] = keys, entry
        others = (keys for name, (keys, _) in converted.items() if name.rpartition(".")[0] not in experts)
        self.conversion_breaks = partial(conversions.break_when_packed, [key for keys in others for key in keys])
        for path, block in experts.items():
            self._name_experts(path, block, single.get(path))
        self.borrowed: set[str] = set()

    def _single_experts(self) -> dict[str, str]:
        """The name on disk of each experts module that is stored as many Linears."""
        found = {}
        for match in filter(None, map(_FIRST_EXPERT.fullmatch, self._tensors)):
            for key in (match[0], f"{match[1]}.down_proj"):
                if (name := self._conversions.rename(key)[0]) in self._conversions.expected:
                    found[name.removesuffix(".down_proj")] = match[1]
        return found

    def _name_experts(self, path: str, block: Experts, single: str | None) -> None:
        prefix = single or self._fused_prefix(path)

        def read_by_transformers(down: str) -> bool:
            return self._conversions.rename(f"{prefix}.0.{down}.weight")[0] == f"{path}.down_proj"

        down = max(
            _SPELLINGS, key=lambda down: (f"{prefix}.0.{down}.weight" in self._tensors, read_by_transformers(down))
        )
        if not (read_by_transformers(down) or block.layout.unfused_on_load):
            self.unread_experts.append(path)
        spellings = _SPELLINGS[down][not block.layout.gated :], (down,)
        for name, stack, leaves in zip(block.names, (block.first, block.second), spellings, strict=True):
            rows, ways = range(stack.weight.shape[1]), len(leaves)
            size = len(rows) // ways
            spans = [rows[n::ways] if block.layout.interleaved else rows[n * size :][:size] for n in range(ways)]
            self._parts[f"{path}.{name}"] = [
                Part(f"{prefix}.{expert}.{leaf}", expert, span)
                for expert in range(block.count)
                for leaf, span in zip(leaves, spans, strict=True)
            ]
            for leaf, tensor in stack.named_parameters():
                fused = f"{path}.{name}{'_bias' * (leaf == 'bias')}"
                if single:
                    self._join(f"{path}.{name}", leaf, tuple(tensor.shape))
                elif entry := self.entries.pop(fused, None):
                    if leaf == "weight" and block.layout.transposed and len(entry.shape) == 3:
                        entry = transposed(entry)
                    self.entries[f"{path}.{name}.{leaf}"] = entry
                    self.sources[f"{path}.{name}.{leaf}"] = self.sources.pop(fused)
                    self.stored.pop(fused, None)

    def _fused_prefix(self, path: str) -> str:
        """Engines look for `experts.N` in the block, also where the fused tensors had other names."""
        key = self.sources.get(f"{path}.down_proj", [path])[0]
        if key.endswith(".experts.down_proj"):
            return key.removesuffix(".down_proj")
        (stack, layer, _), (_, _, within) = (re.split(r"\.(\d+)\.", name, maxsplit=1) for name in (key, path))
        return f"{stack}.{layer}.{within}"

    def _join(self, stack: str, leaf: str, shape: tuple[int, ...]) -> None:
        keys = self.sources[f"{stack}.{leaf}"] = [f"{part.key}.{leaf}" for part in self._parts[stack]]
        self.shapes |= {key: (len(part.rows), *shape[2:]) for key, part in zip(keys, self._parts[stack], strict=True)}
        if all(key in self._tensors for key in keys):
            pieces = tuple((self._tensors[key], part.place) for key, part in zip(keys, self._parts[stack], strict=True))
            self.entries[f"{stack}.{leaf}"] = Joined(shape, pieces[0][0].dtype, pieces)

    def tie(self, empty: dict[str, Tensor]) -> list[list[str]]:
        """Let each tied weight that is not stored itself borrow its twin. Gives the sets of tied names."""
        aliases = defaultdict(list)
        for name, tensor in empty.items():
            aliases[id(tensor)].append(name)
        tied = [names for names in aliases.values() if len(names) > 1]
        for names in tied:
            twins = [name for name in names if name in self.entries]
            for name in (name for name in names if twins and name not in twins):
                self.borrowed.add(name)
                self.entries[name], self.sources[name] = self.entries[twins[0]], self.sources[twins[0]]
        return tied

    def check(self, parameters: dict[str, Tensor]) -> None:
        """Refuse a checkpoint that transformers would complete with random numbers."""
        absent = (key for name in parameters if name not in self.entries for key in self.sources.get(name, [name]))
        if missing := [key for key in absent if key not in self._tensors]:
            raise QuantkitError(f"{self._model} lacks {some(missing)}. Copy the whole model again.")
        for name, empty in parameters.items():
            keys = self.sources[name]
            shapes = [(key, self._tensors[key].shape, self.shapes[key]) for key in keys if key in self.shapes]
            for key, shape, wanted in (*shapes, (keys[0], self.entries[name].shape, tuple(empty.shape))):
                if shape != wanted:
                    raise QuantkitError(f"{key} has shape {shape}, but config.json implies {wanted}.")
            for key, dtype in ((key, self._tensors[key].dtype) for key in keys if empty.is_floating_point()):
                if not (dtype.is_floating_point and dtype.itemsize > 1):
                    raise QuantkitError(f"{key} is stored as {dtype}. Use the unquantized model.")

    def parts(self, path: str) -> list[Part]:
        """The Linears on disk that a Linear or a stack of them becomes."""
        if path in self._parts:
            return self._parts[path]
        weight = f"{path}.weight"
        return [Part(self.stored[weight].removesuffix(".weight"), 0, range(self.entries[weight].shape[0]))]

    def kept_upright(self, name: str) -> bool:
        """Whether the tensors on disk are this one, or whole rows of it."""
        return isinstance(self.entries[name], Joined) or self.entries[name] is self._tensors[self.sources[name][0]]

    def packable(self, path: str) -> bool:
        """Whether a reader would take this Linear's packed tensors to it."""
        key, wanted = self.stored.get(f"{path}.weight", ""), f"{path}.weight_packed"
        return key.endswith(".weight") and self._conversions.rename(f"{key}_packed", {wanted: True}) == (wanted, None)


def _block_of(key: str) -> str | None:
    match = re.fullmatch(r"(.*)\.\d+\.\w+\.(?:weight|bias)", key)
    return match and match[1]
