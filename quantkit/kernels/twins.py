"""Each kernel in plain torch: the path without Triton, and the oracle that the Triton kernels are tested against."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.hardware import bfloat16_inputs
from quantkit.levels import Levels

NAME = "torch"


def add_gram(total: Tensor, x: Tensor) -> None:
    """Add `x'x` to the lower triangle of the float32 `total`. What lies above the diagonal is undefined."""
    strip = max(192, x.shape[1] // 1024 * 64)
    widened = torch.empty_like(x[:2048], dtype=torch.float32)
    with bfloat16_inputs(x.dtype == torch.bfloat16):
        for part in x.split(2048):
            chunk = part if part.dtype == torch.float32 else widened[: len(part)].copy_(part)
            for start in range(0, x.shape[1], strip):
                stop = start + strip
                total[start:stop, :stop] += chunk[:, start:stop].T @ chunk[:, :stop]


def _cached_rows(weight: Tensor) -> Iterator[tuple[int, slice]]:
    """A stack of matrices in pieces that stay in the cache."""
    step = max(1, (1 << (18 if weight.is_cpu else 25)) // weight.shape[2])
    return product(range(len(weight)), (slice(start, start + step) for start in range(0, weight.shape[1], step)))


def nearest_codes(weight: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels) -> Tensor:
    """The codes of a weight `[B, N, K]` of any float type, for float32 scales and zeros `[B, N, G]`."""
    groups = weight.unflatten(2, (scales.shape[2], -1))
    codes = torch.empty(groups.shape, dtype=levels.dtype, device=weight.device)
    for place in _cached_rows(weight):
        exact = groups[place].to(torch.float32, copy=True).div_(scales[place][..., None])
        codes[place] = levels.codes(levels.nearest_(exact if zeros is None else exact.add_(zeros[place][..., None])))
    return codes.flatten(2)


def best_scales(weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, levels: Levels) -> Tensor:
    """For each group, the index `[B, N, G]` of the candidate with the least `sum(importance * error ** 2)`.

    weight `[B, N, K]`, importance `[B, K]`, scales and zeros `[candidates, B, N, G]`; all float32.
    """
    groups = weight.unflatten(2, (scales.shape[3], -1))
    roots = importance.sqrt().view(-1, *groups.shape[2:])
    errors = torch.empty_like(scales)
    for matrix, rows in _cached_rows(weight):
        for index, scale in enumerate(scales[:, matrix, rows, :, None]):
            exact = groups[matrix, rows] / scale
            if zeros is not None:
                exact += zeros[index, matrix, rows, :, None]
            miss = levels.nearest_(exact.clone()).sub_(exact).mul_(roots[matrix])
            torch.linalg.vector_norm(miss, dim=2, out=errors[index, matrix, rows])
    return errors.mul_(scales.abs()).min(dim=0).indices


def sweep(
    weight: Tensor, carry: Tensor, feedback: Tensor, group: Tensor,
    scales: Tensor, zeros: Tensor | None, codes: Tensor, levels: Levels,
) -> None:  # fmt: skip
    """In each of B matrices, round a block of C columns in order, each taking in the errors of those before it.

    Columns come before rows: weight, carry and codes are `[B, C, N]`, scales and zeros `[B, G, N]`, and in each
    matrix `group[k]` is column k's row of those. Column k rounds `weight[k] + carry[k] + sum(feedback[k, j] *
    error[j])` over j < k. Fills `codes`, turns `weight` into the errors, and uses up `carry`.
    """
    place = torch.arange(len(weight), device=weight.device)[:, None], group
    steps = scales[place].split(1, 1)
    offset = None if zeros is None else zeros[place]
    target = carry.add_(weight)
    targets, errors, gains = (tensor.split(1, 1) for tensor in (target, weight, feedback))
    for start in range(0, len(steps), 32):
        stop = min(start + 32, len(steps))
        target[:, start:stop] += feedback[:, start:stop, :start] @ weight[:, :start]
        for k in range(start, stop):
            level = targets[k].add_(gains[k][..., start:k].bmm(weight[:, start:k])).div_(steps[k])
            levels.nearest_(level, None if offset is None else offset[:, k, None])
            errors[k].addcmul_(level, steps[k], value=-1)
    codes.copy_(levels.codes(target if offset is None else target.add_(offset).round_()))


def pack(codes: Tensor, bits: int) -> Tensor:
    """Each row of signed int8 codes as a stream of `code + 2 ** (bits - 1)`, lowest bit first, in int32 words."""
    rows, columns = codes.shape
    values = pad(codes.view(torch.uint8) + (1 << (bits - 1)), (0, -columns % 32)).view(rows, -1, 8)
    packed = values.new_zeros(rows, values.shape[1], bits)  # 8 values fill `bits` bytes
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= values[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= values[..., index] >> (8 - shift)
    return packed.flatten(1).view(torch.int32)[:, : -(-columns * bits // 32)].contiguous()


def unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    """The inverse of `pack`."""
    packed = pad(words, (0, -words.shape[1] % bits)).flatten().view(torch.uint8).view(len(words), -1, bits)
    values = packed.new_empty(*packed.shape[:2], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        values[..., index] = packed[..., byte] >> shift
        if shift + bits > 8:
            values[..., index] |= packed[..., byte + 1] << (8 - shift)
    return ((values.flatten(1)[:, :columns] & ((1 << bits) - 1)) - (1 << (bits - 1))).view(torch.int8)
