"""The inference kernels in plain torch: the path for what no other kernel takes, and the oracle of the tests."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from quantkit.grids import Quantized
from quantkit.kernels.inference import cpu
from quantkit.kernels.inference.matrix import Matrix, unpack


def quantized(matrix: Matrix, rows: Tensor | slice) -> Quantized:
    return (cpu.unpack if cpu.is_packed(matrix) else unpack)(matrix, rows)


def decode(matrix: Matrix, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    """The weights of some rows, counted through the whole stack. A slice has a start and a stop."""
    return quantized(matrix, rows).dequantize().to(dtype)


def matmul(x: Tensor, matrix: Matrix, bias: Tensor | None, chosen: Tensor | None) -> Tensor:
    """`x W' + bias`, for contiguous `x [T, K]`.

    For a stack, `chosen [T * R]` names R matrices for each token, and the result has a row for each of its entries.
    """

    def product(rows: Tensor, index: int) -> Tensor:
        return _one(rows, matrix, bias if bias is None or chosen is None else bias[index], index)

    return by_matrix(x, chosen, matrix.layout.rows, product)


def by_matrix(x: Tensor, chosen: Tensor | None, rows: int, product: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Calls `product` with each matrix's tokens and its number."""
    if chosen is None:
        return product(x, 0)
    result, repeat = x.new_empty(len(chosen), rows), len(chosen) // len(x)
    numbers, order = chosen.sort()
    for index, places in enumerate(order.split(numbers.bincount().tolist())):
        if len(places):
            result[places] = product(x[places // repeat], index)
    return result


def _one(x: Tensor, matrix: Matrix, bias: Tensor | None, index: int) -> Tensor:
    if (result := cpu.matmul(x, matrix, index)) is None:
        # Pieces stay in a CPU's cache, unless the tokens would not.
        rows, step = matrix.layout.rows, max(64, len(x), (1 << (20 if x.is_cpu else 25)) // matrix.layout.columns)
        first, last = index * rows, (index + 1) * rows
        pieces = (slice(start, min(start + step, last)) for start in range(first, last, step))
        result = torch.cat([linear(x, decode(matrix, piece, x.dtype)) for piece in pieces], 1)
    return result if bias is None else result.add_(bias)
