"""`quantkit.requantize_embeddings`: quantize the table of tokens and the head of a model that is quantized already."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantkit import engines
from quantkit.data.encoder import Encoder
from quantkit.data.sampling import Sample, default_amount, draw
from quantkit.errors import QuantkitError, UnsupportedModel, require_positive
from quantkit.formats.contents import Contents, read_contents, redeclared
from quantkit.formats.declaration import Declaration
from quantkit.hardware import calibration_dtype, pick_device
from quantkit.loopers import tables as looper
from quantkit.loopers.job import Job, run_job
from quantkit.loopers.work import Work
from quantkit.model.activations import state_width
from quantkit.model.checkpoint import CONFIG, Checkpoint, open_checkpoint
from quantkit.model.probe import probe
from quantkit.model.rehearsal import rehearsal
from quantkit.model.shards import Entry
from quantkit.model.stream import StreamedModel
from quantkit.plan import as_stored, input_notes
from quantkit.progress import Progress
from quantkit.ranks import Ranks
from quantkit.recipe import DataOptions, RequantizeOptions, validate
from quantkit.tables import Tables, plan_tables
from quantkit.verification import Judge, open_result, read_back


def requantize_embeddings(
    model: str | Path,
    output: str | Path | None = None,
    *,
    device: str | None = None,
    max_memory: float | None = None,
    max_kl: float | None = None,
    force: bool = False,
    sync: bool = True,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write the quantized `model` to the folder `output` with its table of tokens, its head or both quantized too.

    `settings` are `part`, `bits`, `scheme`, `group_size`, `method`, `engine`, `seed` and those that choose the data.
    Returns the run report, with the output's path under "output". Raises `QuantkitError` for bad input.
    """
    progress = progress or Progress()
    require_positive(max_memory=max_memory, max_kl=max_kl)
    options, target = validate(RequantizeOptions, settings), pick_device(device)
    source = open_checkpoint(model)
    default = f"{source.name.rpartition('/')[2]}-{options.label}"

    def prepare() -> Job:
        contents = read_contents(engines.unguarded(source), trust_remote_code)
        if not (contents.format and contents.linears):
            raise QuantkitError(f"{source.name} is not quantized. Use `quantkit quantize` with --embedding-bits.")
        if contents.format.name == "gguf":
            raise QuantkitError("A GGUF file has its table and head quantized. Use `quantize` with --embedding-bits.")
        streamed = StreamedModel(contents.dense(), target, calibration_dtype(target), trust_remote_code)
        streamed.check_tensors()
        tables = plan_tables(streamed, contents, contents.format, options, options.engine)
        declaration = _declaration(streamed, contents, tables)
        verdicts = engines.with_earlier_stops(engines.verdicts(declaration, contents.format), source.config)
        configs = redeclared(source, contents, declaration)
        configs[CONFIG] = engines.guarded(tables.config(configs[CONFIG]), verdicts, options.engine)

        sample = _sample(streamed, tables, options)
        shards = tables.other_shards(source.tensors)
        size = tables.nbytes + sum(entry.nbytes for shard in shards for entry in shard.values())
        chosen = options.model_dump(exclude=set(DataOptions.model_fields))
        unread = ["No head is calibrated here, so no data set is read."] * bool(options.dataset and not sample)
        summary = {
            "model": source.name,
            "model_type": source.config.get("model_type"),
            "format": contents.format.name,
            "options": chosen,
            "tables": [task.describe() for task in tables.tasks],
            "tied": any(table.tied for table in tables.every),
            "data": sample and sample.describe(),
            "source_bytes": sum(shard.stat().st_size for shard in source.shards),
            "output_bytes": size,
            "engines": engines.describe(verdicts),
            "loader": streamed.loader,
            "notes": tables.notes + unread + input_notes(source, options, sample),
        }
        # Two snapshots while one replaces the other, and the hidden states themselves if memory cannot hold them.
        states = 3 * sample.tokens * state_width(streamed) * streamed.dtype.itemsize if sample else 0
        identity = {"options": chosen, "data": {"hash": sample and sample.describe()["hash"]}}
        carried = [partial(_read, shard) for shard in shards]
        run = partial(_run, streamed, tables, carried, sample, max_memory, progress)
        check = partial(_check, source, contents, tables, sample, Judge(target, trust_remote_code, max_kl, progress))
        return Job(summary, identity, 0, len(shards) + len(tables.tasks), size + states, configs, run, check)

    return run_job(source, output or default, Ranks(target), force, sync, progress, prepare)


def _declaration(model: StreamedModel, contents: Contents, tables: Tables) -> Declaration:
    try:
        trees = probe(model)
    except UnsupportedModel:  # the layers are only copied, so it is enough that they run
        trees = []
        if tables.calibrated:
            try:
                with rehearsal(model, head=False):
                    pass
            except UnsupportedModel as error:
                raise UnsupportedModel(f"{error} With --method rtn, no layer has to run.") from None
    return replace(as_stored(model, trees, contents), tables=tables.every)


def _sample(model: StreamedModel, tables: Tables, options: RequantizeOptions) -> Sample | None:
    if not tables.calibrated:
        return None
    encoder = Encoder(model.checkpoint.folder, model.vocabulary, model.trust_remote_code)
    amount = default_amount(tables.tasks[-1].table.shape[1])
    return draw(options, encoder, model.positions, *amount, seed=options.seed)


def _check(
    source: Checkpoint, contents: Contents, tables: Tables, sample: Sample | None, judge: Judge, folder: Path,
    _: dict[str, Any],
) -> dict[str, Any]:  # fmt: skip
    stays = (coded for key, coded in contents.linears.items() if key not in tables.dropped)
    linears = {each.module: (each.shape, each.codec.grid) for each in stays} | tables.coded
    read_back(result := open_result(folder), linears, tables.others(contents.rest.tensors), judge.trust_remote_code)
    scores = judge.score(result, source, sample, (grid for _, grid in tables.coded.values())) if sample else {}
    return {"tensors": len(result.tensors)} | scores


def _read(entries: dict[str, Entry]) -> dict[str, Any]:
    return {name: entry.read() for name, entry in entries.items()}


def _run(
    model: StreamedModel, tables: Tables, carried: list[Any], sample: Sample | None, max_memory: float | None,
    progress: Progress, work: Work,
) -> dict[str, Any]:  # fmt: skip
    work.carry_over(carried)
    hessian = None
    if sample and looper.needs_states(tables, work):
        hessian = looper.run_to_head(model, work, sample.rows, max_memory, progress)
    looper.write(tables, work, hessian, 0, progress)
    work.flush(everything=True)
    return {"tables": work.modules()}
