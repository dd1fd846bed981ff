"""A packed weight, as a module that holds its tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.grids import Quantized
from quantkit.kernels.inference import cpu, twins
from quantkit.kernels.inference.matrix import Layout, Matrix, pack
from quantkit.runtime import ops


class Packed(nn.Module):
    """A matrix or a stack of them. `order [count, K]` gives the input that each column reads, if they are shuffled."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    gains: Tensor | None
    order: Tensor | None
    input_scale: Tensor | None
    input_zero: Tensor | None

    def __init__(
        self, weight: Quantized, layout: Layout, dtype: torch.dtype, order: Tensor | None = None,
        input_scale: Tensor | None = None, input_zero: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.layout, self.key, self.rows, self.columns = layout, ops.key_of(layout), layout.rows, layout.columns
        # It follows `to`, and a model reads its type and its device off its parameters.
        self.like = nn.Parameter(weight.codes.new_empty(0, dtype=dtype), requires_grad=False)
        for name, tensor in (("order", order), ("input_scale", input_scale), ("input_zero", input_zero)):
            self.register_buffer(name, tensor)
        self._hold(weight)

    def _hold(self, weight: Quantized) -> None:
        for_cpu = self.like.dtype == torch.bfloat16 and cpu.suits(weight, self.layout)
        matrix = (cpu.pack if for_cpu else pack)(weight, self.layout)
        for name, tensor in zip(Matrix._fields[1:], matrix[1:], strict=True):
            self.register_buffer(name, tensor)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.layout, self.codes, self.scales, self.zeros, self.gains)

    def unpacked(self) -> Quantized:
        return twins.quantized(self.matrix, slice(0, self.layout.count * self.rows))

    def share(self, whole: "Packed", start: int) -> None:
        """Let go of its tensors, for views of the same rows in a taller matrix."""
        for name, tensor in zip(Matrix._fields[1:], whole.matrix[1:], strict=True):
            setattr(self, name, None if tensor is None else tensor.narrow(-1 - (name == "codes"), start, self.rows))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Packed":
        """Scales keep their type, and the codes are laid out for their new device."""
        self.like.data = fn(self.like.data)
        device = self.like.device
        if device != self.codes.device:
            self._hold(Quantized.combine(lambda tensor: tensor.to(device), self.unpacked()))
        for name, tensor in list(self.named_buffers()):
            setattr(self, name, tensor.to(device))
        return self

    def forward(self, x: Tensor, bias: Tensor | None = None, chosen: Tensor | None = None) -> Tensor:
        """`[..., K]` to `[..., N]`, or with `chosen` as in `twins.matmul`."""
        flat = x.reshape(-1, x.shape[-1])
        if self.order is not None and chosen is None:
            flat = flat[:, self.order[0]]
        elif self.order is not None and chosen is not None:
            flat = flat.repeat_interleave(chosen.shape[0] // flat.shape[0], 0).gather(1, self.order[chosen])
        matmul = ops.matmul_op if torch.compiler.is_compiling() or x.requires_grad else ops.matmul
        tensors = self.codes, self.scales, self.zeros, self.gains
        result = matmul(flat, self.key, *tensors, bias, chosen, self.input_scale, self.input_zero)
        return result if chosen is not None else result.view(*x.shape[:-1], self.rows)

    def lookup(self, rows: Tensor) -> Tensor:
        """Decodes only these rows."""
        lookup, flat = ops.lookup_op if torch.compiler.is_compiling() else ops.lookup, rows.flatten()
        found = lookup(flat, self.key, self.codes, self.scales, self.zeros, self.gains, self.like.dtype)
        if self.order is not None:
            found = found.scatter(1, self.order[flat // self.rows], found)
        return found.view(*rows.shape, self.columns)

    def dense(self) -> Tensor:
        """All its rows."""
        return self.lookup(torch.arange(self.layout.count * self.rows, device=self.codes.device))

    def extra_repr(self) -> str:
        grid = self.layout.grid
        return f"{'fp' if grid.floating else 'int'}{grid.bits}, group_size={grid.group_size}"


class Unread(Tensor):
    """What a packed module gives for its `weight`. It knows its shape and type, and is decoded for any other use."""

    decode: Callable[[], Tensor]
    lookup: Callable[[Tensor], Tensor] | None = None  # of a table's rows
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], like: Tensor, decode: Callable[[], Tensor]) -> "Unread":
        unread = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        unread.decode = decode
        return unread

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("A packed weight cannot be changed.")
        if func is torch.ops.aten.select.int and args[0].lookup and args[1] == 0 and args[2] >= 0:
            return args[0].lookup(torch.full((), args[2], device=args[0].device))
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda each: each.decode(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decode())
