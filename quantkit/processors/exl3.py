"""EXL3: each block of 128 columns is scaled and rotated, and then coded 16 columns at a time, as tiles of a trellis.

Errors are fed back at two levels. Between blocks that happens before any scaling or rotation, so one factorization
serves all the Linears of a group. What is left is a Hessian of 128 x 128 for each block, small enough to be factorized
many times in the search for each Linear's own scales.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit import rings
from quantkit.grids import Quantized
from quantkit.hardware import tensor_cores
from quantkit.kernels import trellis as kernels
from quantkit.processors import Problem, Solution
from quantkit.processors.feedback import between_blocks, damped_root, factorize, pick
from quantkit.processors.statistics import diagonal
from quantkit.ranks import Ranks
from quantkit.rings import BLOCK, TILE
from quantkit.trellis import Trellis, Trellises

UNFED = "coded without error feedback: the Hessian has no factorization"
# For 1 to 8 bits: the size of Gaussian numbers that a codebook of size 1 codes best, and the error that it makes then.
GAINS = (1.12, 1.0, 0.94, 0.91, 0.87, 0.84, 0.78, 0.69)
ERRORS = tuple(over * 4.0**-bits for bits, over in enumerate((1.09, 1.1, 1.12, 1.14, 1.18, 1.25, 1.38, 1.48), 1))
FLOOR = 1e-3  # of a mean: the least size of a row or a column, and the least cost of a column's error
ROUNDS = 4
RESTORED = 0.5  # the nearest path is smaller than its target by a share of ERRORS. So much of that is given back


@dataclass(frozen=True)
class _Part:
    """A Linear on disk. `[B, blocks, 128]` holds something of each column, with the blocks in the order of solving."""

    rows: range
    span: slice  # its place among the padded rows of all
    inputs: Tensor  # [B, blocks, 128], 0 for padding
    outputs: Tensor  # [B, padded rows], 0 for padding and for rows of zeros
    feedback: Tensor  # [B, blocks, 128, 128], between the tiles of a block


def exl3(problem: Problem, effort: str | None, seed: int, trial: bool = False) -> Solution:
    """A `trial` gives dense weights with errors like the trellis's, at a small part of the cost."""
    weight, grid = problem.weight, problem.grid
    (count, height, width), device = weight.shape, weight.device
    order = _block_order(problem)
    root, fallbacks, failed = damped_root(_padded(problem.hessian), order, problem.damping, effort != "fast")[:3]
    blocks = root.unflatten(1, (-1, BLOCK)).unflatten(3, (-1, BLOCK)).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
    costs, generator, parts = blocks.mT @ blocks, torch.Generator().manual_seed(seed % 2**63), list[_Part]()
    for rows in problem.linears:
        parts.append(_scaled(problem, rows, parts[-1].span.stop if parts else 0, order, costs, generator))
    errors, back = root.new_zeros(count, order.shape[1], parts[-1].span.stop), order.argsort()
    matrices = torch.arange(count, device=device)[:, None]
    for rows, part in zip(problem.linears, parts, strict=True):
        errors[..., part.span][matrices, back[:, :width], : len(part.rows)] = weight[:, rows].mT.float()

    assert grid.codebook
    size = gain(grid.bits, grid.codebook)
    step = size * (12 * ERRORS[grid.bits - 1]) ** 0.5
    code = partial(_noisy, step) if trial else partial(_coded, problem.ranks, grid.bits, grid.codebook)
    symbols = torch.empty(count, order.shape[1] // TILE, errors.shape[2] // TILE, 256, dtype=torch.uint8, device=device)
    _sweep(errors, between_blocks(root, BLOCK), parts, size, code, symbols)
    fallbacks |= dict.fromkeys(failed, UNFED)
    if trial:
        dense = weight.to(torch.float32, copy=True)
        for rows, part in zip(problem.linears, parts, strict=True):
            dense[:, rows] -= pick(errors[..., part.span], back[:, :width]).mT[:, : len(part.rows)]
        return Solution(Quantized(dense.bfloat16(), dense.new_ones(count, height, 1)), None, fallbacks)
    del errors
    codes = pick(rings.pack(symbols, grid.bits), back[:, ::TILE] // TILE)
    linears, growth = {}, 1 + RESTORED * ERRORS[grid.bits - 1]
    for part in parts:
        own = codes[:, :, part.span.start // TILE : part.span.stop // TILE]
        inputs, outputs = part.inputs.flatten(1).gather(1, back).half(), (part.outputs * growth).half()
        linears[part.rows] = Trellis(own, inputs, outputs, grid.codebook, (len(part.rows), width))
    return Solution(Trellises(linears), None, fallbacks)


def gain(bits: int, codebook: str) -> float:
    """The size of Gaussian numbers that the codebook codes best."""
    return GAINS[bits - 1] * float(rings.values(codebook, torch.device("cpu")).double().square().mean().sqrt())


def _padded(hessian: Tensor) -> Tensor:
    """The new columns are independent of all others, and leave the mean of the diagonal as it is."""
    if not (more := -hessian.shape[1] % BLOCK):
        return hessian
    padded = pad(hessian, (0, more, 0, more))
    diagonal(padded)[:, -more:] = diagonal(hessian).mean(1, keepdim=True)
    return padded


def _block_order(problem: Problem) -> Tensor:
    """The columns `[B, K]`, with the blocks whose errors cost most first."""
    energy = diagonal(problem.hessian) * _energy(problem.weight, 1)
    energy = pad(energy, (0, -energy.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)).sum(2)
    blocks = energy.argsort(descending=True, stable=True)
    return (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=blocks.device)).flatten(1)


def _energy(matrices: Tensor, axis: int) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=axis, dtype=torch.float32).square_()


def _floored(sizes: Tensor) -> Tensor:
    """Relative to their mean."""
    return (sizes / sizes.mean(-1, keepdim=True)).nan_to_num_(1.0).clamp_(min=FLOOR**2)


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0.0, 1 / scales)


