"""Everything that can be known, and refused, before the first layer."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any

import torch
from torch import nn

from quantkit.data.encoder import Encoder
from quantkit.data.sampling import Sample, default_amount, draw
from quantkit.errors import QuantkitError, some
from quantkit.formats import compressed_tensors
from quantkit.grids import IntGrid
from quantkit.hardware import GIB, calibration_dtype
from quantkit.model import gpt2
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.probe import probe
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree
from quantkit.recipe import PER_CHANNEL, Recipe

_FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Plan:
    model: StreamedModel
    trees: list[LayerTree]
    recipe: Recipe  # with the group size settled
    grid: IntGrid
    sample: Sample | None
    notes: list[str]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return quantized_shapes(self.model, self.trees)

    @cached_property
    def carried(self) -> list[list[str]]:
        """The tensors outside the layers, in shards of about 1 GiB."""
        model = self.model
        in_layers = {model.key(index, name) for index in range(len(self.trees)) for name in model.layer_entries(index)}
        shards: list[list[str]] = []
        room = 0
        for name in sorted(model.checkpoint.tensors.keys() - in_layers):
            size = model.checkpoint.tensors[name].nbytes
            if not shards or size > room:
                shards.append([])
                room = GIB
            shards[-1].append(name)
            room -= size
        return shards

    @cached_property
    def unquantized(self) -> list[str]:
        """Each Linear that stays as it is, under its name in memory and on disk: readers go by either."""
        model = self.model
        names = set()
        for name, module in model.module.named_modules():
            key = model.stored.get(f"{name}.weight", name).removesuffix(".weight")
            if isinstance(module, nn.Linear) and key not in self.shapes:
                names |= {name} if f"{name}.weight" in model.borrowed else {name, key}
        for key in model.checkpoint.tensors.keys() - set(model.stored.values()):
            if key.endswith(".weight") and len(model.checkpoint.tensors[key].shape) == 2:
                names.add(key.removesuffix(".weight"))
        return sorted(names)

    @cached_property
    def sizes(self) -> dict[str, Any]:
        tensors = self.model.checkpoint.tensors
        layouts = (compressed_tensors.layout(*shape, self.grid) for shape in self.shapes.values())
        packed = sum(entry.nbytes for layout in layouts for entry in layout.values())
        replaced = [tensors[f"{name}.weight"] for name in self.shapes]
        source, weights = sum(entry.nbytes for entry in tensors.values()), sum(e.numel for e in tensors.values())
        output = source - sum(entry.nbytes for entry in replaced) + packed
        quantized = sum(entry.numel for entry in replaced)
        return {
            "source_bytes": sum(shard.stat().st_size for shard in self.model.checkpoint.shards),
            "output_bytes": output,
            "quantized_share": quantized / weights,
            "bits_per_weight": 8 * packed / quantized,
            "bits_per_weight_overall": 8 * output / weights,
        }


def quantized_shapes(model: StreamedModel, trees: list[LayerTree]) -> dict[str, tuple[int, int]]:
    """The shape of each Linear to quantize, by its name on disk."""
    return {
        model.linear_key(index, name): shape for index, tree in enumerate(trees) for name, shape in tree.shapes.items()
    }


def stream(checkpoint: Checkpoint, device: torch.device, trust_remote_code: bool) -> StreamedModel:
    """The model in the form that gets quantized."""
    if checkpoint.config.get("model_type") == "gpt2":
        checkpoint = gpt2.as_opt(checkpoint)
    return StreamedModel(checkpoint, device, calibration_dtype(device), trust_remote_code)


def make_plan(source: Checkpoint, recipe: Recipe, device: torch.device, trust_remote_code: bool) -> Plan:
    if source.config.get("quantization_config"):
        raise QuantkitError(f"{source.name} is already quantized. Start from the original model.")
    model = stream(source, device, trust_remote_code)
    notes = [gpt2.NOTE] if source.config["model_type"] == "gpt2" else []
    trees = probe(model)
    shapes = quantized_shapes(model, trees)

    group_size = _group_size(recipe.group_size, shapes)
    if recipe.group_size is None and group_size != compressed_tensors.ENGINE_GROUPS[0]:
        notes.append(f"The group size is {group_size}, because 128 does not divide the model's widths.")
    recipe = recipe.model_copy(update={"group_size": group_size})
    # Loaders round scales to the model's type, so that is the type to choose them in.
    declared = source.config.get("dtype") or source.config.get("torch_dtype")
    stored = model.checkpoint.tensors[f"{next(iter(shapes))}.weight"].dtype
    dtype = _FLOATS.get(str(declared or stored).removeprefix("torch."), torch.float32)
    grid = IntGrid(
        recipe.bits, None if group_size == PER_CHANNEL else group_size, recipe.symmetric, recipe.signed_scales, dtype
    )
    notes += compressed_tensors.engine_warnings(grid)

    sample = None
    if recipe.calibrated:
        widest = max(columns for _, columns in shapes.values())
        encoder = Encoder(source.folder, model.vocabulary, trust_remote_code)
        sample = draw(recipe, encoder, model.positions, *default_amount(widest), seed=recipe.seed)
        if recipe.samples and len(sample.rows) < recipe.samples:
            notes.append(f"The data has only {len(sample.rows)} of the {recipe.samples} rows asked for.")
        if sample.tokens < widest:
            notes.append(f"There are fewer tokens ({sample.tokens}) than columns ({widest}). More data would help.")
    elif recipe.dataset:
        notes.append(f"{recipe.method} uses no calibration data, so the data set is not read.")
    if copies := source.other_files()[1]:
        notes.append(f"Other copies of the weights are left out: {some(map(str, copies))}.")
    return Plan(model, trees, recipe, grid, sample, notes)


def _group_size(asked: int | None, shapes: dict[str, tuple[int, int]]) -> int:
    common = gcd(*(columns for _, columns in shapes.values()))
    fitting = [size for size in compressed_tensors.ENGINE_GROUPS if common % size == 0]
    size = asked or (fitting or compressed_tensors.ENGINE_GROUPS[-1:])[0]
    if size == PER_CHANNEL or common % size == 0:
        return size
    misfits = [f"{name} ({columns})" for name, (_, columns) in shapes.items() if columns % size]
    choices = fitting or [size for size in range(128, 7, -1) if common % size == 0][:2]
    raise QuantkitError(
        f"The group size {size} does not divide the input width of {some(misfits, 2)}. "
        f"Use --group-size {' or '.join([*map(str, choices), '-1 (one group for each channel)'])}."
    )
