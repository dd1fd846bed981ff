"""Each kernel in plain torch: the path without Triton, and the oracle that the Triton kernels are tested against."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.hardware import bfloat16_inputs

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


def best_scales(
    weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, low: int, high: int
) -> Tensor:
    """For each group, the index `[N, G]` of the candidate with the least `sum(importance * error ** 2)`.

    weight `[N, K]`, importance `[K]`, scales and zeros `[candidates, N, G]`; all float32.
    """
    groups = weight.unflatten(1, (scales.shape[2], -1))
    root = importance.sqrt().view(groups.shape[1:])
    errors = torch.empty_like(scales)
    step = max(1, (1 << (17 if weight.is_cpu else 25)) // weight.shape[1])  # rows that stay in cache
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        for index, scale in enumerate(scales[:, rows, :, None]):
            exact = groups[rows] / scale
            if zeros is not None:
                exact += zeros[index, rows, :, None]
            miss = exact.round().clamp_(low, high).sub_(exact).mul_(root)
            torch.linalg.vector_norm(miss, dim=2, out=errors[index, rows])
    return errors.mul_(scales.abs()).min(dim=0).indices


def sweep(
    weight: Tensor, carry: Tensor, feedback: Tensor, group: Tensor,
    scales: Tensor, zeros: Tensor | None, codes: Tensor, low: int, high: int,
) -> None:  # fmt: skip
    """Round a block of B columns in order, each taking in the errors of those before it.

    Columns lie along the first axis: weight, carry and codes are `[B, N]`, scales and zeros `[G, N]`, and
    `group[k]` is column k's row of those. Column k rounds `weight[k] + carry[k] + sum(feedback[k, j] * error[j])`
    over j < k. Fills `codes`, turns `weight` into the errors, and uses up `carry`.
    """
    steps = scales[group]
    offset = None if zeros is None else zeros[group]
    target = carry.add_(weight)
    for start in range(0, len(weight), 32):
        stop = min(start + 32, len(weight))
        target[start:stop].addmm_(feedback[start:stop, :start], weight[:start])
        for k in range(start, stop):
            level = target[k].addmv_(weight[start:k].T, feedback[k, start:k]).div_(steps[k]).round_()
            if offset is None:
                level.clamp_(low, high)
            else:
                level.add_(offset[k]).clamp_(low, high).sub_(offset[k])
            weight[k].addcmul_(level, steps[k], value=-1)
    codes.copy_(target if offset is None else target + offset)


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
