"""Whether vLLM and SGLang load a result, and on how many GPUs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from quantkit.engines.verdict import Verdict
from quantkit.errors import ENGINES
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.formats.fp8 import Fp8
from quantkit.grids import Grid
from quantkit.model.exceptions import loader_results
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup
from quantkit.schemes import ENGINE_GROUPS, name_of, settings

SPLITS = (1, 2, 4, 8)
# The schemes and activations that each has kernels for on a GPU, for experts. Integers with 16-bit inputs aside.
_FLOAT_EXPERTS = (
    "fp8 dynamic",
    "fp8-tensor static",
    "fp8-block dynamic",
    "mxfp4 none",
    "mxfp4 dynamic",
    "nvfp4 none",
    "nvfp4 static",
)
_EXPERTS = {
    "vllm": (*_FLOAT_EXPERTS, "w8a8 dynamic", "mxfp8 dynamic", "mxfp8 none"),
    "sglang": _FLOAT_EXPERTS,
}


@dataclass(frozen=True)
class _Matrix:
    """What an engine multiplies by: some Linears joined into one, or one projection of all experts."""

    group: InputGroup
    grid: Grid
    split_columns: bool  # over GPUs; the others are split by rows
    model: StreamedModel
    format: Format

    @property
    def scheme(self) -> str:
        return "{scheme} {activations}".format(**settings(self.grid))


def verdicts(declaration: Declaration, format: Format) -> dict[str, Verdict]:
    model, matrices = declaration.model, {}
    for index, group in declaration.groups:
        for each in filter(None, (group, group.second)):
            grid, reads_norm = declaration.grid_of(index, each), each.absorber and each.absorber.kind != "rows"
            writes = len(each.linears) == 1 and each.rows == model.width and not (reads_norm or each.second)
            matrices[each.first, each.rows, each.columns, grid] = _Matrix(each, grid, writes, model, format)
    checks = {"vllm": _vllm_objections, "sglang": _sglang_objections}
    return {name: _verdict(name, check, model, format, [*matrices.values()]) for name, check in checks.items()}


def _verdict(
    engine: str,
    own: Callable[[_Matrix, int], Iterator[str]],
    model: StreamedModel,
    format: Format,
    matrices: list[_Matrix],
) -> Verdict:
    tried, kind = loader_results()[engine], model.module.config.model_type
    release, results = f"{ENGINES[engine]} {tried['version']}", tried.get(format.name.removesuffix("-v2"), {})
    if kind in tried["lacks"]:
        return Verdict(False, f"{release} does not have this architecture")
    if kind in results.get("wrong", ()):
        return Verdict(
            False, f"the loader of {release} leaves weights of this architecture unfilled in this format", silent=True
        )
    if kind in results.get("raises", ()):
        return Verdict(False, f"the loader of {release} fails on this architecture in this format")
    if any(format.codec(m.grid).scale in Fp8.other_scales(m.grid, engine) for m in matrices if format.name == "fp8"):
        return Verdict(False, f"the scales are named for another engine; add --engine {engine}")

    def objection(gpus: int, group_size: int | None = None) -> str | None:
        trial = [
            replace(m, grid=replace(m.grid, group_size=group_size)) if group_size and not m.grid.floating else m
            for m in matrices
        ]
        return next(
            (why for m in trial for found in (own(m, gpus), _objections(engine, m, gpus)) for why in found), None
        )

    reasons = {gpus: objection(gpus) for gpus in SPLITS}
    sizes = [gpus for gpus in SPLITS if reasons[gpus] is None]
    gpus = next((gpus for gpus in SPLITS if reasons[gpus]), 1)
    if why := reasons[gpus]:
        fix = next((size for size in ENGINE_GROUPS if not objection(gpus, size)), None)
        why = f"on {gpus} GPUs, " * (gpus > 1) + why + f"; groups of {fix} would do" * bool(fix)
    return Verdict(bool(sizes) and (kind in results.get("loads", ()) or None), why, sizes)


def _objections(engine: str, matrix: _Matrix, gpus: int) -> Iterator[str]:
    """Those that both engines have. They give each GPU whole heads, whole groups and whole blocks."""
    grid, group, model = matrix.grid, matrix.group, matrix.model
    if matrix.format.name.startswith("gptq") and not (grid.symmetric and grid.bits in (4, 8)):
        yield "in this format it takes only symmetric 4 or 8 bits"
    if group.experts and (grid.floating or grid.inputs):
        scheme = (
            matrix.scheme.replace("tensor dynamic", "tensor static") if matrix.format.name == "fp8" else matrix.scheme
        )
        if scheme not in _EXPERTS[engine] or (
            matrix.format.name == "modelopt" and scheme.startswith(("fp8 ", "fp8-block"))
        ):
            yield "it has no kernel for experts in {scheme} with activations {activations}".format(**settings(grid))
    heads, shared = model.size("num_attention_heads"), model.size("num_key_value_heads")
    if heads % gpus or (shared % gpus and gpus % shared):
        yield "the attention heads do not divide evenly"
    if not grid.floating and grid.group_size not in (None, *ENGINE_GROUPS):
        yield f"its kernels take groups of 32, 64 or 128, not {grid.group_size}"
    if (grid.inputs or grid.block_rows == 1 or gpus > 1) and group.columns % (
        (grid.group_size or 1) * (gpus if matrix.split_columns else 1)
    ):
        yield f"the {group.columns} inputs of {group.first} do not split into whole groups"
    if (height := grid.block_rows or 1) > 1 and not matrix.split_columns:
        parts = [group.rows // 2] * 2 if group.second else [*group.linears.values()]
        if any(rows % (height * gpus) for rows in parts[: None if gpus > 1 else -1]):
            yield f"the outputs of {group.first} and those joined with it are not whole blocks of {height}"


def _vllm_objections(matrix: _Matrix, gpus: int) -> Iterator[str]:
    grid = matrix.grid
    if grid.shuffled:
        yield "it takes no shuffled groups"
    if matrix.group.experts and not (grid.floating or grid.inputs or grid.group_size) and matrix.model.width % 128:
        yield "its kernel for experts with a scale for each channel needs a width that 128 divides"


def _sglang_objections(matrix: _Matrix, gpus: int) -> Iterator[str]:
    grid, group = matrix.grid, matrix.group
    if matrix.format.name == "modelopt" and name_of(grid) in ("fp8", "fp8-block"):
        yield f"it does not read {name_of(grid)} in this format"
    if matrix.scheme in ("fp8-block none", "mxfp8 none") or (
        grid.inputs and not grid.floating and (grid.bits < 8 or grid.group_size)
    ):
        yield "it has no kernel for {scheme} with activations {activations}".format(**settings(grid))
    if grid.floating or grid.inputs:
        return
    if grid.bits not in ((4, 8) if grid.symmetric else (4,)):
        yield "it takes 4 bits, or 8 bits if symmetric"
    if group.experts and not all(block.layout.gated for block in matrix.model.experts.values()):
        yield "its kernel takes only experts with a gate"
    rows, columns = (group.rows, group.columns // gpus) if matrix.split_columns else (group.rows // gpus, group.columns)
    if columns % 64 or (columns % 128 and -(-rows // 64) % 2):
        yield f"its kernel has no tiles for the {rows} x {columns} of {group.first}"
