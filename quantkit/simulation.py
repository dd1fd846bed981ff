"""Makes a model round its activations and its cache as its checkpoint declares."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import QuantkitError
from quantkit.formats.contents import Coded, Contents
from quantkit.grids import Grid
from quantkit.model.cache import attentions, tapped
from quantkit.model.shards import require_finite
from quantkit.model.stream import StreamedModel
from quantkit.processors.inputs import rounded


def simulate(model: StreamedModel, contents: Contents) -> None:
    """For the rest of the model's life."""
    for name, keys in model.names.sources.items():
        found = (contents.linears.get(key.removesuffix(".weight")) for key in keys if name.endswith(".weight"))
        if (linears := [coded for coded in found if coded]) and (grid := linears[0].codec.grid.inputs):
            module = model.module.get_submodule(name.removesuffix(".weight"))
            module.register_forward_pre_hook(partial(_round_input, grid, *static_inputs(linears, model.device)))
    for index in range(len(model.layers)) if contents.cache else ():
        for name, key in attentions(model, index).items():
            if contents.cache_scales and key not in contents.cache_scales:
                raise QuantkitError(f"{model.checkpoint.name} lacks {key}.k_scale. Copy the whole model again.")
            stored = {
                f"{key}.{kind}_scale": entry.read(model.device)
                for kind, entry in sorted(contents.cache_scales.get(key, {}).items())
            }
            scales = [*map(_positive, stored.items())] or [model.embedding.weight.new_ones(())] * 2  # engines' default
            tapped(model.layers[index].get_submodule(name), partial(_round_cache, contents.cache, scales))


def _positive(item: tuple[str, Tensor]) -> Tensor:
    require_finite({item[0]: item[1].float().log()})
    return item[1].float()


def static_inputs(linears: list[Coded], device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """Their scale and zero point. Of experts, engines take the largest scale for all."""
    stored = ((coded.module, *coded.codec.inputs(coded.entries)) for coded in linears)
    pairs = [
        (_positive((f"The input scale of {module}", scale)), zero)
        for module, scale, zero in stored
        if scale is not None
    ]
    if not pairs:
        return None, None
    scale, zero = max(pairs, key=lambda pair: float(pair[0].max()))
    return scale.max().to(device), None if zero is None else zero.float().to(device)


def _round_input(grid: Grid, scale: Tensor | None, zero: Tensor | None, _: nn.Module, args: tuple[Any, ...]) -> Any:
    return rounded(args[0], grid, scale, zero), *args[1:]


def _round_cache(grid: Any, scales: list[Tensor], keys: Tensor, values: Tensor) -> Any:
    """A scale may be given for each head."""
    return tuple(
        rounded(x, grid, scale.view(-1, 1, 1, 1) if grid.static else None)
        for x, scale in zip((keys, values), scales, strict=True)
    )
