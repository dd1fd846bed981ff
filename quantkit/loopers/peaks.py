"""The largest activations of a layer, from which the static scales of inputs and of the cache are made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.loopers.layer import Layer
from quantkit.model.activations import Batch
from quantkit.model.cache import attentions, tapped


def _keep(layer: Layer, name: str, x: Tensor, matrix: int = 0, matrices: int = 1) -> None:
    """For each channel, since channel factors will divide them."""
    if name not in layer.peaks:
        layer.peaks[name] = x.new_zeros(matrices, x.shape[1], dtype=torch.float32)
    peaks = layer.peaks[name][matrix]
    torch.maximum(peaks, torch.maximum(x.amax(0), -x.amin(0)), out=peaks)


def pool_peaks(layer: Layer) -> None:
    for peaks in layer.ranks.gather(layer.peaks.copy()):
        layer.peaks |= {name: torch.maximum(layer.peaks.get(name, each), each) for name, each in peaks.items()}


@contextmanager
def watching(layer: Layer, batch: Batch) -> Iterator[None]:
    """While a batch runs. One that comes again changes no peak."""
    model, tree = layer.plan.model, layer.tree

    def linear(name: str, experts: int, _: nn.Module, args: tuple[Any, ...]) -> None:
        _keep(layer, name, *((*args, experts) if experts else (batch.tokens(args[0]),)))

    def cache(name: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for kind, tensor in (("k", keys), ("v", values)):
            _keep(layer, f"{name}.{kind}", batch.tokens(tensor.transpose(1, 2)))
        return keys, values

    module = model.layers[layer.index].get_submodule
    with ExitStack() as hooks:
        for group in (group for group in tree.every_group if layer.treatment(group.first).grid.has_static_inputs):
            hooks.enter_context(
                module(group.first).register_forward_pre_hook(partial(linear, group.first, group.experts))
            )
        for name in attentions(model, layer.index) if layer.plan.recipe.kv_cache else ():
            hooks.enter_context(tapped(module(name), partial(cache, name)))
        yield
