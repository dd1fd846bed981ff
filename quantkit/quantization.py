"""`quantkit.quantize`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantkit import engines, mixing
from quantkit.errors import QuantkitError, require_positive, some
from quantkit.formats import lora
from quantkit.formats.contents import read_contents
from quantkit.launch import launch
from quantkit.loopers import calibrated, datafree, pace, tables, trial
from quantkit.loopers.job import Job, run_job
from quantkit.loopers.layer import Layer
from quantkit.loopers.packing import packed
from quantkit.loopers.work import Work
from quantkit.model.checkpoint import ADAPTER, CONFIG, Checkpoint, open_checkpoint
from quantkit.model.gguf_tensors import with_usual_names
from quantkit.model.prefetch import Tensors
from quantkit.model.shards import Entry, require_finite
from quantkit.plan import Plan, make_plan, with_rules
from quantkit.progress import Progress
from quantkit.ranks import Ranks
from quantkit.recipe import DataOptions, Recipe, build_recipe
from quantkit.schemes import count_schemes
from quantkit.verification import Judge, open_result, read_back, spot_check


def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    device: str | None = None,
    devices: str | Sequence[str | int] | None = None,
    distributed: bool = False,
    max_memory: float | None = None,
    max_kl: float | None = None,
    force: bool = False,
    sync: bool = True,
    strict: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize `model` (a folder or a hub id) into the folder `output`, resuming unfinished work.

    `settings` are the recipe's keys, such as `method="gptq", bits=4`, and take precedence over `recipe`.
    `devices` starts a process for each. With `distributed`, every rank of torchrun must make this call.
    Returns the run report, with the output's path under "output". Raises `QuantkitError` for bad input.
    """
    require_positive(max_memory=max_memory, max_kl=max_kl)
    wanted = build_recipe(recipe, settings)
    task = partial(_quantize, model, output, wanted, max_memory, max_kl, force, sync, strict, trust_remote_code)
    return launch(task, device, devices, distributed, progress or Progress())


def _quantize(
    model: str | Path, output: str | Path | None, wanted: Recipe, max_memory: float | None, max_kl: float | None,
    force: bool, sync: bool, strict: bool, trust_remote_code: bool, ranks: Ranks, progress: Progress,
) -> dict[str, Any]:  # fmt: skip
    source, judge = open_checkpoint(model), Judge(ranks.device, trust_remote_code, max_kl, progress)
    default = f"{source.name.rpartition('/')[2]}-{wanted.label}-{wanted.method}"
    if wanted.format == "gguf" and Path(output or default).suffix.lower() == ".gguf":
        raise QuantkitError("-o names a folder, and the GGUF file goes inside it. Leave out the ending .gguf.")

    def prepare() -> Job:
        plan = make_plan(source, mixing.provisional(wanted), ranks.device, trust_remote_code)
        if plan.sample and not ranks.alone and len(plan.sample.rows) < 2 * ranks.size:
            raise QuantkitError(f"{ranks.size} ranks need at least {2 * ranks.size} rows. Add data, or use fewer.")
        mix = mixing.Mix(plan, wanted, source, _summary(plan)) if wanted.has_target else None
        job = job_for(plan)

        def settled(work: Work) -> Job:
            if warning := pace.warning(plan, work.finished_layers()):
                progress.note(warning)
            if mix is None:
                return job
            losses = work.remembered("losses", partial(trial.measure, plan, work, max_memory, progress))
            mixed = job_for(with_rules(plan, mix.rules(losses)))
            return replace(mixed, summary=mixed.summary | {"target": mix.describe(losses)})

        disk = job.disk_bytes + (mix.most_bytes - plan.sizes["output_bytes"] if mix else 0)
        return replace(job, disk_bytes=disk, settled=settled)

    def job_for(plan: Plan) -> Job:
        summary, layers = _summary(plan), len(plan.trees)
        # The data's name and hash stand for the options that chose it, so a moved file is the same job.
        fixed = {key: value for key, value in summary["recipe"].items() if key not in DataOptions.model_fields}
        data = {key: value for key, value in (summary["data"] or {}).items() if key != "dataset"}
        disk = plan.sizes["output_bytes"] * (2 if plan.file else 1)
        disk += calibrated.disk_needs(plan, plan.sample.tokens) if plan.sample else 0
        run, check = partial(_run, plan, max_memory, strict, progress), partial(_check, plan, source, judge)
        identity, shards = {"recipe": fixed, "data": data}, layers + len(plan.carried) + len(plan.tables.tasks)
        side = [path for path in source.other_files()[0] if path.parts[0] != ADAPTER]
        return Job(
            summary, identity, layers, shards, disk, plan.configs, run, check, side_files=side, sharded=not plan.file
        )

    return run_job(source, output or default, ranks, force, sync, progress, prepare)


