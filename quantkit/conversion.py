"""`quantkit.convert`: the same codes in another container, or the weights that they stand for."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch

from quantkit import engines, rules
from quantkit.errors import QuantkitError, UnsupportedModel, require_positive, some
from quantkit.formats import coded_bytes, every_format, require_room
from quantkit.formats.contents import Coded, Contents, read_contents
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.formats.moves import narrowest_grids, require_exact_scales
from quantkit.formats.table import Table
from quantkit.grids import Grid
from quantkit.hardware import pick_device
from quantkit.loopers import datafree
from quantkit.loopers.job import Job, run_job
from quantkit.loopers.work import Work
from quantkit.model.checkpoint import CONFIG, open_checkpoint
from quantkit.model.fusing import with_fused_experts
from quantkit.model.prefetch import Tensors
from quantkit.model.probe import probe
from quantkit.model.shards import Derived, Entry, in_shards
from quantkit.model.stream import StreamedModel
from quantkit.plan import stream
from quantkit.progress import Progress
from quantkit.ranks import Ranks
from quantkit.recipe import ConvertOptions, validate
from quantkit.schemes import FP8_CACHE, count_schemes
from quantkit.tables import laid_out, stored_tables
from quantkit.verification import open_result, read_back

SHARD_BYTES = 1 << 28


def convert(
    model: str | Path,
    output: str | Path | None = None,
    *,
    format: str,
    engine: str | None = None,
    device: str | None = None,
    max_memory: float | None = None,
    force: bool = False,
    sync: bool = True,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write the quantized `model` to the folder `output` in another `format`, or as "dense" weights.

    Returns the run report, with the output's path under "output". Raises `QuantkitError` if a code or a scale would
    have to be rounded.
    """
    progress = progress or Progress()
    require_positive(max_memory=max_memory)
    options, target = validate(ConvertOptions, {"format": format, "engine": engine}), pick_device(device)
    source = open_checkpoint(model)
    default = f"{source.name.rpartition('/')[2]}-{options.format}"

    def prepare() -> Job:
        contents = read_contents(engines.unguarded(source), trust_remote_code)
        if not (contents.format and contents.linears):
            raise QuantkitError(f"{source.name} is not quantized. To quantize it, use `quantkit quantize`.")
        if "gguf" in (options.format, contents.format.name) and options.format != "dense":
            raise QuantkitError(
                "Only `quantize` writes GGUF, and its blocks fit no other container. Use --format dense."
            )
        if options.format == "dense":
            move = _to_dense(contents, target, trust_remote_code)
        else:
            move = _to_container(contents, options, stream(contents.dense(), target, trust_remote_code))
        shards = move.shards()
        summary = {
            "model": source.name,
            "model_type": source.config.get("model_type"),
            "source_format": contents.format.name,
            "format": options.format,
            "layers": len(shards),
            "linears": len(contents.linears),
            "schemes": count_schemes((move.grids or contents.grids).values()),
            "source_bytes": sum(shard.stat().st_size for shard in source.shards),
            "output_bytes": (size := move.coded_bytes + sum(entry.nbytes for entry in move.copied.values())),
            "engines": engines.describe(move.verdicts),
            "loader": move.loader,
            "notes": move.notes,
        }
        run, check = partial(_run, move, shards, max_memory, progress), partial(_check, move, trust_remote_code)
        identity = {"conversion": options.model_dump()}
        return Job(summary, identity, len(shards), len(shards), size, move.configs, run, check)

    return run_job(source, output or default, Ranks(target), force, sync, progress, prepare)


@dataclass(frozen=True)
class _Move:
    copied: dict[str, Entry]
    configs: dict[str, Any]
    notes: list[str]
    loader: str | None
    # For a container:
    format: Format | None = None
    linears: dict[str, Coded] = field(default_factory=dict)
    grids: dict[str, Grid] = field(default_factory=dict)
    coded_bytes: int = 0
    verdicts: dict[str, engines.Verdict] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)  # those of `linears` that are the table or the head

    def size(self, name: str) -> int:
        """Of a tensor, or a Linear's codes, in memory."""
        return prod(self.linears[name].shape) if name in self.linears else self.copied[name].nbytes

    def shards(self) -> list[list[str]]:
        """A numbered block such as a layer is never split, so that experts can be fused."""
        blocks = defaultdict(list)
        for name in sorted([*self.copied, *self.linears]):
            blocks[match[0] if (match := re.match(r".*?\.\d+\.", name)) else name].append(name)
        sizes = {block: sum(map(self.size, names)) for block, names in blocks.items()}
        return [[name for block in shard for name in blocks[block]] for shard in in_shards(sizes, SHARD_BYTES)]


