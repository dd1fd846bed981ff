"""`quantkit.adapt`: an adapter that corrects the errors of a model that is quantized already."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quantkit import engines
from quantkit.calibration import calibration, damping
from quantkit.errors import QuantkitError, require_positive
from quantkit.formats import lora
from quantkit.formats.contents import read_contents
from quantkit.hardware import calibration_dtype, pick_device
from quantkit.loopers import calibrated
from quantkit.loopers.alignment import require_same_shapes, rotation_signs
from quantkit.loopers.files import hashing
from quantkit.loopers.job import Job, run_job
from quantkit.loopers.output import check_output
from quantkit.loopers.work import Work
from quantkit.model.checkpoint import Checkpoint, open_checkpoint
from quantkit.model.ends import ends_of
from quantkit.model.probe import probe
from quantkit.model.rotation import rotated
from quantkit.model.shards import list_shard
from quantkit.plan import Plan, adapter_notes, as_stored, quantized_shapes, stream
from quantkit.processors import Treatment
from quantkit.progress import Progress
from quantkit.ranks import Ranks
from quantkit.recipe import AdaptOptions, DataOptions, Recipe, validate
from quantkit.tables import Tables
from quantkit.verification import Judge

TABLE_TOLERANCES = {False: 0.01, True: 0.7}  # by whether it is quantized


def adapt(
    model: str | Path,
    output: str | Path | None = None,
    *,
    reference: str | Path,
    device: str | None = None,
    max_memory: float | None = None,
    max_kl: float | None = None,
    force: bool = False,
    sync: bool = True,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write to the folder `output` a LoRA adapter that brings the quantized `model` closer to its original `reference`.

    `settings` are `rank`, `effort`, `seed` and those that choose the data.
    Returns the run report, with the output's path under "output". Raises `QuantkitError` for bad input.
    """
    progress = progress or Progress()
    require_positive(max_memory=max_memory, max_kl=max_kl)
    options, target = validate(AdaptOptions, settings), pick_device(device)
    source, original = open_checkpoint(model), open_checkpoint(reference)
    output = output or f"{source.name.rpartition('/')[2]}-eora{options.rank}"
    check_output(Path(output).expanduser().resolve(), original.folder, force=True)

    def prepare() -> Job:
        with hashing(original.folder, original.shards) as hashes:
            plan, weights = _plan(source, original, options, target, trust_remote_code), hashes()
        assert plan.sample
        chosen, layers = options.model_dump(exclude=set(DataOptions.model_fields)), len(plan.trees)
        summary: dict[str, Any] = {
            "model": source.name,
            "reference": original.name,
            "layers": layers,
            "linears": sum(len(tree.shapes) for tree in plan.trees),
            "options": chosen,
            "rotated": plan.recipe.rotate,
            "data": plan.sample.describe(),
            "output_bytes": plan.adapter_bytes,
            "notes": plan.notes,
        }
        identity = {"options": chosen, "data": {"hash": summary["data"]["hash"]}, "reference": weights}
        disk = plan.adapter_bytes + calibrated.disk_needs(plan, plan.sample.tokens)
        run = partial(_run, plan, max_memory, progress)
        check = partial(_check, plan, source, original, Judge(target, trust_remote_code, max_kl, progress))
        return Job(summary, identity, layers, layers, disk, {}, run, check, side_files=[], sharded=False)

    return run_job(source, output, Ranks(target), force, sync, progress, prepare)


def _plan(
    source: Checkpoint, original: Checkpoint, options: AdaptOptions, device: torch.device, trust_remote_code: bool
) -> Plan:
    """One to quantize the original, in which every Linear that is not an expert has its codes already."""
    contents = read_contents(engines.unguarded(source), trust_remote_code)
    if not (contents.format and contents.linears):
        raise QuantkitError(f"{source.name} is not quantized. Use `quantkit quantize` with --adapter-rank.")
    if contents.format.name == "gguf":
        raise QuantkitError("llama.cpp reads no PEFT adapter, so none is made for a GGUF file.")
    given = stream(contents.dense(calibration_dtype(device)), device, trust_remote_code)
    model = stream(read_contents(engines.unguarded(original), trust_remote_code).dense(), device, trust_remote_code)
    given.check_tensors()
    require_same_shapes(model, given)
    probed = probe(model)
    signs = rotation_signs(model, given, TABLE_TOLERANCES[ends_of(given)[0].source in contents.linears])
    if signs is not None:
        probed = probe(model := stream(rotated(model.in_float32(), probed, signs), device, trust_remote_code))

    stored = as_stored(given, probed, contents)
    notes = adapter_notes(stored, options.rank)
    plain = ([replace(group, absorber=None) for group in tree.groups if not group.experts] for tree in stored.trees)
    trees = [replace(tree, groups=tuple(groups)) for tree, groups in zip(stored.trees, plain, strict=True)]
    shapes = quantized_shapes(model, trees)
    grids = dict(zip(shapes, map(stored.grids.__getitem__, quantized_shapes(given, trees)), strict=True))
    declaration = replace(stored, model=model, trees=trees, grids=grids, shapes=shapes, tables=())
    recipe = Recipe(**options.model_dump(exclude={"rank"}), adapter_rank=options.rank, rotate=signs is not None)
    sample, more = calibration(recipe, model, trees)
    recipe = recipe.model_copy(update={"damping": damping(options.effort, trees, sample)})
    treatments = {key: Treatment("eora", grid) for key, grid in grids.items()}
    return Plan(
        declaration, contents.format, recipe, treatments, sample, notes + more, {}, {}, Tables(), probed, given=given
    )


def _check(
    plan: Plan, source: Checkpoint, original: Checkpoint, judge: Judge, folder: Path, _: dict[str, Any]
) -> dict[str, Any]:
    """Applying the adapter checks its tensors against the model."""
    assert plan.sample
    grids = read_contents(source, judge.trust_remote_code).grids.values()
    scores = judge.score(source, original, plan.sample, grids, adapter=folder)
    return {"tensors": len(list_shard(folder / lora.WEIGHTS))} | scores


def _run(plan: Plan, max_memory: float | None, progress: Progress, work: Work) -> dict[str, Any]:
    assert plan.given
    calibrated.run(plan, work, max_memory, progress)
    work.flush()
    dense = plan.given.checkpoint
    files = lora.write(work.result, work.tensors(states=True), plan.given, dense, dense.name)
    return {"files": files, "modules": work.modules()}
