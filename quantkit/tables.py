"""What becomes of the table of tokens and of the head: their grids, their layout, and whether they stay tied."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from quantkit import ggml, rules
from quantkit.errors import QuantkitError
from quantkit.formats.compressed_tensors import CompressedTensors
from quantkit.formats.contents import Coded, Contents
from quantkit.formats.format import KEY, Config, Format
from quantkit.formats.moves import holds_scales, narrowest_grids
from quantkit.formats.table import Table
from quantkit.grids import Grid
from quantkit.model.ends import End, ends_of, share_weight, untied, untied_copies
from quantkit.model.shards import Entry, in_shards
from quantkit.model.stream import StreamedModel
from quantkit.recipe import TableOptions
from quantkit.schemes import ENGINE_GROUPS, PAROQUANT, PER_CHANNEL, TRELLIS, named, settings


@dataclass(frozen=True)
class Task:
    """A table to write."""

    table: Table
    method: str  # gptq, rtn or exl3, or "copy" for one that has its codes already
    coded: Coded | None = None

    @property
    def calibrated(self) -> bool:
        return self.method in ("gptq", TRELLIS)

    def describe(self) -> dict[str, Any]:
        return describe(self.table) | {"method": self.method}


@dataclass(frozen=True)
class Tables:
    """How the result differs from the source. By default, in nothing."""

    tasks: list[Task] = field(default_factory=list)
    kept: list[Table] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)  # modules on disk that lose all but their bias
    added: dict[str, Entry] = field(default_factory=dict)
    unties: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def every(self) -> tuple[Table, ...]:
        return *self.kept, *(task.table for task in self.tasks)

    @property
    def coded(self) -> dict[str, tuple[tuple[int, ...], Grid]]:
        """The shape and grid of each, by name on disk."""
        return {table.key: (table.shape, table.codec.grid) for table in self.every}

    @property
    def calibrated(self) -> bool:
        return any(task.calibrated for task in self.tasks)

    @property
    def nbytes(self) -> int:
        return sum(task.table.nbytes for task in self.tasks)

    def others(self, tensors: dict[str, Entry]) -> dict[str, Entry]:
        """The result's tensors, but for those of the tasks."""
        stays = (name for name in tensors if name.endswith(".bias") or name.rpartition(".")[0] not in self.dropped)
        return {name: tensors[name] for name in stays} | self.added

    def other_shards(self, tensors: dict[str, Entry]) -> list[dict[str, Entry]]:
        others = self.others(tensors)
        shards = in_shards({name: others[name].nbytes for name in sorted(others)})
        return [{name: others[name] for name in names} for names in shards]

    def config(self, config: Config) -> Config:
        return untied(config) if self.unties else config


def describe(table: Table) -> dict[str, Any]:
    part = "both" if table.tied else table.ends[0].part
    return {"name": table.key, "part": part, **settings(table.codec.grid), "bytes": table.nbytes}


def stored_tables(model: StreamedModel, contents: Contents) -> list[Table]:
    """Those that a checkpoint holds quantized."""
    ends, found = sorted(ends_of(model), key=lambda end: end.key != end.source), []
    for end in (end for end in ends if end.key in contents.linears):
        coded, served = contents.linears[end.key], tuple(each for each in ends if each.source == end.key)
        lends = any(each.key in contents.borrowers for each in served)
        found.append(Table(served, coded.codec, coded.shape, end.key not in contents.wrapped, lends, kept=True))
    return found


def laid_out(ends: tuple[End, ...], grid: Grid, format: Format, config: Config, engine: str | None) -> Table:
    """In the format's own terms where it has any.

    vLLM reads only a packed table, and only untied. transformers reads only one with a byte for each code.
    """
    bytewise = ends[0].part == "input" and (engine == "transformers" or len(ends) > 1)
    shape, codec = ends[0].weight.shape, format.table_codec(ends, grid, bytewise, config)
    if codec is None:
        return _wrapped(ends, grid)
    table = Table(ends, codec, shape, lends=len(ends) > 1 and codec.codes == "weight")
    return replace(table, shape=shape[::-1]) if table.transposed else table


def _wrapped(ends: tuple[End, ...], grid: Grid) -> Table:
    return Table(ends, CompressedTensors().codec(grid), ends[0].weight.shape, native=False)


def _movable_grid(contents: Contents, key: str) -> Grid | None:
    """That of codes which other layouts hold too."""
    if key not in contents.linears or contents.transposed(key):
        return None
    grid = narrowest_grids({key: contents.linears[key]})[key]
    return None if grid.shuffled else grid


