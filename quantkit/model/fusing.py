"""Joining dense experts again, for architectures whose experts transformers reads only fused."""

from functools import cache

from quantkit.model import compat
from quantkit.model.shards import Entry, Joined, transposed
from quantkit.model.stream import StreamedModel


def with_fused_experts(model: StreamedModel) -> dict[str, Entry]:
    """The checkpoint's tensors, with those experts as transformers saves them."""
    tensors, names = dict(model.checkpoint.tensors), model.names
    untouched = cache(lambda: model.build()[0])  # whose experts are still bare parameters
    for path, block in model.experts.items():
        if path not in names.unread_experts and not block.layout.unfused_on_load:
            continue
        for name in (f"{path}.{stack}.{leaf}" for stack in block.names for leaf in ("weight", "bias")):
            if isinstance(entry := names.entries.get(name), Joined):
                for key in names.sources[name]:
                    del tensors[key]
                stack, _, leaf = name.rpartition(".")
                fused = transposed(entry) if leaf == "weight" and block.layout.transposed else entry
                tensors |= compat.as_saved(untouched(), stack + "_bias" * (leaf == "bias"), fused)
    return tensors
