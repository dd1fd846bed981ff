"""What `--effort best` measures: which tokens and which outputs of each Linear the predictions depend on.

For the gradients g that reach a group's outputs, a token weighs `|g|` in the inputs' Hessian, and the outputs' is the
sum of `g g' / |g|`.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from quantkit.loopers.backward import Step, batch_tokens, descend, outlets
from quantkit.loopers.work import Work
from quantkit.model.activations import Batch, make_batches
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup, LayerTree
from quantkit.plan import Plan
from quantkit.processors.statistics import Hessian
from quantkit.progress import Progress
from quantkit.ranks import Ranks


class Sensitivity:
    """One layer's measurements."""

    def __init__(self, work: Work, index: int, model: StreamedModel) -> None:
        self._entries, self._model = work.sensitivity(index), model
        own = f".tokens.{work.ranks.rank}"
        self._tokens = {k.removesuffix(own): e.read(model.device) for k, e in self._entries.items() if k.endswith(own)}

    def token_weights(self, group: InputGroup, batch: Batch) -> Tensor:
        """What to multiply each token's inputs by, as a column."""
        return self._tokens[group.first][batch.span, None].sqrt().to(self._model.dtype)

    def outputs(self, group: InputGroup) -> Tensor:
        return self._entries[f"{group.first}.outputs"].read(self._model.device).float()


def _keeps_whole(tree: LayerTree, group: InputGroup, width: int) -> bool:
    """The outputs of an MLP's wide side are close to independent, and their Hessian would be by far the largest."""
    return _rows(group) <= 3 * width or group.rows < max(other.rows for other in tree.groups)


def _rows(group: InputGroup) -> int:
    """Those of its outlets."""
    return (group.second or group).rows


def disk_needs(plan: Plan) -> int:
    sizes = (_rows(g) ** 2 for tree in plan.trees for g in tree.groups if _keeps_whole(tree, g, plan.model.width))
    return 2 * sum(sizes)


def measure(plan: Plan, work: Work, rows: list[Tensor], room: int, progress: Progress) -> None:
    """Measure every unfinished layer, unless that has been done."""
    layers = work.ranks.share(range(work.finished_layers(), len(plan.trees)))
    if all(work.ranks.gather(all(map(work.has_sensitivity, layers)))):
        return
    batches = make_batches(rows, min(batch_tokens(plan.model), work.split.batch_tokens // 4), plan.model.device)
    for step in descend(plan, work, batches, 0, room, progress):
        work.save_sensitivity(step.index, _Measurement(step, plan.trees[step.index]).run(work.ranks))
    work.agree()


def _row_sizes(weight: Tensor) -> Tensor:
    """Squared, and for experts their mean."""
    matrices = weight.view(-1, *weight.shape[-2:])
    return torch.stack([matrix.norm(dim=1, dtype=torch.float32) for matrix in matrices]).square_().mean(0)


class _Measurement:
    def __init__(self, step: Step, tree: LayerTree) -> None:
        model, tensors = step.model, step.tensors
        self.step, self.model, self.tree = step, model, tree
        # A row's errors are in proportion to its weights, so its gradient counts by their size.
        weights = ([tensors[f"{name}.weight"] for name in (group.second or group).linears] for group in tree.groups)
        self.sizes = [torch.cat([*map(_row_sizes, each)]) for each in weights]
        self.tokens: list[list[Tensor]] = [[] for _ in tree.groups]
        self.outputs: list[Any] = [
            Hessian(_rows(group), model.device) if _keeps_whole(tree, group, model.width) else torch.zeros_like(size)
            for group, size in zip(tree.groups, self.sizes, strict=True)
        ]

    def run(self, ranks: Ranks) -> dict[str, Tensor]:
        for reached in self.step.passes(chain(*map(outlets, self.tree.groups))):
            reached.arguments.clear()
            self._add(reached.batch, reached.gradients)
        return self._results(ranks)

    def _add(self, batch: Batch, gradients: dict[str, Tensor]) -> None:
        for place, group in enumerate(self.tree.groups):
            gradient = torch.cat([batch.tokens(gradients.pop(name)) for name in outlets(group)], 1)
            squares = gradient.float().square()
            self.tokens[place].append(norms := (squares @ self.sizes[place]).sqrt_())
            shares = torch.where(norms > 0, 1 / norms, 0.0)
            if isinstance(self.outputs[place], Hessian):
                self.outputs[place].add(gradient.mul_(shares.sqrt_()[:, None]))
            else:
                self.outputs[place] += shares @ squares

    def _results(self, ranks: Ranks) -> dict[str, Tensor]:
        """Scaled to a mean of 1. With few tokens, or no finite gradient, all tokens and outputs come to count alike."""
        results: dict[str, Tensor] = {}
        for group, own, sums in zip(self.tree.groups, map(torch.cat, self.tokens), self.outputs, strict=True):
            outputs = ranks.sum_(sums.finish()[0] if isinstance(sums, Hessian) else sums)
            tokens = torch.cat(shares := ranks.gather(own))
            diagonal = outputs.diagonal() if outputs.ndim == 2 else outputs
            trust = len(tokens) / (len(tokens) + self.model.width)
            outputs *= trust / diagonal.mean()
            diagonal += 1 - trust
            tokens = tokens * (trust / tokens.mean()) + (1 - trust)
            if not (tokens.isfinite().all() & outputs.isfinite().all()):
                tokens, outputs = torch.ones_like(tokens), outputs.new_ones(len(outputs))
            results[f"{group.first}.outputs"] = outputs.bfloat16()
            for rank, share in enumerate(tokens.split([*map(len, shares)])):
                results[f"{group.first}.tokens.{rank}"] = share
        return results
