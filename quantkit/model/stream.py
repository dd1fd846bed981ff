"""A model that holds one decoder layer at a time.

To run layer i, the model's own forward is entered again: earlier layers answer at once with the saved hidden
state, and layer i leaves with its result. So every layer gets the masks and positions that the model gives it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit.errors import QuantkitError, UnsupportedModel, some
from quantkit.model import compat
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.shards import Entry


class _LayerDone(Exception):
    """Carries a layer's output out of the model's forward."""


class StreamedModel:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, trust_remote_code: bool = False
    ) -> None:
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype
        self.module = compat.build_empty(checkpoint, dtype, trust_remote_code)
        self.config = self.module.config.get_text_config()
        self.prefix, self.layers = self._find_stack()
        self.empty: dict[str, Tensor] = self.module.state_dict(keep_vars=True)
        self.parameters = {name for name, tensor in self.empty.items() if isinstance(tensor, nn.Parameter)}
        self.stored, self._converted = compat.match_names(self.module, checkpoint.tensors)
        self.borrowed = self._tied_keys()
        self.stored |= self.borrowed
        head = getattr(self.module.get_output_embeddings(), "weight", None)
        self.tied = head is self.module.get_input_embeddings().weight
        self.layer_names: list[list[str]] = [list(layer.state_dict()) for layer in self.layers]
        # What each layer returns after its hidden state, or None for a bare tensor. A rehearsal fills it in.
        self.extras: list[tuple[None, ...] | None] = [None] * len(self.layers)

    def unsupported(self, reason: str) -> UnsupportedModel:
        return UnsupportedModel(f"{self.module.config.model_type} is not supported yet: {reason}.")

    def _find_stack(self) -> tuple[str, nn.ModuleList]:
        text = set(self.module.get_decoder().modules())
        stacks = [
            (name, module)
            for name, module in self.module.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == getattr(self.config, "num_hidden_layers", 0) > 0
        ]
        if not stacks:
            raise self.unsupported("it has no single stack of decoder layers")
        return max(stacks, key=lambda item: (item[1] in text, sum(p.numel() for p in item[1].parameters())))

    def _tied_keys(self) -> dict[str, str]:
        """For each tied weight that is not stored itself, the name on disk of its twin."""
        borrowed: dict[str, str] = {}
        aliases = defaultdict(list)
        for name, tensor in self.empty.items():
            aliases[id(tensor)].append(name)
        for names in aliases.values():
            if len(names) > 1 and any(name.startswith(f"{self.prefix}.") for name in names):
                raise self.unsupported(f"its layers share weights ({some(names)})")
            if key := next((self.stored[name] for name in names if name in self.stored), None):
                borrowed |= {name: key for name in names if name not in self.stored}
        return borrowed

    @property
    def vocabulary(self) -> int:
        return self.module.get_input_embeddings().weight.shape[0]

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", None) or self.module.get_input_embeddings().weight.shape[1]

    @property
    def positions(self) -> int | None:
        """The longest row that the model takes."""
        limit = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", 0)
        return limit if limit > 1 else None

    def path(self, index: int, name: str) -> str:
        return f"{self.prefix}.{index}.{name}"

    def key(self, index: int, name: str) -> str:
        """The name on disk of a layer's tensor."""
        return self.stored[self.path(index, name)]

    def linear_key(self, index: int, name: str) -> str:
        """The name on disk of a layer's Linear."""
        return self.key(index, f"{name}.weight").removesuffix(".weight")

    def layer_entries(self, index: int) -> dict[str, Entry]:
        names = (name for name in self.layer_names[index] if self.path(index, name) in self.stored)
        return {name: self.checkpoint.tensors[self.key(index, name)] for name in names}

    def read_layers(self, indices: range) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each layer's tensors, on the device. The next layer is read while the caller works on this one."""
        side = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        main = torch.cuda.current_stream(self.device) if side else None

        def read(index: int) -> dict[str, Tensor]:
            with torch.cuda.stream(side):
                tensors = {name: entry.read(self.device) for name, entry in self.layer_entries(index).items()}
                # Buffers may hold infinities on purpose.
                checked = (name for name in tensors if self.path(index, name) in self.parameters)
                require_finite({self.key(index, name): tensors[name] for name in checked})
            if side and main:
                side.synchronize()
                for tensor in tensors.values():
                    tensor.record_stream(main)
            return tensors

        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for index in indices:
                tensors = (ahead or reader.submit(read, index)).result()
                ahead = reader.submit(read, index + indices.step) if index != indices[-1] else None
                yield index, tensors

    def _outer_names(self, head: bool) -> list[str]:
        """What text passes through outside the stack: not the towers for other kinds of input."""
        output = self.module.get_output_embeddings()
        skipped = [
            f"{name}."
            for name, module in self.module.named_modules()
            if (module is output and not head)
            or (name and isinstance(module, PreTrainedModel) and not self.prefix.startswith(f"{name}."))
        ]
        return [name for name in self.empty if not name.startswith((f"{self.prefix}.", *skipped))]

    def check_tensors(self) -> None:
        """Refuse a checkpoint that transformers would complete with random numbers."""
        needed = self._outer_names(head=True) + [name for name in self.empty if name.startswith(f"{self.prefix}.")]
        if converted := [name for name in needed if name in self._converted]:
            raise self.unsupported(f"transformers rearranges {some(converted, 1)} while loading")
        if missing := [name for name in needed if name in self.parameters and name not in self.stored]:
            raise QuantkitError(f"{self.checkpoint.name} lacks {some(missing)}. Copy the whole model again.")
        for name in self.parameters.intersection(needed):
            entry, shape = self.checkpoint.tensors[self.stored[name]], tuple(self.empty[name].shape)
            if entry.shape != shape:
                raise QuantkitError(f"{self.stored[name]} has shape {entry.shape}, but config.json implies {shape}.")
            if self.empty[name].is_floating_point() and not (
                entry.dtype.is_floating_point and entry.dtype.itemsize > 1
            ):
                raise QuantkitError(f"{self.stored[name]} is stored as {entry.dtype}. Use the unquantized model.")

    def load_outer(self, head: bool) -> None:
        """Load what surrounds the layers, for the rest of the model's life."""
        for owner in self.module.modules():
            for leaf, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, leaf, buffer.to(self.device))
        self._load(self._outer_names(head))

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
        loaded: dict[str, Tensor] = {}
        for name in names:
            if (key := self.stored.get(name)) is None:
                continue
            if key not in loaded:
                loaded[key] = self._cast(name, self.checkpoint.tensors[key].read(self.device))
                if name in self.parameters:
                    require_finite({key: loaded[key]})
            self._set(name, loaded[key])

    def _cast(self, name: str, tensor: Tensor) -> Tensor:
        dtype = torch.float32 if compat.kept_in_float32(self.module, name) else self.empty[name].dtype
        return tensor.to(self.device, dtype)

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        value = nn.Parameter(tensor, requires_grad=False) if name in self.parameters else tensor
        setattr(self.module.get_submodule(owner), leaf, value)

    def cast(self, index: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A layer's tensors in the types that it runs in."""
        return {name: self._cast(self.path(index, name), tensor) for name, tensor in tensors.items()}

    def put(self, index: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self.cast(index, tensors).items():
            self._set(self.path(index, name), tensor)

    @contextmanager
    def holding(self, index: int, tensors: dict[str, Tensor]) -> Iterator[nn.Module]:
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
            return self.module(input_ids=ids.to(self.device), use_cache=False)
        finally:
            for layer in self.layers:
                del vars(layer)["forward"]

    def _resume_at(self, target: int, hidden: Tensor | None, index: int, forward: Any, /, *args: Any, **kw: Any) -> Any:
        if index == target:
            raise _LayerDone(hidden_state(forward(*args, **kw)))
        extras = self.extras[index]
        return hidden if extras is None else (hidden, *extras)

    def run_layer(self, index: int, ids: Tensor, hidden: Tensor | None) -> Tensor:
        """The output of layer `index`, given that of the layer before."""
        try:
            self.forward(ids, partial(self._resume_at, index, hidden))
        except _LayerDone as done:
            return done.args[0].contiguous()
        raise self.unsupported(f"its forward skips layer {index}")

    def logits(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """Logits from the output of the last layer."""
        return self.forward(ids, partial(self._resume_at, len(self.layers), hidden)).logits


def hidden_state(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def require_finite(tensors: dict[str, Tensor]) -> None:
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()}
    if floats:
        finite = torch.stack([torch.stack(tensor.aminmax()).isfinite().all() for tensor in floats.values()]).tolist()
        for name in (name for name, good in zip(floats, finite, strict=True) if not good):
            raise QuantkitError(f"{name} holds NaN or Inf. Check that the model is intact.")
