"""What a layer hands to the later ones, as a flat list of tensors that can be saved and given back."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

State = list[Tensor]  # the hidden state first


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def mappings_in(kwargs: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    """Copies of the arguments that a layer could leave things in, as Gemma does with shared keys and values."""
    return {name: dict(value) for name, value in kwargs.items() if isinstance(value, MutableMapping)}


@dataclass(frozen=True)
class Handover:
    """The form of one layer's results, from an example. Unless `linked`, only its hidden state matters."""

    output: Any
    mappings: dict[str, dict[Any, Any]]  # those that layers fill
    linked: bool = False

    def save(self, output: Any, kwargs: dict[str, Any]) -> State:
        state = tensors_in((output, [dict(kwargs[name]) for name in self.mappings]))
        return [tensor.contiguous() for tensor in state[: None if self.linked else 1]]

    def answer(self, state: State) -> Any:
        """The layer's output, with None for what `state` does not hold."""
        given = iter(state)
        return tree_map_only(Tensor, lambda _: next(given, None), self.output)

    def refill(self, state: State, kwargs: dict[str, Any]) -> None:
        """Put back what the layers so far have left in the next one's arguments."""
        given = iter(state[len(tensors_in(self.output)) :])
        for name, content in self.mappings.items() if self.linked else ():
            kwargs[name].update(tree_map_only(Tensor, lambda _: next(given), content))
