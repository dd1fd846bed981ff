"""The two ends of a model, its table of tokens and its head: their names, and untying them."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantkit.errors import QuantkitError
from quantkit.model import compat
from quantkit.model.shards import Entry
from quantkit.model.stream import StreamedModel


@dataclass(frozen=True)
class End:
    part: str  # "input" for the table, "output" for the head
    path: str  # the module's name in memory
    key: str  # its name on disk, also if it is not stored
    weight: Entry
    source: str  # the module on disk that holds the weight: for one that is tied, its twin
    pattern: str  # a regular expression for it alone; if that allows, under any prefix, since engines have their own

    @property
    def words(self) -> str:
        return "table" if self.part == "input" else "head"


def ends_of(model: StreamedModel) -> list[End]:
    """The table, then the head. One that is not stored as a plain weight is left out."""
    names, paths, found = model.names, {module: path for path, module in model.module.named_modules()}, []
    for part, module in (("input", model.embedding), ("output", model.head)):
        if (weight := f"{paths[module]}.weight") in names.stored or weight in names.borrowed:
            key = names.stored.get(weight) or _saved(model, weight)
            path, key, source = (name.removesuffix(".weight") for name in (weight, key, names.sources[weight][0]))
            found.append(End(part, path, key, names.entries[weight], source, _pattern(model, {path, key})))
    return found


def module_names(model: StreamedModel) -> set[str]:
    """Of those that have tensors, in memory and on disk."""
    return {name.rpartition(".")[0] for name in (*model.empty, *model.checkpoint.tensors)}


def _pattern(model: StreamedModel, own: set[str]) -> str:
    leaves = {name.rpartition(".")[2] for name in own}
    alone = not any(name.rpartition(".")[2] in leaves for name in module_names(model) - own)
    choices = "|".join(map(re.escape, sorted(leaves if alone else own)))
    return r"(.*\.)?" * alone + (f"({choices})$" if "|" in choices else f"{choices}$")


def share_weight(model: StreamedModel, table: End, head: End) -> bool:
    """Loaders ignore a config that ties them if the checkpoint holds two different matrices."""
    return model.tied and (table.source == head.source or torch.equal(table.weight.read(), head.weight.read()))


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """A model with towers says it in its own config, in that of its language model, or in both."""
    inner = {key: untied(config[key]) for key in ("text_config", "thinker_config") if isinstance(config.get(key), dict)}
    return config | inner | {"tie_word_embeddings": False}


def untied_copies(model: StreamedModel) -> dict[str, Entry]:
    """The tensors, by name on disk, that the model no longer borrows once it is untied."""
    checkpoint = replace(model.checkpoint, config=untied(model.checkpoint.config))
    free = StreamedModel(checkpoint, model.device, model.dtype, model.trust_remote_code)
    if free.tied and not getattr(free.module.config, "tie_word_embeddings", False):  # remote code reads the folder's
        raise QuantkitError(
            f"The head of {model.module.config.model_type} cannot be untied from its table. "
            "Use --part both, without --engine vllm."
        )
    lost = model.names.borrowed - (set() if free.tied else free.names.borrowed)
    return {_saved(model, name): model.names.entries[name] for name in lost}


def _saved(model: StreamedModel, name: str) -> str:
    return next(iter(compat.as_saved(model.module, name, model.names.entries[name])))
