"""The two things that are done with a packed matrix, on any device, and as operators for `torch.compile`."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from quantkit import kernels
from quantkit.kernels.inference import twins
from quantkit.kernels.inference.matrix import Layout, Matrix
from quantkit.processors.inputs import rounded

_LAYOUTS: dict[str, Layout] = {}


def key_of(layout: Layout) -> str:
    """An operator takes only tensors, numbers and text."""
    _LAYOUTS[key := repr(layout)] = layout
    return key


@cache
def _kernels(device: torch.device) -> ModuleType:
    if kernels.on(device) is kernels.twins:
        return twins
    from quantkit.kernels.inference import gpu

    return gpu


def matmul(
    x: Tensor, key: str, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, gains: Tensor | None,
    bias: Tensor | None, chosen: Tensor | None, input_scale: Tensor | None, input_zero: Tensor | None,
) -> Tensor:  # fmt: skip
    """`twins.matmul`, on inputs that are first rounded if the grid says so."""
    matrix, x = Matrix(_LAYOUTS[key], codes, scales, zeros, gains), x.contiguous()
    if x.shape[1] != matrix.layout.columns or x.device != codes.device:
        raise RuntimeError(f"A matrix of {matrix.layout.columns} columns on {codes.device} got {x.shape} on {x.device}")
    if not len(x):
        return x.new_empty(0, matrix.layout.rows)
    backend = _kernels(x.device)
    with torch.cuda.device_of(x):
        if grid := matrix.layout.grid.inputs:
            if backend is not twins and backend.rounds(grid):
                return backend.rounding_matmul(x, matrix, bias, chosen, input_scale)
            x = rounded(x, grid, input_scale, input_zero).contiguous()
        return backend.matmul(x, matrix, bias, chosen)


def lookup(
    rows: Tensor, key: str, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, gains: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    with torch.cuda.device_of(codes):
        matrix = Matrix(_LAYOUTS[key], codes, scales, zeros, gains)
        return _kernels(codes.device).decode(matrix, rows.to(codes.device).contiguous(), dtype).contiguous()


# These cost more than a small product does, so they are used only where a compiler or autograd has to see the call.
matmul_op = torch.library.custom_op("quantkit::matmul", matmul, mutates_args=())
lookup_op = torch.library.custom_op("quantkit::lookup", lookup, mutates_args=())


@matmul_op.register_fake
def _(x: Tensor, key: str, *others: Tensor | None) -> Tensor:
    chosen = others[5]
    return x.new_empty((x if chosen is None else chosen).shape[0], _LAYOUTS[key].rows)


@lookup_op.register_fake
def _(rows: Tensor, key: str, codes: Tensor, *others: Tensor | None) -> Tensor:
    return codes.new_empty(rows.shape[0], _LAYOUTS[key].columns, dtype=others[-1])  # type: ignore[arg-type]
