"""Everything that can be known, and refused, before the first layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from quantkit import engines, rules
from quantkit.data.encoder import Encoder
from quantkit.data.sampling import Sample, default_amount, draw
from quantkit.errors import QuantkitError, UnsupportedModel, some
from quantkit.formats import compressed_tensors, declaration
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
    verdicts: dict[str, engines.Verdict]
    config: dict[str, Any]  # of the result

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
    def carried(self) -> list[list[str]]:
        """The tensors outside the layers, in shards of about 1 GiB."""
        model = self.model
        sources = model.names.sources.items()
        in_layers = {key for name, keys in sources if name.startswith(f"{model.prefix}.") for key in keys}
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
    def sizes(self) -> dict[str, Any]:
        tensors = self.model.checkpoint.tensors
        packed = sum(entry.nbytes for layout in self.layouts for entry in layout.values())
        replaced = quantized_entries(self.model, self.trees)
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
        part.key: (len(part.rows), columns)
        for index, tree in enumerate(trees)
        for name, (_, columns) in tree.shapes.items()
        for part in model.parts(index, name)
    }


def quantized_entries(model: StreamedModel, trees: list[LayerTree]) -> list[Entry]:
    paths = (model.path(index, name) for index, tree in enumerate(trees) for name in tree.shapes)
    return [model.names.entries[f"{path}.weight"] for path in paths]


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

    treatments, group_size = rules.assign(recipe, model, trees, _scale_type(model, trees))
    if recipe.group_size is None and group_size != compressed_tensors.ENGINE_GROUPS[0]:
        notes.append(f"The group size is {group_size}, because 128 does not divide the model's widths.")
    methods = {treatment.method for treatment in treatments.values()}
    effort = recipe.effort or ("balanced" if "gptq" in methods else "fast")
    settled: dict[str, Any] = {"group_size": group_size, "effort": effort}

    sample = None
    if methods != {"rtn"}:
        widest = max(shapes[key][1] for key in treatments)
        shared = [group.columns * group.experts // 32 for tree in trees for group in tree.groups]  # experts share them
        encoder = Encoder(source.folder, model.vocabulary, trust_remote_code)
        sample = draw(recipe, encoder, model.positions, *default_amount(max(widest, *shared)), seed=recipe.seed)
        if recipe.samples and len(sample.rows) < recipe.samples:
            notes.append(f"The data has only {len(sample.rows)} of the {recipe.samples} rows asked for.")
        if sample.tokens < widest:
            notes.append(f"There are fewer tokens ({sample.tokens}) than columns ({widest}). More data would help.")
        if recipe.damping is None:
            settled["damping"] = _damping(effort, widest / sample.tokens)
    elif recipe.dataset or effort != "fast":
        notes.append("rtn uses no calibration data, so it reads no data set and is the same at every effort.")

    # Unasked, rotation must cost no bytes, leave skipped tensors and routers alone, and gain more than re-rounding
    # the head loses.
    free = (
        not (model.tied or model.experts)
        and len(treatments) == len(shapes)
        and min(t.grid.bits for t in treatments.values()) < 6
    )
    wanted = (sample and effort == "best" and free) if recipe.rotate is None else recipe.rotate
    view = _rotated(model, trees, recipe, trust_remote_code) if wanted else None
    settled["rotate"] = view is not None
    if view:
        if added := sum(entry.nbytes for key, entry in view.tensors.items() if key not in model.checkpoint.tensors):
            notes.append(f"Rotation unties the head from the embedding, which adds {added / 1e6:,.1f} MB.")
        model = stream(view, device, trust_remote_code)
        trees = probe(model)

    trees = rules.regroup(model, trees, treatments)
    if copies := source.other_files()[1]:
        notes.append(f"Other copies of the weights are left out: {some(map(str, copies))}.")
    grids = {key: treatment.grid for key, treatment in treatments.items()}
    verdicts, config = engines.verdicts(model, trees, grids), model.checkpoint.config
    declared = compressed_tensors.config(declaration.targets(model, trees, grids), declaration.ignore(model, trees))
    config = config | engines.safeguards(config, verdicts, recipe.engine) | {"quantization_config": declared}
    return Plan(model, trees, recipe.model_copy(update=settled), treatments, sample, notes, verdicts, config)


def _scale_type(model: StreamedModel, trees: list[LayerTree]) -> torch.dtype:
    """Loaders round scales to the model's type, so that is the type to choose them in."""
    config = model.checkpoint.config
    declared = config.get("dtype") or config.get("torch_dtype") or quantized_entries(model, trees)[0].dtype
    return _FLOATS.get(str(declared).removeprefix("torch."), torch.float32)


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
