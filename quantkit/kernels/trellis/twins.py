"""The trellis kernels in plain torch: the path without Triton, and the oracle of the tests."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit import rings
from quantkit.kernels.inference.twins import by_matrix
from quantkit.trellis import Trellis


def best_path(x: Tensor, bits: int, codebook: str, edges: Tensor | None) -> Tensor:
    """The int32 states `[T, n]` whose values are nearest to each row of `x`, by Viterbi's algorithm.

    An edge is the `16 - bits` bits that two states in a row share. With `edges [T]`, a path starts and ends on its own.
    """
    size = 1 if x.is_cpu else 256  # rows at once. One row's sums stay in a CPU's cache
    parts = (slice(start, start + size) for start in range(0, len(x), size))
    return torch.cat([_best_path(x[part], bits, codebook, None if edges is None else edges[part]) for part in parts])


def _best_path(x: Tensor, bits: int, codebook: str, edges: Tensor | None) -> Tensor:
    (count, length), fan, table = x.shape, 1 << bits, rings.values(codebook, x.device).float()
    history = x.new_zeros(length + 1, count, len(table) // fan)  # the least cost of reaching each edge
    if edges is not None:
        history[0].fill_(torch.inf).scatter_(1, edges.long()[:, None], 0.0)
    # A state is (oldest symbol, middle, newest symbol). torch is fast only along a long last axis.
    axes = (0, 1, 3, 2) if bits < 6 else (0, 1, 2, 3)
    choices = table.view(1, fan, -1, fan).permute(axes).contiguous()
    sums = x.new_empty(count, *choices.shape[1:])
    least = torch.empty_like(sums[:, :1])
    before, after = (history.view(length + 1, count, *shape) for shape in ((fan, -1, 1), (1, -1, fan)))
    for step, target in enumerate(x.T[..., None, None, None]):
        torch.sub(choices, target, out=sums)
        torch.addcmul(before[step].permute(axes), sums, sums, out=sums)
        after[step + 1].permute(axes).copy_(torch.amin(sums, 1, keepdim=True, out=least))
    edge = history[-1].argmin(1, keepdim=True) if edges is None else edges.long()[:, None]
    oldest, path = torch.arange(fan, device=x.device) << 16 - bits, []
    for step in reversed(range(length)):
        tried = oldest | edge
        miss = table[tried] - x[:, step, None]
        path.append(tried.gather(1, history[step].gather(1, tried >> bits).addcmul_(miss, miss).argmin(1, True)))
        edge = path[-1] >> bits
    return torch.cat(path[::-1], 1).int()


def matmul(x: Tensor, weight: Trellis, chosen: Tensor | None) -> Tensor:
    """`x W'`, for contiguous `x [T, K]` and a stack of one matrix, or with `chosen` as in the other kernels' matmul."""
    return by_matrix(x, chosen, weight.shape[0], lambda rows, index: _product(rows, weight[index]))


def _product(x: Tensor, weight: Trellis) -> Tensor:
    mixed = rings.mix(pad(x.float(), (0, len(weight.inputs) - x.shape[1])) * weight.inputs)
    result = rings.mix(torch.cat([mixed @ piece.rotated() for piece in weight.split()], 1)).mul_(weight.outputs)
    return result[:, : weight.shape[0]].to(x.dtype).contiguous()
