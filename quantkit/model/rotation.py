"""A model seen with its residual stream rotated, which spreads outliers over all channels and changes no logit.

An RMS norm without its weight commutes with any rotation R. So each norm's weight moves into the Linears that read
it, those take `W R`, the ones that add to the stream take `R' W`, and an engine needs nothing new.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import UnsupportedModel, some
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.exceptions import known_exceptions
from quantkit.model.rehearsal import head_input, rehearsal, trial_ids
from quantkit.model.shards import Derived
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree


def _inexact(reason: str) -> UnsupportedModel:
    return UnsupportedModel(f"--rotate cannot be exact for this model: {reason}. Leave it out.")


def hadamard(size: int) -> Tensor:
    """Sylvester's orthogonal matrix. An odd factor takes a Hartley matrix, whose entries are nearly as even."""
    if size % 2 == 0:
        return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double() / math.sqrt(2), hadamard(size // 2))
    angles = torch.outer(torch.arange(size), torch.arange(size)).remainder(size).double() * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)


def random_signs(width: int, seed: int) -> Tensor:
    return torch.randint(2, (width,), generator=torch.Generator().manual_seed(seed % 2**63)) * 2 - 1


class Rotation:
    """Signs, then a Hadamard matrix, kept as its two Kronecker factors."""

    def __init__(self, signs: Tensor) -> None:
        inner = math.gcd(len(signs), 64)
        self._factors = hadamard(len(signs) // inner), hadamard(inner)  # both symmetric
        self._signs = signs.double()

    def __call__(self, x: Tensor, scale: Tensor | float = 1.0, back: bool = False) -> Tensor:
        """`(x * scale) R`, or with `back` its inverse for a scale of 1.

        In float64, which no precision setting of another thread reaches, and a few rows at a time.
        """
        outer, inner, signs = (tensor.to(x.device) for tensor in (*self._factors, self._signs))
        result = torch.empty_like(x, memory_format=torch.contiguous_format)
        step = max(1, (1 << (19 if x.is_cpu else 24)) // len(signs))
        rows = (tensor.reshape(-1, len(signs)).split(step) for tensor in (x, result))
        for part, out in zip(*rows, strict=True):
            part = part.double() if back else part * (signs * scale)
            mixed = (outer @ (part.reshape(len(part), len(outer), -1) @ inner)).flatten(1)
            out.copy_(mixed * signs if back else mixed)
        return result


@dataclass(frozen=True)
class _Sites:
    """The modules that touch the stream, by their names in memory."""

    embedding: str
    head: str
    norms: dict[str, float]  # what each adds to its weight
    readers: dict[str, str]  # Linear: its norm
    writers: list[str]


def rotated(model: StreamedModel, trees: list[LayerTree], signs: Tensor) -> Checkpoint:
    """The rotated view of the checkpoint. `model`, in float32, is used up in proving it exact."""
    if reason := known_exceptions(model).get("unrotated"):
        raise _inexact(reason)
    rotation = Rotation(signs)
    with rehearsal(model, head=False):
        sites = _find_sites(model, trees)
        _prove(model, sites, rotation)

    source, tensors = model.checkpoint.tensors, dict(model.checkpoint.tensors)

    def derive(name: str, compute: Any, *more: str) -> None:
        if not model.names.kept_upright(name):
            raise _inexact(f"{name} is stored in another layout than it runs in")
        others = tuple(model.names.entries[part] for part in more)
        for key in model.names.sources[name]:
            derived = Derived(source[key].shape, source[key].dtype, (source[key], *others), compute)
            tensors[name if name in model.names.borrowed else key] = derived

    derive(f"{sites.embedding}.weight", rotation)
    for norm, offset in sites.norms.items():
        derive(f"{norm}.weight", partial(torch.full_like, fill_value=1 - offset))
    for name, norm in sites.readers.items():
        derive(f"{name}.weight", partial(_reading, rotation, sites.norms[norm]), f"{norm}.weight")
    for name in sites.writers:
        derive(f"{name}.weight", lambda weight: rotation(weight.mT).mT)
        if f"{name}.bias" in model.names.entries:
            derive(f"{name}.bias", rotation)
    untied = {"tie_word_embeddings": False} if model.tied else {}
    return replace(model.checkpoint, config=model.checkpoint.config | untied, tensors=tensors)


def _reading(rotation: Rotation, offset: float, weight: Tensor, norm: Tensor) -> Tensor:
    return rotation(weight, norm.double() + offset)


def _find_sites(model: StreamedModel, trees: list[LayerTree]) -> _Sites:
    names = {module: name for name, module in model.module.named_modules()}
    embedding, head = names[model.embedding], names[model.head]
    readers: dict[str, str] = {}
    norms, writers = {}, []
    for index, tree in enumerate(trees):
        if not tree.writers:
            raise _inexact(f"layer {index} has a norm or a gate between its Linears and the residual stream")
        seconds = {group.inlet: group.second.first for group in tree.groups if group.second}
        writers += [model.path(index, seconds.get(name, name)) for name in tree.writers]
        for group in tree.groups:
            if (absorber := group.absorber) and absorber.kind != "rows" and group.columns == model.width:
                norms[norm := model.path(index, absorber.module)] = absorber.offset
                readers |= {model.path(index, name): norm for name in (*group.linears, *group.riders)}

    outer = {name: tensor for name, tensor in model.empty.items() if not name.startswith(f"{model.prefix}.")}
    vectors = [name for name, tensor in outer.items() if name.endswith(".weight") and tensor.shape == (model.width,)]
    if biased := [
        name for name in (*norms, *(v.removesuffix(".weight") for v in vectors)) if f"{name}.bias" in model.empty
    ]:
        raise _inexact(f"{biased[0]} is a LayerNorm with a bias, not an RMS norm")
    ours = {
        key
        for name, keys in model.names.sources.items()
        if name not in outer or name in (f"{embedding}.weight", f"{head}.weight")
        for key in keys
    }
    if others := [key for key, entry in model.checkpoint.tensors.items() if len(entry.shape) == 2 and key not in ours]:
        raise _inexact(f"{some(others, 2)}, outside the layers, may read or write the residual stream")
    if len(vectors) != 1:
        raise _inexact("it does not end in one RMS norm with a weight")
    readers[head] = final = vectors[0].removesuffix(".weight")
    norm = model.module.get_submodule(final)
    x = torch.randn(1, 1, model.width, device=model.device)
    norms[final] = float(torch.func.functional_call(norm, {"weight": torch.zeros_like(x[0, 0])}, x).any())
    return _Sites(embedding, head, norms, readers, writers)


def _prove(model: StreamedModel, sites: _Sites, rotation: Rotation) -> None:
    """Rotate the stream with hooks that do what the new weights will, and compare what reaches the head."""
    module, ids = model.module.get_submodule, trial_ids(model)

    def run() -> Tensor:
        return head_input(model, lambda: model.text(input_ids=ids.to(model.device), use_cache=False))

    def undo(scale: Tensor, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return rotation(args[0], back=True) * scale, *args[1:]

    expected, scales = run(), {}
    for name, offset in sites.norms.items():
        norm: Any = module(name)
        scales[name] = norm.weight + offset
        norm.weight = nn.Parameter(torch.full_like(norm.weight, 1 - offset), requires_grad=False)
    with ExitStack() as hooks:
        for name in (sites.embedding, *sites.writers):
            hooks.enter_context(module(name).register_forward_hook(lambda _, __, output: rotation(output)))
        for name, source in sites.readers.items():
            hooks.enter_context(module(name).register_forward_pre_hook(partial(undo, scales[source])))
        change = float((run() - expected).norm() / expected.norm())
    if not change < 2e-3:  # above the noise of TF32, and below the 1 / sqrt(width) that a mean makes
        raise _inexact(
            f"a trial rotation changed its output by {change:.2%} (a norm that subtracts the mean is one cause)"
        )
