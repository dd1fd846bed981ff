"""Which of transformers, vLLM and SGLang will load a result, and keeping them from loading it wrongly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from quantkit.errors import ENGINES, QuantkitError
from quantkit.formats.compressed_tensors import ENGINE_GROUPS
from quantkit.grids import IntGrid
from quantkit.model import compat
from quantkit.model.exceptions import loader_results
from quantkit.model.shards import Joined
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup, LayerTree

SPLITS = (1, 2, 4, 8)
# transformers reads the file that this key of the config names, and the engines ignore the key.
STOP_TRANSFORMERS = {"transformers_weights": "transformers-would-load-these-experts-wrongly.safetensors"}
STOP_ENGINES = "NotForEngines"  # after the name of the architecture, which transformers' Auto classes do not read


@dataclass(frozen=True)
class Verdict:
    loads: bool | None  # None: its loader has not been tried with this architecture
    reason: str | None = None  # why not, or why not on more GPUs
    tensor_parallel: list[int] = field(default_factory=list)
    silent: bool = False  # it would load the result wrongly, without an error


@dataclass(frozen=True)
class _Matrix:
    """What an engine multiplies by: some Linears joined into one, or one projection of all experts."""

    name: str
    group: InputGroup
    grid: IntGrid
    split_columns: bool  # over GPUs; the others are split by rows


def verdicts(model: StreamedModel, trees: list[LayerTree], grids: dict[str, IntGrid]) -> dict[str, Verdict]:
    """`trees` holds only what is quantized, and `grids` its grids by name on disk."""
    matrices = {}
    for index, tree in enumerate(trees):
        for group in tree.every_group:
            grid, reads_norm = (
                grids[model.parts(index, group.first)[0].key],
                group.absorber and group.absorber.kind != "rows",
            )
            writes = len(group.linears) == 1 and group.rows == model.width and not (reads_norm or group.second)
            matrices[group.first, group.rows, group.columns, grid] = _Matrix(group.first, group, grid, writes)
    engines = {"vllm": _vllm_objections, "sglang": _sglang_objections}
    return {"transformers": _transformers(model, trees, grids)} | {
        name: _engine(name, objections, model, list(matrices.values())) for name, objections in engines.items()
    }


def _transformers(model: StreamedModel, trees: list[LayerTree], grids: dict[str, IntGrid]) -> Verdict:
    groups = [(index, group) for index, tree in enumerate(trees) for group in tree.groups]
    experts = {
        model.path(index, group.inlet): grids[model.parts(index, group.first)[0].key]
        for index, group in groups
        if group.experts
    }
    if experts.keys() & set(model.names.unread_experts):
        return Verdict(False, "it reads this architecture's experts only fused and unquantized", silent=True)
    fused = {path for path, block in model.experts.items() if not block.layout.unfused_on_load}
    skipped = (model.names.entries[f"{path}.down_proj.weight"] for path in fused - experts.keys())
    schemes = {experts[path] for path in fused & experts.keys()}
    if len(schemes) > 1 or any(isinstance(entry, Joined) for entry in skipped):
        return Verdict(False, "it takes one scheme for the experts of all layers, and skips none", silent=True)
    if any(not grid.symmetric for grid in schemes):
        return Verdict(False, "it cannot decode asymmetric experts")
    linears = [model.path(index, name) for index, group in groups if not group.experts for name in group.linears]
    if model.names.conversion_breaks(linears):
        return Verdict(False, "this release fails on the tensors that it rearranges, once any others are quantized")
    if model.text is not model.module or not compat.loads_packed(model.build()[0], linears):
        return Verdict(False, "this architecture's code reaches for weights that packed Linears do not have")
    return Verdict(True)


def _engine(
    name: str, objections: Callable[..., Iterator[str]], model: StreamedModel, matrices: list[_Matrix]
) -> Verdict:
    results, kind = loader_results()[name], model.module.config.model_type
    release = f"{ENGINES[name]} {results['version']}"
    for outcome, reason in (
        ("wrong", f"the loader of {release} leaves weights of this architecture unfilled once they are quantized"),
        ("raises", f"the loader of {release} fails on this architecture once it is quantized"),
        ("lacks", f"{release} does not have this architecture"),
    ):
        if kind in results[outcome]:
            return Verdict(False, reason, silent=outcome == "wrong")

    def objection(gpus: int, group_size: int | None = None) -> str | None:
        trial = [replace(m, grid=replace(m.grid, group_size=group_size)) for m in matrices] if group_size else matrices
        found = (
            reason
            for matrix in trial
            for check in (objections, _split_objections)
            for reason in check(model, matrix, gpus)
        )
        return next(found, None)

    reasons = {gpus: objection(gpus) for gpus in SPLITS}
    sizes = [gpus for gpus in SPLITS if reasons[gpus] is None]
    gpus = next((gpus for gpus in SPLITS if reasons[gpus]), 1)
    if why := reasons[gpus]:
        fix = next((size for size in ENGINE_GROUPS if not objection(gpus, size)), None)
        why = f"on {gpus} GPUs, " * (gpus > 1) + why + f"; groups of {fix} would do" * bool(fix)
    return Verdict(bool(sizes) and (kind in results["loads"] or None), why, sizes)


def _split_objections(model: StreamedModel, matrix: _Matrix, gpus: int) -> Iterator[str]:
    """Both engines give each GPU whole heads and whole groups."""
    heads, shared = model.size("num_attention_heads"), model.size("num_key_value_heads")
    if heads % gpus or (shared % gpus and gpus % shared):
        yield "the attention heads do not divide evenly"
    size, columns = matrix.grid.group_size, matrix.group.columns
    if size not in (None, *ENGINE_GROUPS):
        yield f"its kernels take groups of 32, 64 or 128, not {size}"
    if columns % ((size or 1) * (gpus if matrix.split_columns else 1)):
        yield f"the {columns} inputs of {matrix.name} do not split into whole groups"


def _vllm_objections(model: StreamedModel, matrix: _Matrix, gpus: int) -> Iterator[str]:
    if matrix.group.experts and matrix.grid.group_size is None and model.width % 128:
        yield "its kernel for experts with a scale for each channel needs a width that 128 divides"


def _sglang_objections(model: StreamedModel, matrix: _Matrix, gpus: int) -> Iterator[str]:
    if matrix.grid.bits not in ((4, 8) if matrix.grid.symmetric else (4,)):
        yield "it takes 4 bits, or 8 bits if symmetric"
    if matrix.group.experts and not all(block.layout.gated for block in model.experts.values()):
        yield "its kernel takes only experts with a gate"
    rows, columns = matrix.group.rows, matrix.group.columns
    rows, columns = (rows, columns // gpus) if matrix.split_columns else (rows // gpus, columns)
    if columns % 64 or (columns % 128 and -(-rows // 64) % 2):
        yield f"its kernel has no tiles for the {rows} x {columns} of {matrix.name}"


def safeguards(config: dict[str, Any], found: dict[str, Verdict], engine: str | None) -> dict[str, Any]:
    """Changes to the config that turn each silent failure into an error. Where none can, the user must choose."""
    if engine and found[engine].loads is False:
        raise QuantkitError(f"{ENGINES[engine]} would not load the result: {found[engine].reason}.")
    changes: dict[str, Any] = dict(STOP_TRANSFORMERS) if found["transformers"].silent else {}
    servers = {name: verdict for name, verdict in found.items() if name != "transformers"}
    if wrong := [name for name, verdict in servers.items() if verdict.silent]:
        usable = [name for name, verdict in servers.items() if verdict.loads is not False]
        if not usable or engine == "transformers":
            changes["architectures"] = [name + STOP_ENGINES for name in config.get("architectures") or [""]]
        elif not engine:
            raise QuantkitError(
                f"{ENGINES[wrong[0]]} would load the result wrongly, without an error: {found[wrong[0]].reason}. "
                f"If it is meant for {ENGINES[usable[0]]}, add --engine {usable[0]}."
            )
    return changes


def describe(found: dict[str, Verdict]) -> dict[str, dict[str, Any]]:
    return {name: {key: value for key, value in vars(each).items() if key != "silent"} for name, each in found.items()}
