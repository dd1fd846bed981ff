"""Linears that read the same input, as one product. For a single token, a launch costs as much as a small matrix."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.grids import Quantized
from quantkit.runtime.modules import PackedLinear
from quantkit.runtime.packed import Packed

Calls = dict[nn.Linear, Tensor]  # what each was given


class Joint:
    """Holds the weights of its Linears, which keep views of them."""

    def __init__(self, linears: list[Any]) -> None:
        self.linears, self._starts = linears, [*accumulate((each.out_features for each in linears), initial=0)]
        self._bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])
        self._last: tuple[Tensor, Tensor] | None = None  # the input and the output
        if isinstance(linears[0], PackedLinear):
            first, weight = linears[0].packed, Quantized.join_rows([each.packed.unpacked() for each in linears])
            layout = replace(first.layout, rows=self._starts[-1])
            self._product: Any = Packed(weight, layout, first.like.dtype, None, first.input_scale, first.input_zero)
            for linear, start in zip(linears, self._starts, strict=False):
                linear.packed.share(self._product, start)
        else:
            self._weight, self._product = torch.cat([each.weight for each in linears]), self._dense
            for linear, rows in zip(linears, self._weight.tensor_split(self._starts[1:-1]), strict=True):
                linear.weight.data = rows
        torch.cuda.empty_cache()  # the blocks that were let go are too small for the next joint

    def _dense(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, self._weight, bias)

    def forward(self, index: int, x: Tensor) -> Tensor:
        last = self._last if self._last and self._last[0] is x else (x, self._product(x, self._bias))
        self._last = last if index + 1 < len(self.linears) else None
        return last[1][..., self._starts[index] : self._starts[index + 1]]


@contextmanager
def watching(model: nn.Module) -> Iterator[Calls]:
    calls: Calls = {}

    def note(linear: Any, args: tuple[Tensor, ...]) -> None:
        calls.update(zip([linear], args, strict=False))

    with ExitStack() as hooks:
        for linear in (each for each in model.modules() if type(each) in (nn.Linear, PackedLinear)):
            hooks.enter_context(linear.register_forward_pre_hook(note))
        yield calls


def join(calls: Calls) -> list[Joint]:
    sets = defaultdict(list)
    for linear, x in calls.items():
        if linear.out_features % 16 == 0:  # keeps the views aligned
            sets[id(x), linear.bias is None, linear.weight.dtype, _kind(linear)].append(linear)
    return [Joint(linears) for linears in sets.values() if len(linears) > 1]


def _kind(linear: nn.Linear) -> Hashable:
    if not isinstance(linear, PackedLinear):
        return None
    packed = linear.packed
    if not isinstance(packed, Packed) or packed.order is not None:  # the others each rotate the input their own way
        return linear
    static = tuple(None if each is None else each.item() for each in (packed.input_scale, packed.input_zero))
    return packed.layout.grid, packed.zeros is None, static


@contextmanager
def joined(joints: list[Joint]) -> Iterator[None]:
    """For one token only: the outputs for more would not be contiguous."""
    members = [(joint, index, linear) for joint in joints for index, linear in enumerate(joint.linears)]
    try:
        for joint, index, linear in members:
            vars(linear)["forward"] = partial(joint.forward, index)
        yield
    finally:
        for *_, linear in members:
            vars(linear).pop("forward", None)
