"""The loop for methods that need no data: no layer is run."""

from functools import partial

from quantkit.loopers.layer import Layer
from quantkit.loopers.packing import packed
from quantkit.loopers.work import Work
from quantkit.plan import Plan
from quantkit.progress import Progress


def run(plan: Plan, work: Work, progress: Progress) -> None:
    for index, tensors in plan.model.read_layers(range(work.finished_layers(), len(plan.trees))):
        progress.stage("Quantizing", index, len(plan.trees))
        layer = Layer(plan, index, tensors)
        for group in layer.tree.groups:
            layer.round(group)
        modules = layer.report()
        work.commit_layer(index, packed(layer), {}, partial(progress.layer_finished, index), modules)
        del layer
