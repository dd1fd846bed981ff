"""The error by layer: a model's hidden states against the reference's, at a fixed draw of tokens.

Keeping the reference's states at those tokens alone lets it run once, however many models follow.
"""

import torch
from torch import Tensor

from quantkit.model.activations import Activations, Batch
from quantkit.model.stream import StreamedModel

TOKENS = 512
_ALIKE = 0.5  # quantized embeddings differ by less than this, and rotated or unrelated ones by about 1.4


class LayerErrors:
    """`keep` each layer of the reference. Then, for each model, `begin`, `compare` each layer, and `end`."""

    def __init__(self, reference: StreamedModel, batches: list[Batch], store: Activations) -> None:
        self._reference, self._batches, self._store = reference, batches, store
        drawn = torch.randperm(batches[-1].span.stop, generator=torch.Generator().manual_seed(0))[:TOKENS].sort().values
        self._places = [drawn[(each.span.start <= drawn) & (drawn < each.span.stop)] for each in batches]
        self._axis = reference.row_axis
        self._rotation: Tensor | None = None
        self._errors: list[Tensor] | None = None

    def keep(self, index: int, hidden: Activations) -> None:
        self._store[index] = [self._pick(hidden)]

    def begin(self, model: StreamedModel) -> None:
        """A model of other shapes has no error by layer."""
        ours, theirs = model.embedding.weight, self._reference.embedding.weight
        self._axis, self._rotation, self._errors = model.row_axis, None, None
        if ours.shape == theirs.shape and len(model.layers) == len(self._reference.layers):
            self._rotation, self._errors = _rotation(ours, theirs), []

    def compare(self, index: int, hidden: Activations) -> None:
        if self._errors is None:
            return
        ours, (theirs,) = self._pick(hidden), self._store[index]
        if ours.shape != theirs.shape:
            self._errors = None
            return
        if self._rotation is not None and ours.shape[1] % len(self._rotation) == 0:
            ours = (ours.unflatten(1, (-1, len(self._rotation))) @ self._rotation).flatten(1)
        # Token by token, or the few tokens with huge states would hide all others.
        self._errors.append(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)).mean())

    def end(self) -> list[float] | None:
        return torch.stack(self._errors).tolist() if self._errors else None

    def _pick(self, hidden: Activations) -> Tensor:
        picked = []
        for number, (batch, places) in enumerate(zip(self._batches, self._places, strict=True)):
            if len(places):
                state = hidden[number][0].movedim((self._axis, self._axis + 1), (0, 1))
                picked.append(batch.tokens(state)[places - batch.span.start])
        return torch.cat(picked)


def _rotation(ours: Tensor, theirs: Tensor) -> Tensor | None:
    """If a model's residual stream is rotated, so are its embeddings. This is the way back (orthogonal Procrustes)."""
    step = max(1, len(ours) // (4 * ours.shape[1]))
    ours, theirs = ours[::step], theirs[::step]
    bound = _ALIKE * theirs.norm()
    if (ours - theirs).norm() <= bound:
        return None
    left, _, right = torch.linalg.svd(ours.T.double() @ theirs.double())
    rotation = (left @ right).to(ours.dtype)
    return rotation if (ours @ rotation - theirs).norm() <= bound else None
