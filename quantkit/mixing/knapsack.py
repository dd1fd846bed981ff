"""One option from each list, for the least loss within a size."""

import numpy as np

STATES = 4096  # partial choices that are kept. With fewer in all, the result is exact


def choose(sizes: list[list[int]], losses: list[list[float]], budget: int) -> list[int]:
    """The place of each list's option. The smallest options must fit."""
    spare = budget - sum(map(min, sizes))
    used, lost, history = np.zeros(1, np.int64), np.zeros(1), []
    for own, costs in zip(sizes, losses, strict=True):
        used, lost = np.add.outer(np.array(own) - min(own), used).ravel(), np.add.outer(costs, lost).ravel()
        kept = np.lexsort((lost, used))
        kept = kept[used[kept] <= spare]
        kept = kept[np.diff(np.minimum.accumulate(lost[kept]), prepend=np.inf) < 0]  # larger ones must be better
        if len(kept) > STATES:
            kept = kept[np.diff(used[kept] * STATES // (used[kept[-1]] + 1), prepend=-1) > 0]
        history.append(np.divmod(kept, len(used) // len(own)))
        used, lost = used[kept], lost[kept]
    state, chosen = len(used) - 1, []
    for options, earlier in reversed(history):
        chosen.append(int(options[state]))
        state = int(earlier[state])
    return chosen[::-1]
