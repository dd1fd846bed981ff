"""Whether vLLM and SGLang load a result, and on how many GPUs."""

from dataclasses import replace

from quantkit.engines.limits import OBJECTIONS, Matrix
from quantkit.engines.verdict import Verdict
from quantkit.errors import ENGINES
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.formats.fp8 import Fp8
from quantkit.model.exceptions import loader_results
from quantkit.model.tree import InputGroup, with_seconds
from quantkit.schemes import ENGINE_GROUPS

SPLITS = (1, 2, 4, 8)


def verdicts(declaration: Declaration, format: Format) -> dict[str, Verdict]:
    model, found = declaration.model, {}
    for index, group in declaration.groups:
        for each in with_seconds([group]):
            grid, reads_norm = declaration.grid_of(index, each), each.absorber and each.absorber.kind != "rows"
            writes = len(each.linears) == 1 and each.rows == model.width and not (reads_norm or each.second)
            found[each.first, each.rows, each.columns, grid] = Matrix(each, grid, writes, model, format.name)
    matrices, kind = [*found.values()], model.module.config.model_type
    heads = [
        Matrix(InputGroup(table.shape[1], {table.key: table.shape[0]}), table.codec.grid, False, model, format.name)
        for table in declaration.tables
        if table.native and not table.serves("input")
    ]
    apart = _apart(declaration)
    return {
        engine: _of_format(engine, format, matrices) or _verdict(engine, kind, format, matrices + heads, apart)
        for engine in OBJECTIONS
    }


def _apart(declaration: Declaration) -> str | None:
    """Their loaders stop at the part whose shape does not fit the joined Linear."""
    for index, tree in enumerate(declaration.trees):
        for names in tree.joined:
            grids = (declaration.grids.get(declaration.model.parts(index, name)[0].key) for name in names)
            if len({(grid.bits, grid.group_size) for grid in grids if grid}) > 1:
                return f"it joins {', '.join(names)}, whose widths differ in layer {index}"
    return None


def _of_format(engine: str, format: Format, matrices: list[Matrix]) -> Verdict | None:
    """Where it would look for other tensors than the stored ones, and might not say so."""
    for matrix in matrices:
        if isinstance(format, Fp8) and not format.suits(engine, matrix.grid):
            return Verdict(False, f"the scales are named for another engine; add --engine {engine}", silent=True)
        if format.name == "modelopt" and matrix.group.experts and matrix.scheme[0] in ("fp8", "fp8-block"):
            return Verdict(False, "in this format its FP8 experts have one scale for each tensor", silent=True)
        if engine == "sglang" and (format.name, matrix.scheme[0]) == ("modelopt", "mxfp8"):
            return Verdict(False, "it looks for the scales of mxfp8 under another name", silent=True)
        if (
            engine == "sglang"
            and matrix.group.experts
            and (format.name, matrix.scheme[0]) == ("compressed-tensors", "mxfp4")
        ):
            return Verdict(False, "it looks for the codes of mxfp4 experts under another name", silent=True)
    return None


def _verdict(engine: str, kind: str, format: Format, matrices: list[Matrix], apart: str | None) -> Verdict:
    tried = loader_results()[engine]
    # Of the fp8 format, blocks have been tried. Its other scales have other names.
    untried = format.name == "fp8" and any(matrix.grid.block_rows is None for matrix in matrices)
    results = {} if untried else tried.get(format.name.removesuffix("-v2"), {})
    release = f"{ENGINES[engine]} {tried['version']}"
    if kind in tried["lacks"]:
        return Verdict(False, f"{release} does not have this architecture")
    for outcome, harm in (
        ("wrong", "leaves weights of this architecture unfilled"),
        ("raises", "fails on this architecture"),
    ):
        if kind in results.get(outcome, ()):
            return Verdict(False, f"the loader of {release} {harm} in this format", silent=outcome == "wrong")
    if apart:
        return Verdict(False, apart)

    def objection(gpus: int, size: int | None = None) -> str | None:
        trial = (
            replace(m, grid=replace(m.grid, group_size=size)) if size and not m.grid.floating else m for m in matrices
        )
        return next((reason for matrix in trial for reason in OBJECTIONS[engine](matrix, gpus)), None)

    reasons = {gpus: objection(gpus) for gpus in SPLITS}
    sizes = [gpus for gpus in SPLITS if reasons[gpus] is None]
    gpus = next((gpus for gpus in SPLITS if reasons[gpus]), 1)
    if why := reasons[gpus]:
        fix = next((size for size in ENGINE_GROUPS if not objection(gpus, size)), None)
        why = f"on {gpus} GPUs, " * (gpus > 1) + why + f"; groups of {fix} would do" * bool(fix)
    return Verdict(bool(sizes) and (kind in results.get("loads", ()) or None), why, sizes)
