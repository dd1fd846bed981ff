"""An original model, seen with the rotation and the channel factors that its quantized form was given.

They are told from the weights. Whatever comes out, the model that is seen computes what the original does.
"""

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.model.ends import ends_of
from quantkit.model.prefetch import Tensors
from quantkit.model.rotation import Rotation
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import Absorber, LayerTree
from quantkit.processors.folding import fold

MOST_FACTOR = 2.0**16
SAMPLE_TOKENS = 4096


def not_the_original(original: StreamedModel, quantized: StreamedModel, evidence: str) -> QuantkitError:
    return QuantkitError(
        f"{quantized.checkpoint.name} was not made from {original.checkpoint.name}, or was changed in a way that "
        f"quantkit cannot follow: {evidence}. Give its own original as --reference."
    )


def require_same_shapes(original: StreamedModel, quantized: StreamedModel) -> None:
    """Of the layers and the table of tokens. Only one of the two may have its head tied."""
    before, after = (
        {name: each.shape for name, each in model.empty.items() if name.startswith(f"{model.prefix}.")}
        | {"table of tokens": model.embedding.weight.shape}
        for model in (original, quantized)
    )
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        raise not_the_original(original, quantized, f"only one has a {name} of that shape")


def rotation_signs(original: StreamedModel, quantized: StreamedModel, tolerance: float) -> Tensor | None:
    """None if the residual stream is not rotated. The tables of tokens may differ by this share."""
    step = max(1, original.vocabulary // SAMPLE_TOKENS)
    before, after = (ends_of(model)[0].weight.read()[::step].float() for model in (original, quantized))
    if (after - before).norm() <= tolerance * before.norm():
        return None
    unmixed = Rotation(torch.ones(before.shape[1]))(after, back=True)
    signs = torch.ones(before.shape[1]).copysign_((before * unmixed).sum(0))
    if not (unmixed * signs - before).norm() <= tolerance * before.norm():
        raise not_the_original(original, quantized, "their tables of tokens differ")
    return signs


def balanced(tree: LayerTree, original: Tensors, quantized: Tensors) -> Tensors:
    """A layer's tensors. Factors within an expert are left out, since nothing outside it sees them."""
    tensors, factors = dict(original), dict[Absorber, Tensor]()
    for group in tree.groups:
        if (absorber := group.absorber) is None:
            continue
        readers = [*group.linears]
        if absorber not in factors:
            factors[absorber], readers = (
                _factors(absorber, group.columns, tensors, quantized),
                [*readers, *group.riders],
            )
            for leaf, offset in (("weight", absorber.offset), ("bias", 0.0)):
                if (name := f"{absorber.module}.{leaf}") in tensors:
                    tensors[name] = fold(absorber, tensors[name][None].float(), factors[absorber], offset)[0]
        for name in (f"{reader}.weight" for reader in readers):
            # Before a router they are powers of two, so experts need no wider type.
            tensors[name] = tensors[name] * factors[absorber].to(
                tensors[name].dtype if group.experts else torch.float32
            )
    return tensors


def _factors(absorber: Absorber, columns: int, original: Tensors, quantized: Tensors) -> Tensor:
    """`[1, K]`. A norm's weights or a bias give them exactly, and a Linear's rows by least squares."""
    weights = [tensors[f"{absorber.module}.weight"] for tensors in (original, quantized)]
    channels = absorber.channels(columns, weights[0].device)
    before, after = ((weight[channels].float() + absorber.offset).view(len(channels), -1) for weight in weights)
    ratios = before.square().sum(1) / (before * after).sum(1)
    if absorber.kind == "rows" and (name := f"{absorber.module}.bias") in original:
        exact = original[name][channels].float() / quantized[name][channels].float()
        ratios = torch.where((exact / ratios - 1).abs() < 0.5, exact, ratios)
    return absorber.spread(torch.where((ratios > 1 / MOST_FACTOR) & (ratios < MOST_FACTOR), ratios, 1.0))[None]