def _scaled(
    problem: Problem, rows: slice, start: int, order: Tensor, costs: Tensor, generator: torch.Generator
) -> _Part:
    """The scales of one Linear, but for the size of each block of columns, which the sweep settles."""
    weight, outputs = problem.weight[:, rows], problem.outputs
    (_, height, width), device = weight.shape, weight.device
    harm = None if outputs is None else (outputs.diagonal() if outputs.ndim == 2 else outputs)[rows]
    energy = _floored(_energy(weight * _inverse(_row_scales(_energy(weight, 2), harm))[:, :height, None], 1))
    energy = pad(energy, (0, order.shape[1] - width)).gather(1, order).unflatten(1, (-1, BLOCK))
    signs = [
        torch.randint(2, (size,), generator=generator).to(device) * 2.0 - 1 for size in (BLOCK, rings.padded(height))
    ]
    inputs, feedback = _column_scales(energy, costs, signs[0])
    inverse = _inverse(inputs).flatten(1).gather(1, order.argsort())[:, None, :width]
    scales = _row_scales(_energy(weight * inverse, 2), harm) * signs[1]
    own = range(problem.weight.shape[1])[rows]
    return _Part(own, slice(start, start + scales.shape[1]), inputs, scales.half().float(), feedback)


def _row_scales(energy: Tensor, harm: Tensor | None) -> Tensor:
    """A row's errors follow its scale, and all blocks of rows must come to one size.

    With `harm`, what each row's errors cost, the least sum is at `(energy / harm) ** (1/4)`.
    """
    sizes = _floored(energy)
    scales = sizes.sqrt() if harm is None else (sizes / harm) ** 0.25
    scales, shares = (pad(each, (0, -each.shape[1] % BLOCK)) for each in (scales * (energy > 0), sizes / scales**2))
    return (scales.unflatten(1, (-1, BLOCK)) * shares.unflatten(1, (-1, BLOCK)).mean(2, True).sqrt_()).flatten(1)


