"""Viterbi's algorithm in Triton. `twins` documents the contract.

One program takes a row through the trellis, with the codebook in its registers and float16 costs. Noting which
predecessor won would double its work, so it only saves the costs every few steps. A second kernel walks back, and
tries every path between two savings.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit import rings
from quantkit.kernels.gpu import OPTIONS
from quantkit.kernels.inference.launching import properties
from quantkit.kernels.inference.tiles import COMPILED
from quantkit.kernels.trellis.hashing import value

HOPS = {1: 9, 2: 5, 3: 3, 4: 2, 5: 2, 6: 2, 7: 1, 8: 1}  # steps between savings, by bits
HISTORY_BYTES = 1 << 30


@triton.jit
def _lesser(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.minimum(first, second)


@triton.jit
def _least(sums: tl.tensor) -> tl.tensor:
    """`tl.min` would widen them to float32. The move keeps neighbours that share a register paired up."""
    if COMPILED:
        least = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.reduce(sums, 0, _lesser)], tl.float16, True, 2)
    else:
        least = tl.min(sums, 0).to(tl.float16)
    return least


@triton.jit
def _first_costs(edge: tl.tensor, start: tl.tensor) -> tl.tensor:
    """A negative `start` leaves every edge open."""
    return tl.where(tl.where(start < 0, edge, start) == edge, 0.0, float("inf")).to(tl.float16)


@triton.jit
def _saved_at(edge: tl.tensor, BITS: tl.constexpr, LOW: tl.constexpr) -> tl.tensor:
    """The edges that one hop can come from differ in their highest bits, and are saved side by side."""
    return (edge & (1 << LOW) - 1) << 16 - BITS - LOW | edge >> LOW


@triton.jit(do_not_specialize=["length"])
def _forward(
    x: tl.tensor, table: tl.tensor, edges: tl.tensor, history: tl.tensor, length: tl.tensor, BITS: tl.constexpr,
    HOP: tl.constexpr, LOW: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Each thread has runs of RUN edges, with all the states that lead to them."""
    FAN: tl.constexpr = 1 << BITS
    EDGES: tl.constexpr = 65536 >> BITS
    row, edge = tl.program_id(0), tl.arange(0, EDGES)
    values = tl.load(tl.max_contiguous(table + tl.arange(0, FAN)[:, None] * EDGES + edge[None, :], [1, RUN]))
    costs = _first_costs(edge, tl.load(edges + row))
    history += row.to(tl.int64) * tl.cdiv(length, HOP) * EDGES
    target = tl.load(x + row * length)
    for step in range(length):
        miss, target = values - target, tl.load(x + row * length + tl.minimum(step + 1, length - 1))
        before = tl.broadcast_to(tl.reshape(costs, (FAN, EDGES // FAN, 1)), (FAN, EDGES // FAN, FAN))
        costs = _least(tl.fma(miss, miss, tl.reshape(before, (FAN, EDGES))))
        left = length - 1 - step
        if left % HOP == 0:
            # In the order of `_saved_at`. Scattered stores would take most of the time.
            saved = tl.reshape(tl.trans(tl.reshape(costs, (EDGES >> LOW, 1 << LOW))), (EDGES,)) if LOW else costs
            tl.store(history + left // HOP * EDGES + edge, saved)


@triton.jit
def _best(costs: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Costs are not negative, so they sort as integers do. Their last bits make room for numbers of 16 bits."""
    COUNT: tl.constexpr = costs.shape[0]
    return tl.min(costs.to(tl.int32, bitcast=True) & -COUNT | numbers, 0) & COUNT - 1


@triton.jit(do_not_specialize=["length"])
def _backward(
    x: tl.tensor, edges: tl.tensor, history: tl.tensor, states: tl.tensor, length: tl.tensor, BITS: tl.constexpr,
    HOP: tl.constexpr, LOW: tl.constexpr, CODEBOOK: tl.constexpr,
) -> None:  # fmt: skip
    EDGES: tl.constexpr = 65536 >> BITS
    row, symbols, back = tl.program_id(0), tl.arange(0, 1 << HOP * BITS), tl.arange(0, 16)
    hops, start = tl.cdiv(length, HOP), tl.load(edges + row)
    history += row.to(tl.int64) * hops * EDGES
    edge = start
    if start < 0:
        every = tl.arange(0, EDGES)
        edge = _best(tl.load(history + _saved_at(every, BITS, LOW)).to(tl.float32), every)
    for hop in range(hops):
        stop = length - hop * HOP
        steps = tl.minimum(stop, HOP)
        paths = symbols << 16 - BITS | edge
        earlier = paths >> steps * BITS & EDGES - 1
        saved = tl.load(history + tl.minimum(hop + 1, hops - 1) * EDGES + _saved_at(earlier, BITS, LOW))
        costs = tl.zeros(symbols.shape, tl.float32)
        for step in tl.static_range(HOP):
            target = tl.load(x + row * length + tl.maximum(stop - 1 - step, 0))
            miss = value(paths >> step * BITS & 0xFFFF, CODEBOOK).to(tl.float32) - target
            costs += tl.where(step < steps, miss * miss, 0.0)
        costs += tl.where(stop > HOP, saved, _first_costs(earlier, start))
        path = _best(costs, symbols) << 16 - BITS | edge
        tl.store(states + row * length + stop - 1 - back, path >> back % HOP * BITS & 0xFFFF, back < steps)
        edge = path >> steps * BITS & EDGES - 1


def best_path(x: Tensor, bits: int, codebook: str, edges: Tensor | None) -> Tensor:
    (count, length), hop, warps = x.shape, HOPS[bits], 8 if bits in (3, 7, 8) else 16
    x, states = x.half().contiguous(), torch.empty(x.shape, dtype=torch.int32, device=x.device)
    edges = states.new_full((count,), -1) if edges is None else edges.contiguous()
    saved, processors = triton.cdiv(length, hop) << 16 - bits, properties(x.device).processors
    size = min(count, max(HISTORY_BYTES // (2 * saved) // processors, 1) * processors)
    history, table = x.new_empty(size, saved), rings.values(codebook, x.device)
    run, low = min(max((2048 >> bits) // warps, 2), 8), max(16 - bits - hop * bits, 0)
    for rows, ends, found in zip(x.split(size), edges.split(size), states.split(size), strict=True):
        _forward[len(rows),](rows, table, ends, history, length, bits, hop, low, run, num_warps=warps, **OPTIONS)
        _backward[len(rows),](rows, ends, history, found, length, bits, hop, low, codebook, num_warps=4, **OPTIONS)
    return states
