"""The output folder: whether it may be written, what goes in beside the shards, and putting it in place."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.loopers.files import sync, write_json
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
    named in the config and in the recipe.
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


def publish(
    output: Path,
    source: Checkpoint,
    side_files: list[Path],
    configs: dict[str, Any],
    work: Work,
    report: dict[str, Any],
) -> dict[str, Any]:
    """Complete the folder and rename it into place. Gives the report as saved."""
    result = work.result
    weights = [result / name for name in report.get("files", ())]
    for path in side_files:
        _copy(source.folder / path, result / path)
    if work.shards == result:
        sizes = {name: size for record in work.records.values() for name, size in record["tensors"].items()}
        places = {name: work.shard(step).name for step, record in work.records.items() for name in record["tensors"]}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": dict(sorted(places.items()))}
        write_json(result / INDEX, index)
        weights += [*map(work.shard, sorted(work.records)), result / INDEX]
    files = {*map(str, side_files), *(str(path.relative_to(result)) for path in weights), REPORT, *configs}
    if "recipe" in report:
        (result / RECIPE).write_text(as_yaml(report["recipe"]), encoding="utf-8")
        files.add(RECIPE)
    report = report | {"files": sorted(files)}

    replacing = (output / REPORT).is_file()
    # A shard has its full size from the start, so after a power cut it could load with zeros for weights.
    if work.durable or replacing:
        for path in weights:
            sync(path)
    if replacing:  # what the user has added to the old result stays
        ours = {*files, *QUANTIZATION_FILES, *read_json(output / REPORT).get("files", ())}
        for path in files_in(output):
            if str(path) not in ours and not path.match("model*.safetensors"):
                _copy(output / path, result / path)
    write_json(result / REPORT, report)
    for name in sorted(configs, key=CONFIG.__eq__):  # with that one it is a model
        write_json(result / name, configs[name])
    sync(result)
    if replacing:
        shutil.rmtree(work.folder / "replaced", ignore_errors=True)
        output.rename(work.folder / "replaced")
    result.rename(output)  # fails rather than replace a folder that holds anything
    sync(output.parent)
    return report


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    sync(shutil.copyfile(source, target))