def plan_tables(
    model: StreamedModel, contents: Contents, format: Format, options: TableOptions, engine: str | None,
    signed_scales: bool = True, grid_of: Callable[[tuple[End, ...]], Grid | None] | None = None,
) -> Tables:  # fmt: skip
    """`options` has its method settled. `grid_of` chooses in its place, for the ends that a matrix serves as."""
    ends, notes = ends_of(model), []
    if len(ends) < 2 or not (isinstance(model.embedding, nn.Embedding) and isinstance(model.head, nn.Linear)):
        raise model.unsupported("its table and its head are not an Embedding and a Linear that are stored as such")
    shared = share_weight(model, *ends)
    stays_tied = shared and options.part == "both" and engine != "vllm"
    unties = model.tied and not stays_tied
    added = untied_copies(model) if unties else {}
    stored = {table.key: table for table in stored_tables(model, contents)}
    lay_out = partial(laid_out, format=format, config=model.checkpoint.config | {KEY: contents.declared}, engine=engine)

    tasks, kept = [], []
    for served in [tuple(ends)] if stays_tied else [(end,) for end in ends]:
        end, asked = served[0], options.part in (served[0].part, "both")
        coded, codes = contents.linears.get(end.source), _movable_grid(contents, end.source)
        grid = (grid_of(served) if grid_of else _grid(options, end, model, signed_scales)) if asked else None
        if not asked and end.key in stored:
            kept.append(replace(stored[end.key], ends=served, lends=False))
        elif coded and codes and (grid is None or settings(grid) == settings(codes)):
            table = lay_out(served, codes)
            exact = not table.transposed and holds_scales(format, coded)
            tasks.append(Task(table if exact else _wrapped(served, codes), "copy", coded))
            notes += [f"The {end.words} has this grid already, so it keeps its codes."] * asked
        elif grid:
            tasks.append(Task(lay_out(served, grid), str(options.method) if served[-1].part == "output" else "rtn"))
            notes += [f"The {end.words} is quantized already, so its errors add to the new ones."] * bool(coded)

    written = {end.key for task in tasks for end in task.table.ends}
    added = {name: entry for name, entry in added.items() if name.removesuffix(".weight") not in written}
    tables = Tables(tasks, kept, written | contents.borrowers, added, unties, notes)
    notes += _notes(tables, shared, options, format)
    return tables


def gguf_tables(model: StreamedModel, format: Format, scheme: str, options: TableOptions, asked: bool) -> Tables:
    """In the types that llama-quantize gives them, unless `options` were `asked` for."""
    if asked and (options.scheme or options.group_size or options.bits not in ggml.BY_BITS):
        raise QuantkitError(
            "In gguf, a table or a head takes --embedding-bits 4, 5, 6 or 8, and no scheme or group size."
        )
    notes = []

    def grid_of(served: tuple[End, ...]) -> Grid | None:
        last = served[-1]
        wanted = ggml.usual_type(ggml.BY_BITS[options.bits]) if asked else ggml.at_end(scheme, last.part == "output")
        if (fitting := ggml.fitting(wanted, last.weight.shape[1])) != wanted:
            notes.append(ggml.misfit_note(f"the {last.words}", wanted, fitting))
        return ggml.TYPES[fitting] if fitting else None

    tables = plan_tables(model, Contents(model.checkpoint), format, options, None, grid_of=grid_of)
    return replace(tables, notes=tables.notes + notes)


def with_head(tables: Tables, model: StreamedModel, format: Format, grid: Grid) -> Tables:
    """And with the head as a trellis, which no table can be tied to."""
    ends = ends_of(model)
    if len(ends) < 2 or not isinstance(model.head, nn.Linear):
        raise QuantkitError("This model's head is not a Linear that is stored as such. Add --head-bits 16.")
    head, added = ends[1], tables.added | (untied_copies(model) if model.tied else {})
    dropped, table = tables.dropped | {head.key}, Table((head,), format.codec(grid), head.weight.shape)
    added = {name: entry for name, entry in added.items() if name.removesuffix(".weight") not in dropped}
    if bias := (model.checkpoint.tensors | added).get(f"{head.key}.bias"):
        added[f"{head.key}.bias"] = format.bias(bias)
    note = f"The head is tied to the table, and is now stored apart, in {table.nbytes / 1e6:,.1f} MB."
    notes = [note + " With --head-bits 16 it stays tied." * (not tables.tasks)] * model.tied
    notes += _foreign(tables, format)
    return Tables([*tables.tasks, Task(table, TRELLIS)], [], dropped, added, model.tied, notes)


def _grid(options: TableOptions, end: End, model: StreamedModel, signed_scales: bool) -> Grid:
    """Its scales are of the model's type, to which loaders round them."""
    dtype, width = model.checkpoint.dtype or end.weight.dtype, end.weight.shape[1]
    if options.scheme:
        return replace(named("fp8", "none"), dtype=dtype)
    size = options.group_size or next((size for size in ENGINE_GROUPS if width % size == 0), PER_CHANNEL)
    rules.group_size(size, {end.key: width}, "a group size of")
    return Grid(options.bits, None if size == PER_CHANNEL else size, signed_scales=signed_scales, dtype=dtype)


def _notes(tables: Tables, shared: bool, options: TableOptions, format: Format) -> list[str]:
    notes = []
    if shared and tables.unties:
        head = sum(table.nbytes for table in tables.every if table.serves("output"))
        size = (head + sum(entry.nbytes for entry in tables.added.values())) / 1e6
        why = "vLLM needs a quantized table untied" if options.part == "both" else "Quantizing one part unties the two"
        notes.append(f"{why}, so the head is stored apart from the table, in {size:,.1f} MB.")
    elif tables.unties:
        notes.append("The config ties the head to the table, but the two differ, so the result's config does not.")
    return notes + _foreign(tables, format)


def _foreign(tables: Tables, format: Format) -> list[str]:
    note = f"The format {format.name} has no form for such a table, so only quantkit reads the result."
    if format.name not in (TRELLIS, PAROQUANT, "bitsandbytes"):
        note += " For an engine, move the source or the result with `quantkit convert --format compressed-tensors`."
    return [] if all(table.native for table in tables.every) else [note]
