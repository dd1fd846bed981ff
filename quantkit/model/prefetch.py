"""Reading tensors to the device on other threads, while the caller works on those that came before."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def prefetched(
    read: Callable[[int], Tensors], steps: Sequence[int], device: torch.device, ahead: int
) -> Iterator[tuple[int, Tensors]]:
    """Each step with `read(step)`, while `ahead` more are under way. A dict is emptied when the next is wanted."""
    gpu, threads = device.type == "cuda", max(ahead, 1)
    main = torch.cuda.current_stream(device) if gpu else None
    sides = [torch.cuda.Stream(device) if gpu else None for _ in range(threads)]

    def fetch(place: int) -> Tensors:
        with torch.cuda.stream(side := sides[place % threads]):
            tensors = read(steps[place])
        if side and main:
            side.synchronize()
            for tensor in tensors.values():
                tensor.record_stream(main)
        return tensors

    readers, waiting = ThreadPoolExecutor(threads), deque[Future[Tensors]]()
    try:
        for place, step in enumerate(steps):
            for later in range(place + len(waiting), min(place + ahead + 1, len(steps))):
                waiting.append(readers.submit(fetch, later))
            yield step, (tensors := waiting.popleft().result())
            tensors.clear()
    finally:
        readers.shutdown(cancel_futures=True)