def _to_dense(contents: Contents, device: torch.device, trust_remote_code: bool) -> _Move:
    dense = contents.dense()
    tensors, loader = dense.tensors, None
    with suppress(UnsupportedModel):  # decoding needs no model; only checking it and fusing its experts do
        model = StreamedModel(dense, device, torch.bfloat16, trust_remote_code)
        model.check_tensors()
        tensors, loader = with_fused_experts(model), model.loader
    lost = contents.cache or any(grid.inputs for grid in contents.grids.values())
    notes = ["A dense model does not round its activations or its cache."] * bool(lost)
    return _Move(tensors, {CONFIG: dense.config}, notes, loader)


def _to_container(contents: Contents, options: ConvertOptions, model: StreamedModel) -> _Move:
    format, linears = every_format(options.engine)[options.format], contents.linears
    if any(grid.codebook for grid in contents.grids.values()):
        raise QuantkitError("The codes of a trellis fit no other container. Use --format dense.")
    odd = [key for key, coded in linears.items() if len(coded.shape) > 2 or contents.transposed(key)]
    if odd or model.checkpoint.config["model_type"] != contents.rest.config["model_type"]:
        raise QuantkitError(
            f"Only Linears move between formats, which leaves out {some(odd or linears, 2)}. Use --format dense."
        )
    if contents.cache not in (None, FP8_CACHE) or any(
        e.numel > 1 for pair in contents.cache_scales.values() for e in pair.values()
    ):
        raise QuantkitError("Only an FP8 cache with one scale for all heads moves between formats. Use --format dense.")
    grids = narrowest_grids(linears)
    tables = {
        table.key: laid_out(table.ends, grids.pop(table.key), format, model.checkpoint.config, options.engine)
        for table in stored_tables(model, contents)
    }
    shapes, trees = {key: linears[key].shape for key in grids}, rules.regroup(model, probe(model), grids)
    declaration = Declaration(model, trees, grids, shapes, contents.cache is not None, tuple(tables.values()))
    require_room(format, declaration, "dense")
    for key in (
        key for key, table in tables.items() if table.transposed or not table.native or table.codec.grid.shuffled
    ):
        raise QuantkitError(
            f"The format {format.name} cannot hold the codes of {key}. Use --format compressed-tensors or dense."
        )
    require_exact_scales(linears, format)
    verdicts = engines.verdicts(declaration, format)
    copied = dict(contents.rest.tensors)
    for attention, pair in contents.cache_scales.items():
        for leaf, entry in zip(format.cache_scales or (), (pair["k"], pair["v"]), strict=True):
            copied[f"{attention}.{leaf}"] = Derived(format.scalar, torch.float32, (entry,), format.as_scalar)
    finer = {grid.dtype for grid in grids.values() if grid.scale_format == "float"} - {model.checkpoint.dtype}
    notes = []
    if format.name == "compressed-tensors" and finer and model.checkpoint.dtype != torch.float32:
        notes.append(
            "The scales keep their type. A reader that casts them to the model's type rounds them as it loads."
        )
    configs = engines.guarded_configs(declaration, format, verdicts, options.engine)
    size = coded_bytes(format, declaration) + sum(table.nbytes for table in tables.values())
    return _Move(copied, configs, notes, model.loader, format, linears, grids, size, verdicts, tables)


def _check(move: _Move, trust_remote_code: bool, folder: Path, _: dict[str, Any]) -> dict[str, Any]:
    grids = move.grids | {key: table.codec.grid for key, table in move.tables.items()}
    linears = {key: (coded.shape, grids[key]) for key, coded in move.linears.items()}
    others = {name: entry for name, entry in move.copied.items() if not name.endswith(("k_scale", "v_scale"))}
    read_back(result := open_result(folder), linears, others, trust_remote_code)
    return {"tensors": len(result.tensors)}


def _run(
    move: _Move, shards: list[list[str]], max_memory: float | None, progress: Progress, work: Work
) -> dict[str, Any]:
    def read(step: int) -> Tensors:
        entries = {name: move.copied[name] for name in shards[step] if name in move.copied}
        for module in (name for name in shards[step] if name in move.linears):
            entries |= {f"{module}.{leaf}": entry for leaf, entry in move.linears[module].entries.items()}
        return {name: entry.read(work.device) for name, entry in entries.items()}

    def change(step: int, tensors: Tensors) -> tuple[Tensors, list[dict[str, Any]]]:
        if not move.format:
            return tensors, []
        for module in (name for name in shards[step] if name in move.linears):
            coded = move.linears[module]
            linear = coded.decode(*(tensors.pop(f"{module}.{leaf}") for leaf in coded.entries))
            if module in move.tables:
                tensors |= move.tables[module].encode(linear)
            else:
                parts = move.format.codec(move.grids[module]).encode(linear)
                tensors |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
        return move.format.gathered(tensors), []

    largest = max(sum(map(move.size, shard)) for shard in shards)
    datafree.run(work, read, change, largest, max_memory, progress, "Converting")
    work.flush()
    return {}
