"""A block of packed experts. Each projection is one launch for all of them, and nothing waits for the device."""

from functools import partial

import torch
from torch import Tensor, nn

from quantkit.model.experts import Experts


def install(block: Experts, first: nn.Module, second: nn.Module) -> None:
    for stack, packed in ((block.first, first), (block.second, second)):
        del stack.weight
        stack.packed = packed
    block.module.forward = partial(_forward, block)


def _forward(block: Experts, hidden: Tensor, chosen: Tensor, gains: Tensor) -> Tensor:
    x, each = hidden.reshape(-1, hidden.shape[-1]), chosen.shape[-1]
    gains = torch.where(chosen < block.count, gains, 0).reshape(-1, 1).to(x.dtype)  # higher numbers: no expert
    chosen = chosen.flatten().clamp(max=block.count - 1)
    if block.layout.weighs_inputs:
        x = x.repeat_interleave(each, 0) * gains
    inner = block.layout.activate(block.first.packed(x, block.first.bias, chosen))
    output = block.layout.finish(block.second.packed(inner, block.second.bias, chosen), chosen)
    output = output if block.layout.weighs_inputs else output * gains
    return output.view(-1, each, output.shape[-1]).sum(1).view_as(hidden)
