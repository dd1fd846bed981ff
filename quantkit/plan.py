"""Everything that can be known, and refused, before the first layer."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import torch

from quantkit import engines, rules
from quantkit.calibration import calibration, damping
from quantkit.data.sampling import Sample
from quantkit.errors import QuantkitError, UnsupportedModel, some
from quantkit.formats import coded_bytes, every_format, require_room
from quantkit.formats.contents import Contents, read_contents
from quantkit.formats.declaration import Declaration
from quantkit.formats.exl3 import DENSE
from quantkit.formats.format import Format
from quantkit.formats.gguf import Gguf
from quantkit.formats.gguf.architecture import language_model
from quantkit.formats.gguf.writing import GgufFile
from quantkit.grids import Grid
from quantkit.hardware import calibration_dtype
from quantkit.model import gpt2
from quantkit.model.cache import require_plain_caches
from quantkit.model.checkpoint import ADAPTER, CONFIG, Checkpoint
from quantkit.model.probe import probe
from quantkit.model.rotation import random_signs, rotated
from quantkit.model.shards import Entry
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree
from quantkit.processors import Treatment
from quantkit.recipe import DataOptions, Recipe, Rule, TableOptions, validate
from quantkit.schemes import ENGINE_GROUPS, PAROQUANT, PER_CHANNEL, TRELLIS
from quantkit.tables import Tables, gguf_tables, plan_tables, stored_tables, with_head

HEAD_BITS = 6


@dataclass(frozen=True)
class Plan:
    declaration: Declaration
    format: Format
    recipe: Recipe  # with its defaults settled
    treatments: dict[str, Treatment]  # by name on disk
    sample: Sample | None
    notes: list[str]
    verdicts: dict[str, engines.Verdict]
    configs: dict[str, Any]  # of the result, by file name
    tables: Tables
    probed: list[LayerTree]  # before the rules have split or skipped anything
    trial: bool = False  # only its errors are wanted, not its codes
    file: GgufFile | None = None  # that the shards are made into
    given: StreamedModel | None = None  # a quantized model whose codes stay, and for which only an adapter is made

    @property
    def model(self) -> StreamedModel:
        return self.declaration.model

    @property
    def trees(self) -> list[LayerTree]:
        return self.declaration.trees

    @property
    def corrects_drift(self) -> bool:
        return self.recipe.effort != "fast"

    @property
    def measures_sensitivity(self) -> bool:
        return self.recipe.effort == "best"

    @cached_property
    def carried(self) -> list[dict[str, Entry]]:
        """The tensors outside the layers that are not quantized, in shards."""
        model = self.model
        sources = model.names.sources.items()
        in_layers = {key for name, keys in sources if name.startswith(f"{model.prefix}.") for key in keys}
        return self.tables.other_shards(
            {k: entry for k, entry in model.checkpoint.tensors.items() if k not in in_layers}
        )

    @property
    def coded(self) -> dict[str, tuple[tuple[int, ...], Grid]]:
        """The shape and grid of all that is quantized, by name on disk."""
        linears = {key: (shape, self.declaration.grids[key]) for key, shape in self.declaration.shapes.items()}
        return linears | self.tables.coded

    @property
    def uncoded(self) -> dict[str, Entry]:
        """The source's tensors that keep their names and shapes. Experts' biases are split like their weights."""
        model, names = self.model, self.model.names
        paths = [model.path(index, name) for index, tree in enumerate(self.trees) for name in tree.shapes]
        split = {f"{path}.weight" for path in paths} | ({f"{path}.bias" for path in paths} - names.stored.keys())
        gone = {key for name in split for key in names.sources.get(name, ())}
        return {k: entry for k, entry in self.tables.others(self.model.checkpoint.tensors).items() if k not in gone}

    @cached_property
    def coded_bytes(self) -> int:
        return coded_bytes(self.format, self.declaration) + self.tables.nbytes

    @cached_property
    def coded_weights(self) -> int:
        return sum(prod(table.shape) for table in self.tables.every) + sum(map(prod, self.declaration.shapes.values()))

    @property
    def adapter_dtype(self) -> torch.dtype:
        return self.model.checkpoint.dtype or torch.float32

    @cached_property
    def adapter_bytes(self) -> int:
        groups = (group for _, group in self.declaration.groups if not group.experts)
        sides = sum(group.rows + group.columns * len(group.linears) for group in groups)
        return sides * (self.recipe.adapter_rank or 0) * self.adapter_dtype.itemsize

    @cached_property
    def sizes(self) -> dict[str, Any]:
        others, replaced = self.tables.others(self.model.checkpoint.tensors), quantized_entries(self.model, self.trees)
        packed, quantized = self.coded_bytes, self.coded_weights
        weights = quantized + sum(entry.numel for entry in others.values()) - sum(entry.numel for entry in replaced)
        output = sum(entry.nbytes for entry in others.values()) - sum(entry.nbytes for entry in replaced) + packed
        biases = filter(None, (others.get(f"{key}.bias") for key in self.declaration.shapes))
        output += sum(self.format.bias(entry).nbytes - entry.nbytes for entry in biases) + self.adapter_bytes
        return {
            "source_bytes": sum(shard.stat().st_size for shard in self.model.checkpoint.shards),
            "output_bytes": output,
            "quantized_share": quantized / weights,
            "bits_per_weight": 8 * packed / quantized,
            "bits_per_weight_overall": 8 * output / weights,
        }


def quantized_shapes(model: StreamedModel, trees: list[LayerTree]) -> dict[str, tuple[int, ...]]:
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


def as_stored(model: StreamedModel, trees: list[LayerTree], contents: Contents) -> Declaration:
    """What is quantized in a checkpoint."""
    tables = tuple(stored_tables(model, contents))
    grids = {key: grid for key, grid in contents.grids.items() if all(key != table.key for table in tables)}
    trees = rules.regroup(model, trees, grids)
    return Declaration(model, trees, grids, quantized_shapes(model, trees), bool(contents.cache), tables)


def stream(checkpoint: Checkpoint, device: torch.device, trust_remote_code: bool) -> StreamedModel:
    """The model in the form that gets quantized."""
    if checkpoint.config.get("model_type") == "gpt2":
        checkpoint = gpt2.as_opt(checkpoint)
    return StreamedModel(checkpoint, device, calibration_dtype(device), trust_remote_code)


def make_plan(source: Checkpoint, recipe: Recipe, device: torch.device, trust_remote_code: bool) -> Plan:
    contents = read_contents(engines.unguarded(source), trust_remote_code)
    format = every_format(recipe.engine)[recipe.format]
    model = stream(contents.dense(), device, trust_remote_code)
    notes = [gpt2.NOTE] if source.config["model_type"] == "gpt2" else []
    if contents.linears:
        notes.append("The source is already quantized, so its errors add to the new ones. An original would do better.")
    if (source.folder / ADAPTER).is_dir():
        notes.append("The source's adapter fits only the source's own codes, so it is left out.")
    if isinstance(format, Gguf):
        if recipe.adapter_rank:
            raise QuantkitError("llama.cpp reads no PEFT adapter. Leave out --adapter-rank, or use another --format.")
        text, left_out = language_model(model)
        model, notes = stream(text, device, trust_remote_code), notes + left_out
    trees = probe(model)
    shapes = quantized_shapes(model, trees)

    treatments, group_size, misfits = rules.assign(recipe, model, trees, _scale_type(model, trees), format)
    grids = {key: treatment.grid for key, treatment in treatments.items()}

    def declare(model: StreamedModel, trees: list[LayerTree]) -> Declaration:
        trees = rules.regroup(model, trees, treatments)
        return Declaration(model, trees, grids, quantized_shapes(model, trees), recipe.kv_cache is not None)

    require_room(format, declaration := declare(model, trees))
    file = GgufFile.of(model, str(recipe.scheme)) if isinstance(format, Gguf) else None
    notes += misfits + (file.architecture.notes if file else []) + adapter_notes(declaration, recipe.adapter_rank)
    if recipe.kv_cache:
        require_plain_caches(model)
    if recipe.group_size is None and group_size not in (None, ENGINE_GROUPS[0]):
        size = "one for each channel" if group_size == PER_CHANNEL else group_size
        notes.append(f"The group size is {size}, because 128 does not divide the model's widths.")
    solved = {treatment.method for treatment in treatments.values() if not treatment.rounds_to_nearest}
    solved |= {"eora"} if recipe.adapter_rank else set()
    effort = (recipe.effort or ("balanced" if solved - {"awq"} else "fast")) if solved else "fast"
    settled: dict[str, Any] = {"group_size": group_size, "effort": effort}
    if not solved and recipe.effort not in (None, "fast"):
        notes.append(f"{recipe.method} is the same at every effort.")

    if recipe.method == TRELLIS:
        settled |= {"codebook": next(iter(grids.values())).codebook, "head_bits": recipe.head_bits or HEAD_BITS}
    if embeddings := recipe.embeddings:
        method = embeddings.method or ("gptq" if solved else "rtn")
        settled["embeddings"] = embeddings = embeddings.model_copy(update={"method": method})

    sample = None
    if recipe.has_target or _needs_data(recipe.model_copy(update=settled), treatments):
        solving = declaration.trees if solved else []
        sample, few = calibration(recipe, model, solving, model.width * _calibrates_head(embeddings) * (not solved))
        notes += few
        if solved and recipe.damping is None:
            settled["damping"] = damping(effort, solving, sample)
    elif recipe.dataset:
        notes.append(f"{recipe.method} uses no calibration data here, so it reads no data set.")

    # Unasked, rotation must cost no bytes, leave skipped tensors and routers alone, and gain more than re-rounding
    # the head loses.
    free = (
        not (model.tied or model.experts or recipe.method in (TRELLIS, PAROQUANT))
        and len(treatments) == len(shapes)
        and min(t.grid.bits for t in treatments.values()) < 6
    )
    wanted = (sample and effort == "best" and free) if recipe.rotate is None else recipe.rotate
    view = _rotated(model, trees, recipe) if wanted else None
    settled["rotate"] = view is not None
    if view:
        if added := sum(entry.nbytes for key, entry in view.tensors.items() if key not in model.checkpoint.tensors):
            notes.append(f"Rotation unties the head from the embedding, which adds {added / 1e6:,.1f} MB.")
        model = stream(view, device, trust_remote_code)
        declaration = declare(model, trees := probe(model))

    notes += input_notes(source, recipe, sample)
    tables = Tables()
    if file:
        options = embeddings or validate(TableOptions, {"method": "gptq" if solved else "rtn"})
        tables = gguf_tables(model, format, file.scheme, options, bool(embeddings))
    elif embeddings:
        dense = Contents(model.checkpoint)
        tables = plan_tables(model, dense, format, embeddings, recipe.engine, recipe.signed_scales)
    if (head_bits := settled.get("head_bits", DENSE)) != DENSE:
        tables = with_head(tables, model, format, replace(next(iter(grids.values())), bits=head_bits))
    rows = (len(sample.rows), max(map(len, sample.rows))) if sample else ()
    declaration = replace(declaration, tables=tables.every, calibration=rows, file=file.name if file else None)
    recipe, notes = recipe.model_copy(update=settled), notes + tables.notes
    return _judged(Plan(declaration, format, recipe, treatments, sample, notes, {}, {}, tables, trees, file=file))


def with_rules(plan: Plan, first: list[Rule]) -> Plan:
    """With these rules, which skip nothing, before its own and in place of its target."""
    every, model = [*first, *(plan.recipe.rules or ())], plan.model
    recipe = plan.recipe.model_copy(update={"rules": every, "target_bits": None, "target_size": None})
    treatments = rules.assign(recipe, model, plan.probed, _scale_type(model, plan.probed), plan.format)[0]
    grids = {key: treatment.grid for key, treatment in treatments.items()}
    declaration = replace(plan.declaration, trees=rules.regroup(model, plan.probed, treatments), grids=grids)
    sample = plan.sample if _needs_data(recipe, treatments) else None
    return _judged(replace(plan, declaration=declaration, recipe=recipe, treatments=treatments, sample=sample))


def in_float32(plan: Plan) -> Plan:
    """With a model that computes in float32."""
    probe(model := plan.model.in_float32())
    return replace(plan, declaration=replace(plan.declaration, model=model))


def _judged(plan: Plan) -> Plan:
    """With what engines will make of the result, and the configs that keep them from loading it wrongly."""
    verdicts = engines.verdicts(plan.declaration, plan.format)
    configs = engines.guarded_configs(plan.declaration, plan.format, verdicts, plan.recipe.engine)
    return replace(plan, verdicts=verdicts, configs=configs | {CONFIG: plan.tables.config(configs[CONFIG])})


def _scale_type(model: StreamedModel, trees: list[LayerTree]) -> torch.dtype:
    """The model's, to which loaders round scales."""
    return model.checkpoint.dtype or quantized_entries(model, trees)[0].dtype


