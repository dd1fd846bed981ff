"""Whether each engine reads a quantized table of tokens or head."""

from collections.abc import Iterator
from dataclasses import replace

from quantkit.engines.verdict import Verdict
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.formats.table import Table
from quantkit.model import compat
from quantkit.model.exceptions import table_results

_USUAL = "compressed-tensors"
_MOVE = "; `convert` or `quantize` with --format compressed-tensors first"
_ONLY_HEADS = "it reads no quantized table, only a head; use --part output"


def amended(engine: str, verdict: Verdict, declaration: Declaration, format: Format) -> Verdict:
    """The verdict on the layers, made one on the whole model.

    Whether a loader raises on a table that it cannot place depends on the model's class, so it is always stopped.
    """
    kind = declaration.model.module.config.model_type
    for table in declaration.tables:
        words = "tied table" if table.tied else table.ends[0].words
        tried = table_results()[engine].get(f"{format.name.removesuffix('-v2')} {words}", {})
        reasons = [*_CHECKS[engine](table, declaration, format)] if table.native else [_foreign(engine, table)]
        if kind in tried.get("fails", ()):
            reasons.insert(0, f"it does not read a quantized {words} of this architecture")
        if reasons:
            reason = verdict.reason if verdict.loads is False else reasons[0]  # no other table would help
            return replace(verdict, loads=False, reason=reason, tensor_parallel=[], for_tables=True)
        if verdict.loads and engine != "transformers" and kind not in tried.get("loads", ()):
            verdict = replace(verdict, loads=None)
    return verdict


def _foreign(engine: str, table: Table) -> str:
    if engine == "sglang" and table.serves("input"):
        return _ONLY_HEADS
    return f"this format has no form for such a {table.ends[0].words}{_MOVE}"


def _transformers(table: Table, declaration: Declaration, format: Format) -> Iterator[str]:
    if format.name != _USUAL and (format.name, table.serves("input"), table.tied) != ("fp8", True, False):
        yield f"it reads no quantized {table.ends[0].words} in this format{_MOVE}"
    if (table.serves("input") and table.codec.codes != "weight") or table.tied != table.lends:
        yield "it reads a table only in 8 bits or FP8, a byte for each code; requantize so, with --engine transformers"
    if table.codec.codes != "weight" and not compat.loads_packed(declaration.model.build()[0], [table.ends[0].path]):
        yield "this architecture's code reaches for a weight that a packed head does not have"


def _head(table: Table, format: Format) -> Iterator[str]:
    if table.codec.codes == "qweight" and table.shape[0] % 64:
        yield f"in this format it needs a vocabulary that 64 divides{_MOVE}"


def _vllm(table: Table, declaration: Declaration, format: Format) -> Iterator[str]:
    grid = table.codec.grid
    if not table.serves("input"):
        yield from _head(table, format)
    elif format.name != _USUAL:
        yield f"it reads no quantized table in this format{_MOVE}, or use --part output"
    elif not (grid.is_weight_only_int and grid.symmetric and grid.block_rows == 1) or 32 % grid.bits:
        yield "it takes a table only in 2, 4 or 8 bits"
    elif table.shape[1] * grid.bits % 32:
        yield "the rows of the table do not fill whole words"
    elif table.tied:
        yield "it needs a quantized table untied; requantize with --engine vllm"
    elif table.codec.codes == "weight":
        yield "it needs a quantized table packed; requantize with --engine vllm"


def _sglang(table: Table, declaration: Declaration, format: Format) -> Iterator[str]:
    yield from [_ONLY_HEADS] if table.serves("input") else _head(table, format)


_CHECKS = {"transformers": _transformers, "vllm": _vllm, "sglang": _sglang}
