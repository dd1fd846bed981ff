"""Finds the language model within a model that may also have towers for images or sound."""

from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def _models_in(model: nn.Module) -> list[Any]:
    """Itself and those inside it, outer ones first."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def find_ends(model: nn.Module) -> tuple[Any, Any, nn.Module] | None:
    """The outermost part that turns tokens into logits, its embedding and its head."""
    parts = _models_in(model)
    # A model that also speaks has no forward of its own.
    text = next(part for part in parts if type(part).forward is not nn.Module.forward)
    head = next((head for part in _models_in(text) if (head := part.get_output_embeddings())), None)
    with suppress(NotImplementedError):
        if head is not None and hasattr(embedding := text.get_input_embeddings(), "weight"):
            return text, embedding, head
    return None


def find_stack(model: nn.Module, embedding: nn.Module, depth: int) -> tuple[str, nn.ModuleList] | None:
    """The layers that text runs through, and their name. They need not be the largest stack."""
    homes = {module: part for part in _models_in(model) for module in part.modules()}  # inner ones overwrite

    def rank(item: tuple[str, nn.ModuleList]) -> tuple[bool, bool, int]:
        stack = item[1]
        return homes[stack] is homes[embedding], len(stack) == depth, sum(each.numel() for each in stack.parameters())

    stacks = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList) and len(item[1])]
    return max(stacks, key=rank, default=None)


def towers(model: nn.Module, stack: str) -> list[str]:
    """The models inside it that the stack is no part of."""
    names = (name for name, module in model.named_modules() if name and isinstance(module, PreTrainedModel))
    return [name for name in names if not stack.startswith(f"{name}.")]
