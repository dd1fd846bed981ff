"""The loop for jobs that run no layer: several shards are read, and several written, while the device works on one.

Each rank takes a share of the shards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from quantkit.hardware import device_memory, host_memory
from quantkit.loopers.work import Work
from quantkit.model.prefetch import Tensors, prefetched
from quantkit.progress import Progress

MOST_AT_ONCE = {"cpu": 2, "cuda": 4}  # shards on their way in, and as many on their way out


def run(
    work: Work, read: Callable[[int], Tensors], change: Callable[[int, Tensors], tuple[Tensors, list[dict[str, Any]]]],
    largest: int, max_memory: float | None, progress: Progress, title: str,
) -> None:  # fmt: skip
    """`change` makes a shard and its rows of the report from what `read` gives, which takes at most `largest` bytes."""
    room = min(device_memory(work.device, max_memory), host_memory())
    work.behind = max(1, depth := min(MOST_AT_ONCE[work.device.type], room // (4 * largest)))
    left = [step for step in range(work.layers) if step not in work.records]
    for step, tensors in prefetched(read, work.ranks.share(left), work.device, depth):
        progress.stage(title, work.layers - len(left) + left.index(step), work.layers)
        shard, modules = change(step, tensors)
        work.commit_layer(step, shard, {}, partial(progress.layer_finished, step), modules)
        del shard
