"""A weight in trellis codes, as a module that holds its tensors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from quantkit.kernels import trellis as kernels
from quantkit.trellis import Trellis, Trellises


def _matmul(
    x: Tensor, codes: Tensor, inputs: Tensor, outputs: Tensor, codebook: str, rows: int, chosen: Tensor | None
) -> Tensor:
    if not len(x):
        return x.new_empty(0, rows)
    weight = Trellis(codes, inputs, outputs, codebook, (rows, x.shape[1]))
    with torch.cuda.device_of(x):
        return kernels.on(x.device, "products").matmul(x.contiguous(), weight, chosen)


_matmul_op = torch.library.custom_op("quantkit::trellis_matmul", _matmul, mutates_args=())


@_matmul_op.register_fake
def _(x: Tensor, codes: Tensor, inputs: Tensor, outputs: Tensor, codebook: str, rows: int, chosen: Tensor) -> Tensor:
    return x.new_empty((x if chosen is None else chosen).shape[0], rows)


class _Stack(nn.Module):
    codes: Tensor
    inputs: Tensor
    outputs: Tensor

    def __init__(self, rows: range, weight: Trellis) -> None:
        super().__init__()
        self.rows, self.codebook, self.shape = rows, weight.codebook, weight.shape
        for name in ("codes", "inputs", "outputs"):
            self.register_buffer(name, getattr(weight, name).contiguous())


class PackedTrellis(nn.Module):
    """Serves as a `Packed` does. The gate and the up projection of experts have scales of their own, and stay apart."""

    def __init__(self, weight: Trellises, dtype: torch.dtype) -> None:
        super().__init__()
        self._stacks = [_Stack(*linear) for linear in weight.linears.items()]
        self.stacks = nn.ModuleList(self._stacks)
        first = self._stacks[0]
        self.rows, self.columns, self._alternate = sum(map(len, weight.linears)), first.shape[1], first.rows.step > 1
        self.like = nn.Parameter(first.codes.new_empty(0, dtype=dtype), requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedTrellis":
        """Scales keep their type."""
        self.like.data = fn(self.like.data)
        self.stacks.to(self.like.device)
        return self

    def forward(self, x: Tensor, bias: Tensor | None = None, chosen: Tensor | None = None) -> Tensor:
        if x.shape[-1] != self.columns or x.device != self.like.device:
            raise RuntimeError(f"A matrix of {self.columns} columns on {self.like.device} got {x.shape} on {x.device}")
        matmul = _matmul_op if torch.compiler.is_compiling() or x.requires_grad else _matmul
        flat = x.reshape(-1, self.columns)
        result, *others = (
            matmul(flat, each.codes, each.inputs, each.outputs, each.codebook, each.shape[0], chosen)
            for each in self._stacks
        )
        if others:
            result = torch.stack([result, *others], 2 if self._alternate else 1).flatten(1)
        if bias is not None:
            result = result + (bias if chosen is None else bias[chosen]).to(x.dtype)
        return result if chosen is not None else result.view(*x.shape[:-1], self.rows)

    def dense(self) -> Tensor:
        linears = {s.rows: Trellis(s.codes, s.inputs, s.outputs, s.codebook, s.shape) for s in self._stacks}
        return Trellises(linears).dequantize().flatten(0, 1).to(self.like.dtype)

    def extra_repr(self) -> str:
        return f"bits={self._stacks[0].codes.shape[-1] / 16:g}, codebook={self._stacks[0].codebook}"
