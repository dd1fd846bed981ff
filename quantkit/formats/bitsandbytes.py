"""The container of bitsandbytes, for NF4."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from quantkit.formats.codec import Codec, Linear, Shape
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable
from quantkit.grids import Grid
from quantkit.levels import QUANTILES
from quantkit.model.shards import Derived, Entry
from quantkit.schemes import SCHEMES

STATE, TABLE, SCALE = "weight.quant_state.bitsandbytes__nf4", "weight.quant_map", "weight.absmax"


def _as_tensor(state: Config) -> Tensor:
    return torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8)


def _state(entry: Entry) -> Config:
    return json.loads(entry.read().numpy().tobytes())


@dataclass(frozen=True)
class Nibbles(Codec):
    """The matrix as one column, two codes to a byte, the first in the high half."""

    scale: str = SCALE
    state_bytes: int | None = None  # of another tool's state, which may have more keys

    def _state(self, shape: Shape) -> Tensor:
        dtype = str(self.grid.dtype).removeprefix("torch.")
        return _as_tensor({"quant_type": "nf4", "blocksize": self.grid.group_size, "dtype": dtype, "shape": [*shape]})

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        return tuple(_state(entry(STATE))["shape"])

    def layout(self, shape: Shape) -> dict[str, Entry]:
        rows, groups = self.grid.tiles(*shape)
        return {
            self.codes: Entry((rows * shape[1] // 2, 1), torch.uint8),
            self.scale: Entry((rows * groups,), torch.float32),
            TABLE: Entry((len(QUANTILES),), torch.float32),
            STATE: Entry((self.state_bytes or len(self._state(shape)),), torch.uint8),
        }

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        (first, second), scales = linear.weight.codes.reshape(-1, 2).split(1, 1), linear.weight.scales.float().flatten()
        state = self._state(linear.weight.codes.shape)
        return {self.codes: first << 4 | second, self.scale: scales, TABLE: torch.tensor(QUANTILES), STATE: state}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        packed = tensors[self.codes].view(torch.uint8).view(-1, 1)
        codes = torch.cat([packed >> 4, packed & 15], 1).view(shape)
        return self._linear(codes, tensors[self.scale].view(shape[0], -1).to(self.grid.dtype), None, None)


def _unnested(state: Config, codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    spread = scales.repeat_interleave(state["nested_blocksize"])[: len(codes)]
    return table[codes.long()] * spread + state["nested_offset"]


class BitsAndBytes(Format):
    name, holds, methods = "bitsandbytes", "nf4", ("bitsandbytes",)

    def takes(self, grid: Grid) -> bool:
        return grid.name == "nf4"

    def codec(self, grid: Grid) -> Codec:
        return Nibbles(grid)

    def objection(self, declaration: Declaration) -> str | None:
        experts = "experts, which transformers reads only unquantized here. Skip them with a rule"
        return super().objection(declaration) or (experts if any(g.experts for _, g in declaration.groups) else None)

    def config(self, declaration: Declaration) -> Config:
        return {
            "quant_method": self.name,
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_compute_dtype": str(declaration.model.checkpoint.dtype or torch.float32).removeprefix("torch."),
            "llm_int8_skip_modules": declaration.unquantized,
        }

    def scattered(self, tensors: dict[str, Entry]) -> dict[str, Entry]:
        """Scales that are quantized in their turn, as floats."""
        tensors = dict(tensors)
        for stem in [name.removesuffix("nested_absmax") for name in tensors if name.endswith(".nested_absmax")]:
            module = stem.removesuffix("weight.")
            parts = tensors[module + SCALE], tensors.pop(f"{stem}nested_absmax"), tensors.pop(f"{stem}nested_quant_map")
            compute = partial(_unnested, _state(tensors[module + STATE]))
            tensors[module + SCALE] = Derived(parts[0].shape, torch.float32, parts, compute)
        return tensors

    def reads(self, declared: Config) -> bool:
        return super().reads(declared) and declared.get("bnb_4bit_quant_type") == "nf4"

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        if not (states := [name for name in tensors if name.endswith(f".{STATE}")]):
            raise Unreadable("bitsandbytes, but not in NF4")
        for name in states:
            state, module = _state(tensors[name]), name.removesuffix(f".{STATE}")
            if state["shape"][-1] % state["blocksize"]:
                raise Unreadable(f"blocks that run across the rows of {module}")
            grid = replace(SCHEMES["nf4"][0], group_size=state["blocksize"], dtype=torch.float32)
            yield module, Nibbles(grid, state_bytes=tensors[name].numel)
