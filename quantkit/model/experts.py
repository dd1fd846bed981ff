"""Mixtures of experts in one form: each projection is a stack of matrices `[experts, outputs, inputs]`.

transformers keeps experts as bare 3-D parameters in several layouts. Here those become modules, which hooks can
reach, and the block gets a forward that calls them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.model import compat


class Stacked(nn.Module):
    """A Linear for each expert. `weight` may be anything that gives a matrix for an expert's number."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), bias

    def forward(self, x: Tensor, expert: int) -> Tensor:
        return nn.functional.linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])


class Experts:
    """Takes over one of transformers' experts modules."""

    def __init__(self, module: Any, layout: compat.ExpertLayout) -> None:
        self.module, self.layout = module, layout
        self.names = ("gate_up_proj" if layout.gated else "up_proj", "down_proj")
        for name in self.names:
            weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
            for leaf in (name, f"{name}_bias")[: 1 + (bias is not None)]:
                delattr(module, leaf)
            setattr(module, name, Stacked(weight.mT if layout.transposed else weight, bias))
        self.first, self.second = (getattr(module, name) for name in self.names)
        self.count = len(self.second.weight)
        module.forward = self._forward
        module.register_forward_pre_hook(lambda _, args, kwargs: ((*args, *kwargs.values()), {}), with_kwargs=True)

    def inputs(self, x: Tensor, gains: Tensor) -> Tensor:
        """What an expert reads of the tokens `x`, whose routing weights are the column `gains`."""
        return x * gains if self.layout.weighs_inputs else x

    def _forward(self, hidden: Tensor, chosen: Tensor, gains: Tensor) -> Tensor:
        x = hidden.reshape(-1, hidden.shape[-1])
        if len(self.second.weight) < self.count:  # a rehearsal, with one stand-in for all
            chosen, gains = torch.zeros_like(chosen[..., :1]), 1 + gains[..., :1]
        numbers, order = chosen.flatten().sort(stable=True)
        counts, routed = torch.bincount(numbers).tolist(), order // chosen.shape[-1]
        # Gathering all at once takes more memory, but a backward pass would make a whole gradient for each gather.
        rows = x[routed].split(counts) if x.requires_grad else map(x.__getitem__, routed.split(counts))
        routes = routed.split(counts), rows, gains.flatten()[order, None].to(x.dtype).split(counts)
        result = torch.zeros_like(x)
        for expert, tokens, own, gain in zip(range(self.count), *routes, strict=False):  # higher numbers: no expert
            if len(tokens):
                inner = self.layout.activate(self.first(self.inputs(own, gain), expert))
                output = self.layout.finish(self.second(inner, expert), expert)
                result.index_add_(0, tokens, output if self.layout.weighs_inputs else output * gain)
        return result.view_as(hidden)


def _sparse_llama4(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's own block runs every expert on every token, most of them multiplied by 0."""
    x = hidden.reshape(-1, hidden.shape[-1])
    scores, logits = block.router(x)
    gains, chosen = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, chosen, gains), logits


_BLOCKS: dict[str, Callable[..., Any]] = {"Llama4TextMoe": _sparse_llama4}


def take_over(layers: nn.Module, prefix: str) -> dict[str, Experts]:
    """Every experts module among the layers, by its name."""
    found = {}
    for name, module in list(layers.named_modules(prefix=prefix)):
        if forward := _BLOCKS.get(type(module).__name__):
            module.forward = partial(forward, module)
        if layout := compat.expert_layout(module):
            found[name] = Experts(module, layout)
    return found