def _calibrates_head(options: TableOptions | None) -> bool:
    return options is not None and options.method == "gptq" and options.part != "input"


def _needs_data(recipe: Recipe, treatments: dict[str, Treatment]) -> bool:
    layers = any(not each.rounds_to_nearest or each.grid.has_static_inputs for each in set(treatments.values()))
    return layers or bool(recipe.kv_cache or recipe.adapter_rank) or _calibrates_head(recipe.embeddings)


def adapter_notes(declaration: Declaration, rank: int | None) -> list[str]:
    kinds = {bool(group.experts) for _, group in declaration.groups}
    if rank and False not in kinds:
        raise QuantkitError("An adapter is for quantized Linears that are not experts, and there are none.")
    return ["The experts get no adapter, since PEFT adds none to single ones."] * bool(rank and True in kinds)


def input_notes(source: Checkpoint, options: DataOptions, sample: Sample | None) -> list[str]:
    notes = []
    if sample and options.samples and len(sample.rows) < options.samples:
        notes.append(f"The data has only {len(sample.rows)} of the {options.samples} rows asked for.")
    if copies := source.other_files()[1]:
        notes.append(f"Other copies of the weights are left out: {some(map(str, copies))}.")
    return notes


def _rotated(model: StreamedModel, trees: list[LayerTree], recipe: Recipe) -> Checkpoint | None:
    """None if rotation cannot be exact and the recipe did not ask for it."""
    try:
        return rotated(model.in_float32(), trees, random_signs(model.width, recipe.seed))
    except UnsupportedModel:
        if recipe.rotate:
            raise
        return None
