"""Everything that can be known, and refused, before the first layer."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from quantkit import rules
from quantkit.data.encoder import Encoder
from quantkit.data.sampling import Sample, default_amount, draw
from quantkit.errors import QuantkitError, UnsupportedModel, some
from quantkit.formats import compressed_tensors
from quantkit.grids import IntGrid
from quantkit.hardware import GIB, calibration_dtype
from quantkit.model import gpt2
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.probe import probe
from quantkit.model.rotation import rotated
from quantkit.model.shards import Entry
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree
from quantkit.processors import Treatment
from quantkit.recipe import Recipe

_FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Plan:
    model: StreamedModel
    trees: list[LayerTree]
    recipe: Recipe  # with its defaults settled
    treatments: dict[str, Treatment]  # by name on disk
    sample: Sample | None
    notes: list[str]

    @property
    def corrects_drift(self) -> bool:
        return self.recipe.effort != "fast"

    @property
    def measures_sensitivity(self) -> bool:
        return self.recipe.effort == "best"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return quantized_shapes(self.model, self.trees)

    @cached_property
    def layouts(self) -> list[dict[str, Entry]]:
        return [compressed_tensors.layout(*shape, self.treatments[key].grid) for key, shape in self.shapes.items()]

    @cached_property
    def targets(self) -> dict[IntGrid, list[str]]:
        """The Linears of each grid, under their names in memory and on disk: readers go by either."""
        names: dict[IntGrid, dict[str, None]] = defaultdict(dict)
        for index, tree in enumerate(self.trees):
            for name in tree.shapes:
                key = self.model.linear_key(index, name)
                names[self.treatments[key].grid] |= dict.fromkeys([key, self.model.path(index, name)])
        return {grid: list(found) for grid, found in names.items()}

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
        """Each Linear that stays as it is, under both its names."""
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
        packed = sum(entry.nbytes for layout in self.layouts for entry in layout.values())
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

    # Loaders round scales to the model's type, so that is the type to choose them in.
    declared = source.config.get("dtype") or source.config.get("torch_dtype")
    stored = model.checkpoint.tensors[f"{next(iter(shapes))}.weight"].dtype
    dtype = _FLOATS.get(str(declared or stored).removeprefix("torch."), torch.float32)
    treatments, group_size = rules.assign(recipe, model, trees, dtype)
    if recipe.group_size is None and group_size != compressed_tensors.ENGINE_GROUPS[0]:
        notes.append(f"The group size is {group_size}, because 128 does not divide the model's widths.")
    notes += compressed_tensors.engine_warnings(treatment.grid for treatment in treatments.values())
    methods = {treatment.method for treatment in treatments.values()}
    effort = recipe.effort or ("balanced" if "gptq" in methods else "fast")
    settled: dict[str, Any] = {"group_size": group_size, "effort": effort}

    sample = None
    if methods != {"rtn"}:
        widest = max(shapes[key][1] for key in treatments)
        encoder = Encoder(source.folder, model.vocabulary, trust_remote_code)
        sample = draw(recipe, encoder, model.positions, *default_amount(widest), seed=recipe.seed)
        if recipe.samples and len(sample.rows) < recipe.samples:
            notes.append(f"The data has only {len(sample.rows)} of the {recipe.samples} rows asked for.")
        if sample.tokens < widest:
            notes.append(f"There are fewer tokens ({sample.tokens}) than columns ({widest}). More data would help.")
        if recipe.damping is None:
            settled["damping"] = _damping(effort, widest / sample.tokens)
    elif recipe.dataset or effort != "fast":
        notes.append("rtn uses no calibration data, so it reads no data set and is the same at every effort.")

    # Unasked, rotation must cost no bytes, leave skipped tensors alone, and gain more than re-rounding the head loses.
    free = not model.tied and len(treatments) == len(shapes) and min(t.grid.bits for t in treatments.values()) < 6
    wanted = (sample and effort == "best" and free) if recipe.rotate is None else recipe.rotate
    view = _rotated(model, trees, recipe, trust_remote_code) if wanted else None
    settled["rotate"] = view is not None
    if view:
        if added := sum(entry.nbytes for key, entry in view.tensors.items() if key not in model.checkpoint.tensors):
            notes.append(f"Rotation unties the head from the embedding, which adds {added / 1e6:,.1f} MB.")
        model = stream(view, device, trust_remote_code)
        trees = probe(model)

    for index, tree in enumerate(trees):
        chosen = {name: treatments.get(model.linear_key(index, name)) for name in tree.shapes}
        trees[index] = rules.regroup(tree, chosen)
    if copies := source.other_files()[1]:
        notes.append(f"Other copies of the weights are left out: {some(map(str, copies))}.")
    return Plan(model, trees, recipe.model_copy(update=settled), treatments, sample, notes)


def _rotated(
    model: StreamedModel, trees: list[LayerTree], recipe: Recipe, trust_remote_code: bool
) -> Checkpoint | None:
    """None if rotation cannot be exact and the recipe did not ask for it."""
    precise = StreamedModel(model.checkpoint, model.device, torch.float32, trust_remote_code)
    try:
        return rotated(precise, trees, recipe.seed)
    except UnsupportedModel:
        if recipe.rotate:
            raise
        return None


def _damping(effort: str, columns_per_token: float) -> float:
    """The fewer tokens there are for each column, the less of their Hessian holds for other text."""
    return round(min(max(0.02 if effort == "fast" else 0.05, columns_per_token / 4), 1.0), 3)
