"""ParoQuant's container: AWQ's tensors, and the transform that each Linear's inputs pass through first."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats import gptqmodel
from quantkit.formats.codec import Codec, Linear, Shape
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format, Unreadable, modules_with
from quantkit.formats.gptq import CODES, AwqCodec
from quantkit.grids import Grid
from quantkit.model.shards import Entry, require_finite
from quantkit.schemes import PAROQUANT
from quantkit.turns import Turns

PAIRS, ANGLES, SCALES = "pairs", "theta", "channel_scales"


class Turned(AwqCodec):
    def layout(self, shape: Shape) -> dict[str, Entry]:
        return super().layout(shape) | {
            PAIRS: Entry((self.grid.rounds, shape[1]), torch.int16),
            ANGLES: Entry((self.grid.rounds, shape[1] // 2), torch.float16),
            SCALES: Entry((1, shape[1]), torch.float16),
        }

    def encode(self, linear: Linear) -> dict[str, Tensor]:
        assert linear.turns
        turns = linear.turns
        return super().encode(linear) | {PAIRS: turns.pairs, ANGLES: turns.angles, SCALES: turns.scales}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape) -> Linear:
        size, rounds = self.grid.group_size or shape[1], self.grid.rounds
        turns = Turns(
            tensors[PAIRS].view(rounds, -1), tensors[ANGLES].view(rounds, -1), tensors[SCALES].view(1, -1), size
        )
        require_finite({"A rotation's angle": turns.angles, "A channel's scale": turns.scales})
        if (turns.pairs.view(-1, size).sort().values != torch.arange(size, device=turns.pairs.device)).any():
            raise QuantkitError(
                "A round of ParoQuant's rotations does not pair each channel once. Copy the model again."
            )
        return replace(super().decode(tensors, shape), turns=turns)


class ParoQuant(Format):
    name, methods, fused, half_scales = PAROQUANT, (PAROQUANT,), False, True
    holds = "what --method paroquant makes, in groups of 16, 32, 64 or 128"

    def takes(self, grid: Grid) -> bool:
        return grid.rounds > 0 and grid.group_size in (16, 32, 64, 128)

    def multiples(self, grid: Grid) -> tuple[int, int]:
        return 8, grid.group_size or 1

    def codec(self, grid: Grid) -> Codec:
        return Turned(grid)

    def config(self, declaration: Declaration) -> Config:
        (grid,) = declaration.targets
        return gptqmodel.config(self.name, declaration) | {"krot": grid.rounds}

    def read(self, declared: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
        if declared["bits"] != 4 or declared["group_size"] < 2:
            raise Unreadable(f"ParoQuant at {declared['bits']} bits in groups of {declared['group_size']}")
        grid = Grid(4, declared["group_size"], symmetric=False, dtype=torch.float16, rounds=declared.get("krot", 8))
        return ((module, Turned(grid)) for module in modules_with(CODES, tensors))