def _summary(plan: Plan) -> dict[str, Any]:
    model, data = plan.model, plan.sample.describe() if plan.sample else None
    recipe = plan.recipe.model_dump(
        mode="json", exclude_none=True, exclude=None if data else set(DataOptions.model_fields)
    )
    if data and "dataset" in recipe:
        recipe["dataset"] = data["dataset"]
    ends = {name for table in plan.tables.every for end in table.ends for name in (end.key, end.path)}
    return {
        "model": model.checkpoint.name,
        "model_type": model.module.config.model_type,
        "layers": len(plan.trees),
        "linears": len(plan.treatments),
        "recipe": recipe,
        "methods": sorted({treatment.method for treatment in plan.treatments.values()}),
        "schemes": count_schemes(plan.declaration.grids.values()),
        "tables": [task.describe() for task in plan.tables.tasks],
        "data": data,
        **plan.sizes,
        "unquantized": [name for name in plan.declaration.unquantized if name not in ends],
        "engines": engines.describe(plan.verdicts),
        "loader": model.loader,
        "file": plan.file and plan.file.name,
        "adapter": {"folder": ADAPTER, "bytes": plan.adapter_bytes} if plan.recipe.adapter_rank else None,
        "notes": plan.notes,
        "activation_dtype": str(model.dtype).removeprefix("torch."),
    }


def _run(plan: Plan, max_memory: float | None, strict: bool, progress: Progress, work: Work) -> dict[str, Any]:
    model = plan.model
    work.carry_over([partial(_carried, plan, shard) for shard in plan.carried])
    hessian = None
    if plan.sample:
        final = partial(tables.head_hessian, model, work.ranks) if tables.needs_states(plan.tables, work) else None
        hessian = calibrated.run(plan, work, max_memory, progress, final)
    else:
        datafree.run(
            work, model.read_layer, partial(_rounded, plan), model.layer_bytes, max_memory, progress, "Quantizing"
        )
    work.agree()
    if not work.ranks.leads:
        return {}
    progress.stage("Quantizing", len(plan.trees), len(plan.trees))
    tables.write(plan.tables, work, hessian, plan.recipe.seed, progress)
    work.flush(everything=True)
    rows = work.modules()
    modules, fallbacks = (
        [row for row in rows if "part" not in row],
        {r["name"]: r["fallback"] for r in rows if r["fallback"]},
    )
    if strict and fallbacks:
        raise QuantkitError(
            f"--strict: {some(fallbacks)} needed a fallback. Add data or damping, "
            "or run again without --strict to accept the finished work."
        )
    experts = {module["name"].rpartition(".")[0]: module["tokens"] for module in modules if "tokens" in module}
    return {
        "files": _other_files(plan, work, progress),
        "methods": sorted({module["method"] for module in modules}),
        "batch_tokens": work.split.batch_tokens,
        "fallbacks": fallbacks,
        "tokens_per_expert": experts,
        "modules": modules,
        "tables": rows[len(modules) :],
    }


def _check(plan: Plan, source: Checkpoint, judge: Judge, folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    named = with_usual_names if plan.file else dict[str, Any].copy
    contents = read_back(result := open_result(folder), named(plan.coded), named(plan.uncoded), judge.trust_remote_code)
    if plan.sample:
        grids = (grid for _, grid in plan.coded.values())
        return {"tensors": len(result.tensors)} | judge.score(result, source, plan.sample, grids)
    spot_check(contents, plan.model.checkpoint, report["modules"], judge.device)
    return {"tensors": len(result.tensors)}


def _other_files(plan: Plan, work: Work, progress: Progress) -> list[str]:
    """Write those that are made of all the steps together."""
    if plan.file:
        progress.stage("Writing the file", 0, 1)
        plan.file.write(work.result, work.tensors(states=False))
        return [plan.file.name]
    if not plan.recipe.adapter_rank:
        return []
    result = replace(plan.model.checkpoint, config=plan.configs[CONFIG], tensors=work.tensors(states=False))
    dense = read_contents(engines.unguarded(result), plan.model.trust_remote_code).dense()
    written = lora.write(work.result / ADAPTER, work.tensors(states=True), plan.model, dense, None)
    return [f"{ADAPTER}/{name}" for name in written]


def _carried(plan: Plan, shard: dict[str, Entry]) -> Tensors:
    model = plan.model
    parameters = {model.names.stored.get(name) for name in model.parameters}
    tensors = {name: entry.read() for name, entry in shard.items()}
    require_finite({name: tensors[name] for name in shard if name in parameters})
    return tensors


def _rounded(plan: Plan, index: int, tensors: Tensors) -> tuple[Tensors, list[dict[str, Any]]]:
    layer = Layer(plan, index, tensors)
    for group in layer.tree.groups:
        layer.round(group)
    modules = layer.report()
    return packed(layer), modules
