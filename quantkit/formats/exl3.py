"""ExLlamaV3's container."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.formats.codec import Codec, Linear, Shape
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable, modules_with
from quantkit.formats.gptqmodel import is_checked
from quantkit.grids import Grid
from quantkit.model.shards import Derived, Entry
from quantkit.rings import MULTIPLIERS, TILE, padded
from quantkit.trellis import Trellis

CODES, SIDE_FILE = "trellis", "quantization_config.json"
GPTQMODEL_FILE = "quantize_config.json"  # it reads this in place of config.json
GPTQMODEL_TYPES = (
    "apertus", "arcee", "cohere", "cohere2", "dots1", "exaone4", "gemma2", "hyperclovax", "llama", "ministral3",
    "mistral", "olmo3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "seed_oss", "smollm3", "solar_open",
)  # fmt: skip
VERSION = "1.7.4"  # of ExLlamaV3, whose layout this is
DENSE = 16  # the bits of a head that is not quantized
_MARKERS = ("mcg", "mul1")  # a tensor of that name selects the codebook


@dataclass(frozen=True)
class Rings(Codec):
    """Only the model knows how much of a shape is padding."""

    codes: str = CODES
    scale: str = "svh"
    unit: str = "suh"

    def shape(self, entry: Callable[[str], Entry]) -> Shape:
        down, across, _ = entry(self.codes).shape
        return TILE * across, TILE * down

    def layout(self, shape: Shape) -> dict[str, Entry]:
        rows, columns = map(padded, shape)
        return {
            self.codes: Entry((columns // TILE, rows // TILE, round(16 * self.grid.rate)), torch.int16),
            self.unit: Entry((columns,), torch.float16),
            self.scale: Entry((rows,), torch.float16),
        } | {name: Entry((), torch.int32) for name in _MARKERS if name == self.grid.codebook}

    def encode(self, linear: Linear[Trellis]) -> dict[str, Tensor]:
        weight = linear.weight
        marker = {name: torch.tensor(MULTIPLIERS[name]).int() for name in _MARKERS if name == weight.codebook}
        return {self.codes: weight.codes, self.unit: weight.inputs, self.scale: weight.outputs} | marker

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear[Trellis]:
        codebook = str(self.grid.codebook)
        return Linear(Trellis(tensors[self.codes], tensors[self.unit], tensors[self.scale], codebook, shape))


def _signs(words: Tensor) -> Tensor:
    return (1 - 2 * (words[:, None] >> torch.arange(16, device=words.device) & 1)).flatten().half()


def _padded_bias(bias: Tensor) -> Tensor:
    return pad(bias, (0, padded(len(bias)) - len(bias))).half()


def _described(entry: Entry) -> Config:
    """With its type as ExLlamaV3 spells it, and as GPTQModel does."""
    types = {"dtype": str(entry.dtype), "torch_dtype": str(entry.dtype).removeprefix("torch.")}
    return {"shape": list(entry.shape), "n_bytes": entry.nbytes} | types


class Exl3(Format):
    name, holds, methods, mixes = "exl3", "what --method exl3 makes", ("exl3",), True
    leaves_dense, fused = ("kv_b_proj",), False

    def takes(self, grid: Grid) -> bool:
        return grid.codebook is not None

    def codec(self, grid: Grid) -> Codec:
        return Rings(grid)

    def bias(self, entry: Entry) -> Entry:
        return Derived((padded(entry.numel),), torch.float16, (entry,), _padded_bias)

    def gathered(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        biases = (name.removesuffix(CODES) + "bias" for name in shard if name.endswith(f".{CODES}"))
        return shard | {name: _padded_bias(shard[name]) for name in biases if name in shard}

    def scattered(self, tensors: dict[str, Entry]) -> dict[str, Entry]:
        """Early releases stored only the signs of the scales."""
        old = {f"{module}.{leaf}" for module in modules_with(CODES, tensors) for leaf in ("su", "sv")} & tensors.keys()
        signs = {
            f"{name}h": Derived((16 * tensors[name].numel,), torch.float16, (tensors[name],), _signs) for name in old
        }
        return signs | {name: entry for name, entry in tensors.items() if name not in old}

    def config(self, declaration: Declaration) -> Config:
        """Loaders go by the tensors. All but the method is for people."""
        weights = Counter[Grid]()
        for key, shape in declaration.shapes.items():
            weights[declaration.grids[key]] += prod(shape)
        heads = (table.codec.grid.bits for table in declaration.tables if table.serves("output"))
        return {
            "quant_method": self.name,
            "version": VERSION,
            "bits": round(sum(grid.rate * count for grid, count in weights.items()) / weights.total(), 2),
            "head_bits": next(heads, DENSE),
            "out_scales": "always",
            "codebook": next(iter(weights)).codebook,
            "calibration": dict(zip(("rows", "cols"), declaration.calibration, strict=False)),
        }

    def side_files(self, config: Config, declaration: Declaration) -> dict[str, Config]:
        coded = {key: (Rings(declaration.grids[key]), shape) for key, shape in declaration.shapes.items()}
        heads = {table.key: (table.codec, table.shape) for table in declaration.tables}
        storage = {
            key: self._storage(key, codec, shape, declaration) for key, (codec, shape) in (coded | heads).items()
        }
        whole = config | {"tensor_storage": storage}
        # GPTQModel would take the version for the name of a format, and it refuses more than 8 bits for a head.
        refused = ["version"] + ["head_bits"] * (config.get("head_bits") == DENSE)
        theirs = {key: value for key, value in whole.items() if key not in refused}
        # Without its file it stops, where it might leave Linears unfilled.
        return {SIDE_FILE: whole} | ({GPTQMODEL_FILE: theirs} if is_checked(declaration, GPTQMODEL_TYPES) else {})

    def _storage(self, key: str, codec: Codec, shape: Shape, declaration: Declaration) -> Config:
        layout, grid = codec.layout(shape), codec.grid
        if bias := declaration.model.checkpoint.tensors.get(f"{key}.bias"):
            layout["bias"] = self.bias(bias)
        stored = {f"{key}.{leaf}": _described(entry) for leaf, entry in layout.items()}
        marker = {f"{name}_multiplier": MULTIPLIERS[name] for name in _MARKERS if name == grid.codebook}
        return {"stored_tensors": stored, "quant_format": self.name, "bits_per_weight": grid.rate} | marker

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        for module in modules_with(CODES, tensors):
            bits, rest = divmod(tensors[f"{module}.{CODES}"].shape[-1], 16)
            if rest not in (0, 8) or not 1 <= bits + rest / 16 <= 8:
                raise Unreadable(f"{bits + rest / 16:g} bits in {module}")
            codebook = next((name for name in _MARKERS if f"{module}.{name}" in tensors), "3inst")
            yield module, Rings(Grid(bits, None, codebook=codebook, half_bit=rest > 0, dtype=torch.float16))
