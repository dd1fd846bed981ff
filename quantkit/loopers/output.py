"""The output folder: whether it may be written, what goes in beside the shards, and putting it in place."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError, some
from quantkit.loopers.card import CARD, with_section
from quantkit.loopers.files import hashed, sync, write_json
from quantkit.loopers.work import Work, only_cleanup_left, work_folder
from quantkit.model.checkpoint import CONFIG, INDEX, QUANTIZATION_FILES, Checkpoint, files_in, read_json
from quantkit.recipe import as_yaml

REPORT = "quantkit-report.json"
RECIPE = "quantkit-recipe.yaml"


def check_output(output: Path, source: Path, force: bool) -> None:
    if output.is_relative_to(source):
        raise QuantkitError(f"The output {output} is the source folder or lies inside it. Choose another with -o.")
    if source.is_relative_to(output) or source.is_relative_to(work_folder(output)):
        raise QuantkitError(f"The source lies inside the output {output}. Choose another output with -o.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        if not (output / REPORT).is_file():
            raise QuantkitError(
                f"{output} already exists and quantkit did not write it, so even --force will not replace it. "
                "Choose another output with -o."
            )
        if not force and not only_cleanup_left(output):
            raise QuantkitError(f"{output} already exists. Add --force to replace it, or choose another with -o.")
    if os.path.ismount(output):
        raise QuantkitError(f"{output} is a mount point, which cannot be put in place whole. Name a folder inside it.")
    parent = _existing_parent(output)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise QuantkitError(f"{parent} is not a folder that you can write to. Choose another output with -o.")


def _existing_parent(output: Path) -> Path:
    return next(parent for parent in output.parents if parent.exists())


def side_bytes(source: Checkpoint, paths: list[Path]) -> int:
    return sum((source.folder / path).stat().st_size for path in paths)


def most_bytes_beside_tensors(source: Checkpoint, tensors: list[str], linears: list[str], known: Any) -> int:
    """A bound for any mix of widths. `known` is what the configs and the report hold for one width.

    A tensor is named in its shard's header and in the index. A Linear has a row in the report, and may come to be
    named in the config, the recipe and the card.
    """
    names = sum(2 * len(name) + 160 for name in tensors) + sum(8 * len(name) + 600 for name in linears)
    return side_bytes(source, source.other_files()[0]) + names + len(json.dumps(known, indent=2)) + 32_000


def check_space(output: Path, needed: int) -> None:
    folder = work_folder(output)
    needed -= sum((folder / path).stat().st_size for path in files_in(folder))
    if (free := shutil.disk_usage(_existing_parent(output)).free) < needed:
        raise QuantkitError(
            f"There is too little disk space for {output}: the run needs {needed / 1e6:,.1f} MB "
            f"and {free / 1e6:,.1f} MB is free. Free some, or choose another output with -o."
        )


def assemble(
    source: Checkpoint, side_files: list[Path], configs: dict[str, Any], work: Work, made: list[str]
) -> set[str]:
    """Make the work's result a whole model, given the files that the job has `made` itself. Gives all files' names."""
    result, weights = work.result, set(made)
    if damaged := work.damaged():
        raise QuantkitError(f"{some(damaged)} changed on disk during the run. Run the same command to make it again.")
    if work.shards == result:
        sizes = {name: size for record in work.records.values() for name, size in record["tensors"].items()}
        places = {name: work.shard(step).name for step, record in work.records.items() for name in record["tensors"]}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": dict(sorted(places.items()))}
        write_json(result / INDEX, index)
        weights |= {*(work.shard(step).name for step in work.records), INDEX}
    for path in (path for path in files_in(result) if str(path) not in weights):  # left by a stopped run
        (result / path).unlink()
    for path in side_files:
        _copy(source.folder / path, result / path)
    for name in sorted(configs, key=CONFIG.__eq__):  # with that one it is a model
        write_json(result / name, configs[name])
    return {*map(str, side_files), *weights, *configs}


def publish(output: Path, work: Work, files: set[str], report: dict[str, Any]) -> dict[str, Any]:
    """Add what describes the assembled result, and rename it into place. Gives the report as saved."""
    result, replacing = work.result, (output / REPORT).is_file()
    described = {CARD, REPORT, *[RECIPE] * ("recipe" in report)}
    report = report | {"files": sorted(files | described)}
    if replacing:  # what the user has added to the old result stays, and so does their card if the source has none
        ours = {*report["files"], *QUANTIZATION_FILES, *read_json(output / REPORT).get("files", ())} - ({CARD} - files)
        for path in files_in(output):
            if str(path) not in ours and not path.match("model*.safetensors"):
                _copy(output / path, result / path)
    card = result / CARD
    card.write_bytes(with_section(card.read_bytes() if card.exists() else b"", report))
    if "recipe" in report:
        (result / RECIPE).write_text(as_yaml(report["recipe"]), encoding="utf-8")
    write_json(result / REPORT, report)
    # A shard has its full size from the start, so after a power cut it could load with zeros for weights.
    for name in report["files"] if work.durable or replacing else described:
        sync(result / name)
    sync(result)
    work.remember(published=hashed(result, [result / REPORT]))
    if replacing:
        shutil.rmtree(work.replaced, ignore_errors=True)
        output.rename(work.replaced)
    result.rename(output)  # fails rather than replace a folder that holds anything
    sync(output.parent)
    return report


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    sync(shutil.copyfile(source, target))
