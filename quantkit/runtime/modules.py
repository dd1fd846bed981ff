"""The classes that a model's modules take on when their weights are packed."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quantkit.runtime.packed import Packed, Unread


class _HasPacked:
    packed: Packed

    def _dense(self) -> Tensor:
        return self.packed.dense()

    @property
    def weight(self) -> Any:
        """For model code that reaches past the module."""
        if torch.compiler.is_compiling():  # the compiler drops what is not used
            return self._dense()
        unread = Unread(vars(self)["weight_shape"], self.packed.like, self._dense)
        unread.lookup = self.packed.lookup if isinstance(self, PackedEmbedding) else None
        return unread


class PackedLinear(_HasPacked, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.packed(input, self.bias)


class PackedConv1D(_HasPacked, Conv1D):
    def _dense(self) -> Tensor:
        return self.packed.dense().T.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x, self.bias)


class PackedGroupedLinear(_HasPacked, nn.Linear):  # type: ignore[override]
    """Block-diagonal: each of the G slices of `[..., G, K]` has its own matrix."""

    def forward(self, input: Tensor) -> Tensor:
        chosen = torch.arange(input.shape[-2], device=input.device).expand(input.shape[:-1])
        return self.packed(input, None, chosen.flatten()).view(*input.shape[:-1], self.packed.rows)


class PackedEmbedding(_HasPacked, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.packed.lookup(input)


class PackedGptqEmbedding(_HasPacked, nn.Embedding):  # type: ignore[override]
    """Its groups run across tokens, so `packed` has only the codes. `steps [G, H]` and `offsets` stand beside it."""

    groups: Tensor
    steps: Tensor
    offsets: Tensor

    def _dense(self) -> Tensor:
        return PackedGptqEmbedding.forward(self, torch.arange(self.num_embeddings, device=self.groups.device))

    def forward(self, input: Tensor) -> Tensor:
        codes, groups = self.packed.lookup(input), self.groups[input]
        return ((codes - self.offsets[groups]) * self.steps[groups].float()).to(codes.dtype)


# Linears whose own forward is only a product, written with the weight.
_REPLACED = {"FalconLinear": PackedLinear, "DeepseekV4GroupedLinear": PackedGroupedLinear}


def blocks(module: nn.Module) -> int:
    """How many matrices its weight is."""
    return vars(module)["n_groups"] if _REPLACED.get(type(module).__name__) is PackedGroupedLinear else 1


def packed_class(module: nn.Module, transposed: bool) -> type | None:
    """None if it cannot run on a packed weight, which is `transposed` if the checkpoint has it so."""
    if isinstance(module, nn.Embedding) and module.max_norm is None:
        return _below(type(module), PackedGptqEmbedding if transposed else PackedEmbedding)
    if isinstance(module, nn.Linear) and not transposed:
        return _REPLACED.get(type(module).__name__) or _below(type(module), PackedLinear)
    return PackedConv1D if isinstance(module, Conv1D) and transposed else None


def _below(own: type, packed: type) -> type:
    """A model's own subclass stays on top, as one that scales what it looks up must."""
    return packed if issubclass(packed, own) else type(f"Packed{own.__name__}", (own, packed), {})


def install(module: nn.Module, kind: type, packed: nn.Module) -> None:
    vars(module)["weight_shape"] = tuple(module.get_parameter("weight").shape)
    del module.weight
    module.__class__, module.packed = kind, packed
