"""The GPTQ and AWQ containers: integers stored inputs first, with float16 scales."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

from quantkit.formats.codec import Codec, Linear, Shape, pack
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import KEY, Config, Format, Unreadable, modules_with
from quantkit.formats.table import excepting, is_transposed_table
from quantkit.grids import Grid
from quantkit.kernels.twins import unpack
from quantkit.model.ends import End, module_names
from quantkit.model.shards import Entry
from quantkit.schemes import PER_CHANNEL

CODES, ZEROS = "qweight", "qzeros"
_BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class _Transposed(Codec):
    codes: str = CODES
    scale: str = "scales"
    groups: str = "g_idx"

    @abstractmethod
    def _zeros(self, words: Tensor, rows: int) -> Tensor: ...

    def is_offset(self, tensors: Mapping[str, Entry], shape: Shape) -> bool:
        return bool(self._zeros(tensors[ZEROS].read(), shape[0]).any())

    def _scales(self, shape: Shape) -> dict[str, Entry]:
        rows, groups = self.grid.tiles(*shape)
        zeros = Entry((groups, rows * self.grid.bits // 32), torch.int32)
        return {ZEROS: zeros, self.scale: Entry((groups, rows), torch.float16)}

    def _halves_and_zeros(self, linear: Linear) -> tuple[Tensor, Tensor]:
        scales, zeros = self._tiles(linear, linear.weight.scales), linear.weight.zeros
        halves = scales.abs().float().clamp_(min=2.0**-24).copysign_(scales).half()  # a group of zeros' may be smaller
        return halves.T, torch.zeros_like(scales, dtype=torch.int8) if zeros is None else self._tiles(linear, zeros)


@dataclass(frozen=True)
class GptqCodec(_Transposed):
    less_one: bool = True  # version 1 stores each zero point less 1
    indexed: bool = True

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        words, rows = entry(CODES).shape
        return rows, words * 32 // self.grid.bits

    def layout(self, shape: Shape) -> dict[str, Entry]:
        layout = {CODES: Entry((shape[1] * self.grid.bits // 32, shape[0]), torch.int32)} | self._scales(shape)
        return layout | ({self.groups: Entry((shape[1],), torch.int32)} if self.indexed else {})

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        bits, codes, (scales, zeros) = self.grid.bits, linear.weight.codes, self._halves_and_zeros(linear)
        groups = self._adjacent(codes.shape[1], codes.device) if linear.groups is None else linear.groups
        zeros = pack((zeros - int(self.less_one)).T.contiguous(), bits)
        return {CODES: pack(codes, bits).T, ZEROS: zeros, self.scale: scales, self.groups: groups}

    def _zeros(self, words: Tensor, rows: int) -> Tensor:
        bits = self.grid.bits
        if self.less_one and bits != 3:  # writers subtract from whole words, so a zero point of 0 borrows from the next
            words = words + sum(1 << shift for shift in range(0, 32, bits))
        zeros = unpack(words, bits, rows).T
        return (zeros + 5) % 8 - 4 if self.less_one and bits == 3 else zeros

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        codes, zeros = unpack(tensors[CODES].T, self.grid.bits, shape[1]), self._zeros(tensors[ZEROS], shape[0])
        return self._linear(codes, tensors[self.scale].T, zeros, tensors.get(self.groups))


class AwqCodec(_Transposed):
    """Each word holds eight outputs, the even ones first."""

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        columns, words = entry(CODES).shape
        return words * 8, columns

    def layout(self, shape: Shape) -> dict[str, Entry]:
        return {CODES: Entry((shape[1], shape[0] // 8), torch.int32)} | self._scales(shape)

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        scales, zeros = self._halves_and_zeros(linear)
        codes, zeros = (pack(each.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4) for each in (linear.weight.codes, zeros))
        return {CODES: codes, ZEROS: zeros, self.scale: scales}

    def _zeros(self, words: Tensor, rows: int) -> Tensor:
        return unpack(words, 4, rows).unflatten(1, (-1, 2, 4)).mT.flatten(1).T.contiguous()

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        codes, zeros = (self._zeros(tensors[leaf], shape[0]) for leaf in (CODES, ZEROS))  # both are packed alike
        return self._linear(codes, tensors[self.scale].T, zeros, None)


def _is_grouped_int(grid: Grid) -> bool:
    return grid.is_weight_only_int and grid.block_rows == 1


def _grid(bits: int, group_size: int, symmetric: bool, shuffled: bool = False) -> Grid:
    size = None if group_size == PER_CHANNEL else group_size
    return Grid(bits, size, symmetric, dtype=torch.float16, shuffled=shuffled and size is not None)


def grid_keys(grid: Grid) -> Config:
    size = grid.group_size or PER_CHANNEL
    return {"bits": grid.bits, "group_size": size, "sym": grid.symmetric, "desc_act": grid.shuffled}


class Gptq(Format):
    methods, mixes, half_scales = ("gptq", "auto-round"), True, True

    def __init__(self, version: int) -> None:
        self.name, self._first = "gptq" if version == 1 else "gptq-v2", version == 1
        # GPTQModel trusts zero points in version 1 only if it wrote them itself, since that has no form for 0.
        self.holds = f"{'symmetric ' * self._first}integers of 2, 3, 4 or 8 bits, with 16-bit activations"

    def takes(self, grid: Grid) -> bool:
        return _is_grouped_int(grid) and grid.bits in _BITS and (grid.symmetric or not self._first)

    def multiples(self, grid: Grid) -> tuple[int, int]:
        return (32 // gcd(32, grid.bits),) * 2

    def codec(self, grid: Grid) -> Codec:
        return GptqCodec(grid, less_one=self._first)

    def config(self, declaration: Declaration) -> Config:
        ((usual, _),) = Counter(declaration.grids.values()).most_common(1)
        # vLLM takes a name in the list of modules to stand for every module that has it in its own, in any tower.
        dynamic: Config = {f"-:{pattern}": {} for pattern in declaration.lookalikes}
        for grid in (grid for grid in declaration.targets if grid != usual):
            dynamic |= {f"+:{pattern}": grid_keys(grid) for pattern in declaration.patterns(grid)}
        return {
            "quant_method": "gptq",
            **grid_keys(usual),
            "checkpoint_format": "gptq" if self._first else "gptq_v2",
            "lm_head": False,
            # A model with towers may be opened without them, under another prefix. There the reader must guess.
            **({} if declaration.has_towers else {"block_name_to_quantize": declaration.model.prefix}),
            "modules_in_block_to_quantize": [[name] for name in declaration.in_layers],
        } | ({"dynamic": dynamic} if dynamic else {})

    def table_codec(self, ends: tuple[End, ...], grid: Grid, bytewise: bool, config: Config) -> Codec | None:
        """Only untied. The groups of a table run across its tokens."""
        (end, *tied), (tokens, width) = ends, ends[0].weight.shape
        method = config.get(KEY, {}).get("quant_method")
        if tied or not self.takes(grid) or tokens % 32 or width % 32 or method == "auto-round":
            return None
        if end.part == "input":
            if not is_transposed_table(end.key, tokens, config):
                return None
            grid = replace(grid, group_size=gcd(tokens, grid.group_size or width))
        return self.codec(grid if grid.dtype == torch.float16 else replace(grid, scale_format="half"))

    def with_tables(self, declared: Config, declaration: Declaration) -> Config:
        modules = module_names(declaration.model)
        for table in declaration.new_tables:
            end, dynamic = table.ends[0], {}
            for key, rule in (declared.get("dynamic") or {}).items():
                dynamic[excepting(key, end, modules, key[:2] if key[:2] in ("+:", "-:") else "")] = rule
            dynamic.pop(None, None)
            declared = declared | {"dynamic": {f"+:{end.pattern}": grid_keys(table.codec.grid)} | dynamic}
            if end.part == "output":
                declared["lm_head"], name = True, [end.key.rpartition(".")[2]]
                if (listed := declared.get("modules_in_block_to_quantize")) and name not in listed:
                    declared["modules_in_block_to_quantize"] = [*listed, name]  # vLLM looks for it there too
        return declared

    def side_files(self, config: Config, declaration: Declaration) -> dict[str, Config]:
        return {"quantize_config.json": config}

    def reads(self, declared: Config) -> bool:
        return super().reads(declared) and (_layout(declared) == "gptq_v2") != self._first

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        if (kind := _layout(declared)) not in ("gptq", "gptq_v2"):
            raise Unreadable(f"the layout {kind}")
        if declared.get("pack_dtype", "int32") != "int32":
            raise Unreadable(f"words of {declared['pack_dtype']}")
        exceptions = declared.get("dynamic") or declared.get("extra_config") or {}
        rules = [(re.compile(key.removeprefix("+:")), rule) for key, rule in exceptions.items() if key[:2] != "-:"]
        for module in modules_with(CODES, tensors):
            own = declared | next((rule for pattern, rule in rules if pattern.match(module)), {})
            if own["bits"] not in _BITS:
                raise Unreadable(f"codes of {own['bits']} bits")
            grid = _grid(
                own["bits"], own.get("group_size", PER_CHANNEL), own.get("sym", True), own.get("desc_act", False)
            )
            indexed = f"{module}.g_idx" in tensors or grid.shuffled
            yield module, GptqCodec(grid, less_one=self._first, indexed=indexed)


def _layout(declared: Config) -> str:
    if declared.get("quant_method") == "auto-round":
        packing = str(declared.get("packing_format", "auto_round:auto_gptq"))
        return {"auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2"}.get(packing, packing)
    return (
        "marlin"
        if declared.get("is_marlin_format")
        else declared.get("checkpoint_format") or declared.get("format", "gptq")
    )


class Awq(Format):
    name, holds, methods, half_scales = "awq", "integers of 4 bits, with 16-bit activations", ("awq",), True

    def takes(self, grid: Grid) -> bool:
        return _is_grouped_int(grid) and grid.bits == 4 and not grid.shuffled

    def multiples(self, grid: Grid) -> tuple[int, int]:
        return 8, grid.group_size or 1

    def codec(self, grid: Grid) -> Codec:
        return AwqCodec(grid)

    def config(self, declaration: Declaration) -> Config:
        (grid,) = declaration.targets
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": grid.group_size or PER_CHANNEL,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": declaration.skipped,
        }

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        bits, kind = (
            declared.get("bits") or declared["w_bit"],
            declared.get("version") or declared.get("format", "gemm"),
        )
        if (bits, kind.lower()) != (4, "gemm"):
            raise Unreadable(f"the layout {kind} with {bits} bits")
        codec = AwqCodec(_grid(4, declared.get("group_size") or declared["q_group_size"], symmetric=False))
        return ((module, codec) for module in modules_with(CODES, tensors))
