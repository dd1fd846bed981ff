"""Puts the kernel for one token's attention in the place of torch's, while a decoding step is recorded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.model.compat import ALL_ATTENTION_FUNCTIONS

_usual = ALL_ATTENTION_FUNCTIONS["sdpa"]


@torch.library.custom_op("quantkit::attend", mutates_args=())
def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    from quantkit.kernels.inference.attention import attend

    return attend(query.contiguous(), keys.contiguous(), values.contiguous(), mask.contiguous(), scale)


_attend.register_fake(lambda query, *_: query.new_empty(query.shape))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *args: Any, **options: Any
) -> Any:
    size, mask = query.shape[-1], attention_mask
    masked = mask is not None and mask.dtype == torch.bool and mask.shape == (1, 1, 1, key.shape[2])
    halves = query.dtype == key.dtype == value.dtype != torch.float32
    shapes = query.shape[::2] == (1, 1) and size in (32, 64, 128, 256) and key.shape == value.shape
    if mask is None or args or options.get("position_bias") is not None or not (masked and halves and shapes):
        return _usual(module, query, key, value, mask, *args, **options)
    scale = float(options.get("scaling") or size**-0.5)
    return _attend(query[0, :, 0], key[0], value[0], mask.flatten(), scale)[None, None], None


@contextmanager
def one_token_attention(device: torch.device) -> Iterator[None]:
    before = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if before is _usual and kernels.on(device) is not kernels.twins:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _attention
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = before
