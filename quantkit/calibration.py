"""How much data a model's solves need, and how far to trust what there is."""

from quantkit.data.encoder import Encoder
from quantkit.data.sampling import Sample, default_amount, draw
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree
from quantkit.recipe import Recipe


def _widest(trees: list[LayerTree]) -> int:
    return max((group.columns for tree in trees for group in tree.every_group), default=0)


def calibration(
    recipe: Recipe, model: StreamedModel, trees: list[LayerTree], columns: int = 0
) -> tuple[Sample, list[str]]:
    """Rows for solving these trees, or a matrix of this many columns, and a note if they are too few."""
    shared = [group.columns * group.experts // 32 for tree in trees for group in tree.groups]  # experts share them
    widest, encoder = _widest(trees), Encoder(model.checkpoint.folder, model.vocabulary, model.trust_remote_code)
    sample = draw(recipe, encoder, model.positions, *default_amount(max(widest, columns, *shared)), seed=recipe.seed)
    note = f"There are fewer tokens ({sample.tokens}) than columns ({widest}). More data would help."
    return sample, [note] * (sample.tokens < widest)


def damping(effort: str, trees: list[LayerTree], sample: Sample) -> float:
    """The fewer tokens there are for each column, the less of their Hessian holds for other text."""
    return round(min(max(0.02 if effort == "fast" else 0.05, _widest(trees) / sample.tokens / 4), 1.0), 3)
