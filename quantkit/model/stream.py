"""A model that holds one decoder layer at a time.

To run layer i, the model's own forward is entered again: earlier layers answer at once with the saved
state, and layer i leaves with its result. So every layer gets the masks and positions that the model gives it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import UnsupportedModel, some
from quantkit.hardware import total_memory
from quantkit.model import anatomy, compat
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.experts import take_over
from quantkit.model.handover import Handover, State
from quantkit.model.names import Names, Part
from quantkit.model.prefetch import Tensors, prefetched
from quantkit.model.shards import Entry, not_finite, require_finite

Weight = Any  # a tensor or, for a stack of experts, whatever gives their matrices one at a time


class _LayerDone(Exception):
    """Carries a layer's output out of the model's forward."""


class StreamedModel:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, trust_remote_code: bool = False
    ) -> None:
        self.checkpoint, self.device, self.dtype, self.trust_remote_code = checkpoint, device, dtype, trust_remote_code
        self.build = partial(compat.build_empty, checkpoint, dtype, trust_remote_code)
        self.module, self.loader = self.build()
        if not (ends := anatomy.find_ends(self.module)):
            raise self.unsupported("it does not lead from one table of tokens to one head")
        self.text, self.embedding, self.head = ends
        self.config = self.text.config.get_text_config()
        if not (stack := anatomy.find_stack(self.module, self.embedding, self.size("num_hidden_layers"))):
            raise self.unsupported("it has no stack of decoder layers")
        self.prefix, self.layers = stack
        conversions = compat.Conversions(self.module)
        self.experts = take_over(self.layers, self.prefix)
        self.names = Names(checkpoint, conversions, self.experts)
        self.empty: dict[str, Tensor] = self.module.state_dict(keep_vars=True)
        self.parameters = {name for name, tensor in self.empty.items() if isinstance(tensor, nn.Parameter)}
        for names in self.names.tie(self.empty):
            if any(name.startswith(f"{self.prefix}.") for name in names):
                raise self.unsupported(f"its layers share weights ({some(names, 2)})")
        self.tied = getattr(self.head, "weight", None) is self.embedding.weight
        self.layer_names: list[list[str]] = [list(layer.state_dict()) for layer in self.layers]
        # A rehearsal finds these out. The axis is that of a hidden state's rows; its tokens follow.
        self.handovers: list[Handover] = []
        self.row_axis = 0

    def in_float32(self) -> "StreamedModel":
        return StreamedModel(self.checkpoint, self.device, torch.float32, self.trust_remote_code)

    def unsupported(self, reason: str) -> UnsupportedModel:
        return UnsupportedModel(f"{self.module.config.model_type} is not supported yet: {reason}.")

    @property
    def vocabulary(self) -> int:
        return self.embedding.weight.shape[0]

    def size(self, key: str) -> int:
        """A number from the config, or 0 if it has none that holds for all layers."""
        with suppress(Exception):  # the config raises for a key that varies
            if isinstance(value := getattr(self.config, key), int):
                return value
        return 0

    @property
    def width(self) -> int:
        return self.size("hidden_size") or self.embedding.weight.shape[1]

    @property
    def positions(self) -> int | None:
        """The longest row that the model takes."""
        limit = self.size("max_position_embeddings") or self.size("max_seq_len")
        return limit if limit > 1 else None

    def path(self, index: int, name: str) -> str:
        return f"{self.prefix}.{index}.{name}"

    def parts(self, index: int, name: str) -> list[Part]:
        return self.names.parts(self.path(index, name))

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those that tensors on disk must have, unless loading rearranges them."""
        plain = {key: tuple(self.empty[name].shape) for name, key in self.names.stored.items() if name in self.empty}
        return plain | self.names.shapes

    def layer_entries(self, index: int) -> dict[str, Entry]:
        entries = {name: self.names.entries.get(self.path(index, name)) for name in self.layer_names[index]}
        return {name: entry for name, entry in entries.items() if entry}

    @property
    def layer_bytes(self) -> int:
        """Of the largest layer, as it runs."""
        sizes = (sum(entry.numel for entry in self.layer_entries(index).values()) for index in range(len(self.layers)))
        return max(sizes) * self.dtype.itemsize

    @property
    def layers_ahead(self) -> int:
        """How many may be read before they are needed."""
        return total_memory(self.device) // (8 * self.layer_bytes)

    def read_layer(self, index: int) -> Tensors:
        tensors = {name: entry.read(self.device) for name, entry in self.layer_entries(index).items()}
        checked = (name for name in tensors if self.path(index, name) in self.parameters)  # buffers may hold Inf
        self._require_finite({self.path(index, name): tensors[name] for name in checked})
        return tensors

    def read_layers(self, indices: range, ahead: int = 1) -> Iterator[tuple[int, Tensors]]:
        """The next layers are read while the caller works on this one, unless they are very large."""
        return prefetched(self.read_layer, indices, self.device, min(ahead, self.layers_ahead))

    def _require_finite(self, tensors: dict[str, Tensor]) -> None:
        """The error names the tensor on disk, of which one in memory may have many."""
        for name in not_finite(tensors):
            for key in self.names.sources[name]:
                require_finite({key: self.checkpoint.tensors[key].read()})
            require_finite({name: tensors[name]})

    def _outer_names(self, head: bool) -> list[str]:
        """What text passes through outside the stack: not the towers for other kinds of input."""
        skipped = [self.prefix, *anatomy.towers(self.module, self.prefix)]
        skipped += [name for name, module in self.module.named_modules() if module is self.head and not head]
        return [name for name in self.empty if not name.startswith(tuple(f"{each}." for each in skipped))]

    def check_tensors(self) -> None:
        needed = self._outer_names(head=True) + [name for name in self.empty if name.startswith(f"{self.prefix}.")]
        self.names.check({name: self.empty[name] for name in needed if name in self.parameters})

    def load_outer(self, head: bool) -> None:
        """Load what surrounds the layers, for the rest of the model's life."""
        towers = self.parameters.difference(self._outer_names(head=True))
        self._settle(self._outer_names(head), (name for name in towers if not name.startswith(f"{self.prefix}.")))

    def load_all_but(self, skipped: set[str]) -> None:
        """Load the whole model, towers too."""
        present = self.parameters.intersection(self.names.entries)
        self.names.check({name: self.empty[name] for name in present})
        self._settle((name for name in self.empty if name not in skipped), self.parameters - present)

    def _settle(self, names: Iterable[str], absent: Iterable[str]) -> None:
        for owner in self.module.modules():
            for leaf, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, leaf, buffer.to(self.device))
        self._load(names)
        for name in absent:  # a model asks its first parameter, often a tower's, which device it is on
            empty = self.empty[name]
            self._set(name, torch.tensor(torch.nan, device=self.device).to(empty.dtype).expand_as(empty))

    @contextmanager
    def with_head(self) -> Iterator[None]:
        """The head is as large as several layers, so it is let go afterwards."""
        names = set(self._outer_names(head=True)) - set(self._outer_names(head=False))
        try:
            self._load(names)
            yield
        finally:
            for name in names:
                self._set(name, self.empty[name])

    def _load(self, names: Iterable[str]) -> None:
        loaded: dict[int, Tensor] = {}
        for name in names:
            if (entry := self.names.entries.get(name)) is None:
                continue
            if id(entry) not in loaded:
                loaded[id(entry)] = self._cast(name, entry.read(self.device))
                if name in self.parameters:
                    self._require_finite({name: loaded[id(entry)]})
                    loaded[id(entry)] = nn.Parameter(loaded[id(entry)], requires_grad=False)
            self._set(name, loaded[id(entry)])

    def _cast(self, name: str, tensor: Weight) -> Weight:
        if not isinstance(tensor, Tensor):
            return tensor
        dtype = torch.float32 if compat.kept_in_float32(self.module, name) else self.empty[name].dtype
        return tensor.to(self.device, dtype)

    def _set(self, name: str, value: Weight) -> None:
        path, _, leaf = name.rpartition(".")
        owner = self.module.get_submodule(path)
        if not isinstance(value, Tensor):
            delattr(owner, leaf)
        elif name in self.parameters and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(owner, leaf, value)

    def cast(self, index: int, tensors: dict[str, Weight]) -> dict[str, Weight]:
        """A layer's tensors in the types that it runs in."""
        return {name: self._cast(self.path(index, name), tensor) for name, tensor in tensors.items()}

    def put(self, index: int, tensors: dict[str, Weight]) -> None:
        for name, tensor in self.cast(index, tensors).items():
            self._set(self.path(index, name), tensor)

    @contextmanager
    def holding(self, index: int, tensors: dict[str, Weight]) -> Iterator[nn.Module]:
        """Layer `index` with these weights, which are let go afterwards."""
        try:
            self.put(index, tensors)
            yield self.layers[index]
        finally:
            for name in self.parameters.intersection(self.path(index, name) for name in tensors):
                self._set(name, self.empty[name])

    def forward(self, ids: Tensor, route: Callable[..., Any]) -> Any:
        """The model's forward, with `route(index, forward, *args, **kwargs)` called in place of each layer."""
        for index, layer in enumerate(self.layers):
            vars(layer)["forward"] = partial(route, index, layer.forward)
        try:
            return self.text(input_ids=ids.to(self.device), use_cache=False)
        finally:
            for layer in self.layers:
                del vars(layer)["forward"]

    def _resume_at(self, target: int, state: State, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        handover = self.handovers[index]
        if index < target:
            return handover.answer(state if index == target - 1 else state[:1])
        if index:
            self.handovers[index - 1].refill(state, kwargs)
        raise _LayerDone(handover.save(forward(*args, **kwargs), kwargs))

    def run_layer(self, index: int, ids: Tensor, state: State) -> State:
        """What layer `index` hands over, given what the layer before did."""
        try:
            self.forward(ids, partial(self._resume_at, index, state))
        except _LayerDone as done:
            return done.args[0]
        raise self.unsupported(f"its forward skips layer {index}")

    def logits(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """Logits from the last layer's hidden state."""
        return self.forward(ids, partial(self._resume_at, len(self.layers), [hidden])).logits

    def piece(self, hidden: Tensor, row: int, tokens: slice) -> Tensor:
        """A view of some tokens of one row of a hidden state."""
        return hidden[(*[slice(None)] * self.row_axis, slice(row, row + 1), tokens)]
