"""`quantkit.quantize`: check, plan, loop, publish."""

import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from quantkit import __version__, engines, kernels
from quantkit.errors import QuantkitError, some
from quantkit.formats import declaration
from quantkit.grids import count_schemes
from quantkit.hardware import pick_device, working_on
from quantkit.loopers import calibrated, datafree
from quantkit.loopers.files import hashing
from quantkit.loopers.output import REPORT, check_output, check_space, publish
from quantkit.loopers.work import Work, only_cleanup_left, open_work
from quantkit.model.checkpoint import CONFIG, open_checkpoint, read_json
from quantkit.plan import Plan, make_plan
from quantkit.progress import Progress
from quantkit.recipe import DataOptions, build_recipe


def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    device: str | None = None,
    max_memory: float | None = None,
    force: bool = False,
    strict: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize `model` (a folder or a hub id) into the folder `output`, resuming unfinished work.

    `settings` are the recipe's keys, such as `method="gptq", bits=4`, and take precedence over `recipe`.
    Returns the run report, with the output's path under "output". Raises `QuantkitError` for bad input.
    """
    progress = progress or Progress()
    wanted, target = build_recipe(recipe, settings), pick_device(device, max_memory)
    source = open_checkpoint(model)
    started = time.perf_counter()
    default = f"{source.name.rpartition('/')[2]}-{wanted.scheme}-{wanted.method}"
    folder = Path(output or default).expanduser().resolve()
    check_output(folder, source.folder, force)

    progress.stage("Checking the model and the data", 0, 1)
    with working_on(target):
        with hashing([source.folder / CONFIG, *source.shards]) as hashes:
            plan = make_plan(source, wanted, target, trust_remote_code)
            check_space(folder, plan)
            summary = _summary(plan)
            # The data's name and hash stand for the options that chose it, so a moved file is the same job.
            fixed = {key: value for key, value in summary["recipe"].items() if key not in DataOptions.model_fields}
            data = {key: value for key, value in (summary["data"] or {}).items() if key != "dataset"}
            job = {"quantkit": {"version": __version__}, "recipe": fixed, "data": data, "source": hashes()}

        with open_work(folder, plan, job, restart=force) as work:
            if only_cleanup_left(folder):
                report = read_json(folder / REPORT)
            else:
                summary["resumed_layers"] = work.finished_layers()
                progress.planned(summary | {"output": str(folder)})
                outcome = _run(plan, work, max_memory, progress)
                if strict and outcome["fallbacks"]:
                    raise QuantkitError(
                        f"--strict: {some(outcome['fallbacks'])} needed a fallback. Add data or damping, "
                        "or run again without --strict to accept the finished work."
                    )
                check_output(folder, source.folder, force)
                report = publish(folder, plan, work, summary | {"seconds": time.perf_counter() - started} | outcome)
            work.remove()
    return report | {"output": str(folder)}


def _summary(plan: Plan) -> dict[str, Any]:
    """The part of the report that is known beforehand."""
    model, data = plan.model, plan.sample.describe() if plan.sample else None
    recipe = plan.recipe.model_dump(
        mode="json", exclude_none=True, exclude=None if data else set(DataOptions.model_fields)
    )
    if data and "dataset" in recipe:
        recipe["dataset"] = data["dataset"]
    return {
        "model": model.checkpoint.name,
        "model_type": model.module.config.model_type,
        "layers": len(plan.trees),
        "linears": len(plan.shapes),
        "recipe": recipe,
        "methods": sorted({treatment.method for treatment in plan.treatments.values()}),
        "schemes": count_schemes(treatment.grid for treatment in plan.treatments.values()),
        "data": data,
        **plan.sizes,
        "unquantized": declaration.unquantized(model, plan.trees),
        "engines": engines.describe(plan.verdicts),
        "loader": model.loader,
        "notes": plan.notes,
        "device": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu",
        "kernels": kernels.on(model.device).NAME,
        "activation_dtype": str(model.dtype).removeprefix("torch."),
        "versions": {"quantkit": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    }


def _run(plan: Plan, work: Work, max_memory: float | None, progress: Progress) -> dict[str, Any]:
    work.carry_over()
    if plan.sample:
        calibrated.run(plan, work, plan.sample.rows, max_memory, progress)
    else:
        datafree.run(plan, work, progress)
    work.flush(everything=True)
    progress.stage("Quantizing", len(plan.trees), len(plan.trees))
    modules = [module for step in sorted(work.records) for module in work.records[step]["modules"]]
    fallbacks = {module["name"]: module["fallback"] for module in modules if module["fallback"]}
    experts = {module["name"].rpartition(".")[0]: module["tokens"] for module in modules if "tokens" in module}
    return {
        "batch_tokens": work.split.batch_tokens,
        "fallbacks": fallbacks,
        "tokens_per_expert": experts,
        "modules": modules,
    }
