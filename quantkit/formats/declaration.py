"""The names by which a config declares modules quantized or not.

Readers go by a module's name on disk, its name in transformers, or one of their own. Their own differ from the others
in what comes before the layer, and inside towers, so for those there are patterns that leave both open.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from torch import nn

from quantkit.grids import IntGrid
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree

# For some models, SGLang looks up Linears that it has joined only under the joint name.
_JOINED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "q_a_proj": "fused_qkv_a_proj_with_mqa"}


def _names(model: StreamedModel, path: str) -> list[str]:
    """A module's names: those on disk, then that in memory."""
    weight = f"{path}.weight"
    keys = [] if weight in model.names.borrowed else model.names.sources.get(weight, [])
    return [*(key.removesuffix(".weight") for key in keys), path]


def _quantized(model: StreamedModel, trees: list[LayerTree]) -> Iterator[tuple[str, str]]:
    """The names on disk and in memory of each Linear. The first expert stands for the others."""
    for index, tree in enumerate(trees):
        for name in tree.shapes:
            yield model.parts(index, name)[0].key, model.path(index, name)


def _anywhere(name: str) -> str:
    """The end of a name that all readers share: from the stack of layers on, or else its last part."""
    stack = re.search(r"[^.]+\.\d+(\..*)?$", name)
    return stack[0] if stack else name.rpartition(".")[2]


def _pattern(ending: str) -> str:
    return rf"re:(.*\.)?{re.escape(ending)}(\..*)?$"


def _has_towers(model: StreamedModel) -> bool:
    return model.module.config is not model.config


def _renamed(model: StreamedModel) -> bool:
    """Whether engines are known to put other things before the layers of such a model."""
    return _has_towers(model) or bool(model.experts)


def targets(model: StreamedModel, trees: list[LayerTree], grids: dict[str, IntGrid]) -> dict[IntGrid, list[str]]:
    """The modules of each grid. That of the experts comes first, which is where transformers looks for it."""
    experts: dict[IntGrid, dict[str, None]] = defaultdict(dict)
    others: dict[IntGrid, dict[str, None]] = defaultdict(dict)
    for key, path in _quantized(model, trees):
        if (block := path.rpartition(".")[0]) in model.experts:
            blocks = (key.rsplit(".", 2)[0], block)
            experts[grids[key]] |= dict.fromkeys(_pattern(_anywhere(each)) for each in blocks)
        else:
            parent, _, leaf = key.rpartition(".")
            names = key, path, f"{parent}.{_JOINED.get(leaf, leaf)}"
            patterns = [_pattern(_anywhere(name)) for name in names if _renamed(model)]
            others[grids[key]] |= dict.fromkeys([key, path, *patterns])
    return {grid: [*experts.get(grid, ()), *others.get(grid, ())] for grid in experts | others}


def unquantized(model: StreamedModel, trees: list[LayerTree]) -> list[str]:
    """Each Linear, router and expert that stays as it is, and each matrix that the model's class does not know."""
    quantized = {path for _, path in _quantized(model, trees)}
    paths = {path for path, module in model.module.named_modules() if isinstance(module, nn.Linear)}
    paths |= {model.path(index, name) for index, tree in enumerate(trees) for name in tree.dense}
    names = {name for path in paths - quantized if f"{path}.weight" in model.empty for name in _names(model, path)}
    known = {key for keys in model.names.sources.values() for key in keys}
    for key, entry in model.checkpoint.tensors.items():
        if key not in known and key.endswith(".weight") and len(entry.shape) == 2:
            names.add(key.removesuffix(".weight"))
    return sorted(names)


def ignore(model: StreamedModel, trees: list[LayerTree]) -> list[str]:
    """`unquantized`, and a pattern for each whole part of the model that it lies in, such as a tower."""
    quantized = [name for names in _quantized(model, trees) for name in names]
    shared = {prefix for name in quantized for prefix in _prefixes(name)}
    names, endings = unquantized(model, trees), set()
    for name in names:
        whole = next((prefix for prefix in _prefixes(name) if prefix not in shared), name)
        if whole != name or ("." in name and (_renamed(model) or not re.search(r"\.\d+\.", name))):
            endings.add(_anywhere(whole))
    patterns = [_pattern(ending) for ending in sorted(endings)]
    if _has_towers(model):  # SGLang gives some towers' Linears no name, or only the end of one
        patterns.append(rf"re:(?!.*{model.prefix.rpartition('.')[2]}\.\d)")
    return names + [each for each in patterns if not any(map(re.compile(each[3:]).match, quantized))]


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)