def _column_scales(energy: Tensor, costs: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The scales of each block, and the feedback between its tiles.

    The loss is least where each column's share of it equals its share of the scaled weights' energy. Feedback cannot
    make up for a column that costs far more than the others, so such a one gets a finer scale.
    """
    scales, live = energy.sqrt() * signs, energy > 0
    natural = torch.arange(BLOCK, device=energy.device).expand(energy.shape[:2].numel(), -1)
    tiles = (natural[0, :, None] // TILE == natural[0] // TILE).float()
    for left in reversed(range(ROUNDS + 1)):
        weights = energy * _inverse(scales).square()
        scales = scales * weights.mean(2, keepdim=True).sqrt_()
        scaled = (costs * scales[..., None] * scales[..., None, :]).flatten(0, 1)
        scaled /= diagonal(scaled).mean(1).clamp_(min=1e-30)[:, None, None]
        root = factorize(rings.mix(rings.mix(scaled).mT), natural, torch.full_like(scaled[:, 0], FLOOR))[0]
        if left:  # `spread` takes a tile's own errors to those that remain in the columns
            spread = rings.mix(torch.linalg.solve_triangular(root, root * tiles, upper=False).mT).mT
            losses = _floored((scaled @ spread * spread).sum(2).view_as(scales)).clamp_(min=0.05)
            scales = scales * torch.where(live, _floored(weights) / losses, 1.0) ** 0.25
    return scales, between_blocks(root, TILE).view_as(costs)


Code = Callable[[Tensor], tuple[Tensor, Tensor]]  # from `[B, 16, N]` to the values that stand for it, and their states


def _coded(ranks: Ranks, bits: int, codebook: str, target: Tensor) -> tuple[Tensor, Tensor]:
    tiles = rings.to_tiles(target)
    own = kernels.search(ranks.piece(tiles.view(-1, 256), 0), bits, codebook)
    states = ranks.joined(own, 0, tiles.numel() // 256).view(tiles.shape)
    return rings.from_tiles(rings.lookup(states, codebook)), states


def _noisy(step: float, target: Tensor) -> tuple[Tensor, Tensor]:
    return (target / step).round_().mul_(step), target.new_zeros(())


def _sweep(errors: Tensor, between: Tensor, parts: list[_Part], gain: float, code: Code, symbols: Tensor) -> None:
    """Turns the weights `[B, K, N]` into their errors, fills `symbols`, and settles the parts' `inputs`."""
    outputs = torch.cat([part.outputs for part in parts], 1)[:, None]
    inverse = _inverse(outputs)
    for number, start in enumerate(range(0, errors.shape[1], BLOCK)):
        block = slice(start, start + BLOCK)
        with tensor_cores():
            target = errors[:, block].baddbmm(between[:, block, :start], errors[:, :start]).mul_(inverse)
        for part in parts:  # feedback has made the block larger than its weights were
            inputs, own = part.inputs[:, number], target[..., part.span]
            size = (_energy(own, 2) * _inverse(inputs).square()).mean(1, keepdim=True).div_(own.shape[2]).sqrt_()
            sizes = (inputs.abs() * size / gain).clamp_(2.0**-24, 2.0**15)
            own *= _inverse(inputs.copy_(sizes.half() * inputs.sign()))[..., None]
        missed = rings.mix(rings.mix(target), -2)
        values = torch.empty_like(missed)
        for first in range(0, BLOCK, TILE):
            tile = slice(first, first + TILE)
            wanted = missed[:, tile].clone()
            for part in parts if first else ():
                wanted[..., part.span].baddbmm_(part.feedback[:, number, tile, :first], missed[:, :first, part.span])
            values[:, tile], symbols[:, (start + first) // TILE, None] = code(wanted)
            missed[:, tile] -= values[:, tile]
        values = rings.mix(rings.mix(values), -2).mul_(outputs)
        for part in parts:
            errors[:, block, part.span].addcmul_(values[..., part.span], part.inputs[:, number, :, None], value=-1)
