"""What the GPU kernels of vLLM and SGLang take. Each function yields the reasons why a matrix would not do."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.grids import Grid
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import InputGroup
from quantkit.schemes import ENGINE_GROUPS, settings

# The schemes, with their activations, in which both run experts. Integers with 16-bit inputs always do.
_EXPERTS = {
    ("fp8", "dynamic"), ("fp8-tensor", "static"), ("fp8-block", "dynamic"), ("mxfp4", "none"), ("mxfp4", "dynamic"),
    ("nvfp4", "none"), ("nvfp4", "static"),
}  # fmt: skip
_MXFP8 = {("mxfp8", "dynamic"), ("mxfp8", "none")}


@dataclass(frozen=True)
class Matrix:
    """What an engine multiplies by: some Linears joined into one, or one projection of all experts."""

    group: InputGroup
    grid: Grid
    split_columns: bool  # over GPUs; the others are split by rows
    model: StreamedModel
    format: str

    @property
    def scheme(self) -> tuple[str, str]:
        return settings(self.grid)["scheme"], settings(self.grid)["activations"]

    def no_kernel(self) -> str:
        return "it has no kernel for {}{} with activations {}".format(
            "experts in " * bool(self.group.experts), *self.scheme
        )


def _both(matrix: Matrix, gpus: int, more_experts: set[tuple[str, str]]) -> Iterator[str]:
    """Each GPU gets whole heads, whole groups and whole blocks."""
    grid, group, model = matrix.grid, matrix.group, matrix.model
    if matrix.format.startswith("gptq") and not (grid.symmetric and grid.bits in (4, 8)):
        yield "in this format it takes only symmetric 4 or 8 bits"
    in_format = {"fp8": {("fp8-tensor", "dynamic"), *_MXFP8}, "modelopt": _MXFP8}.get(matrix.format, more_experts)
    if group.experts and not matrix.grid.is_weight_only_int and matrix.scheme not in _EXPERTS | in_format:
        yield matrix.no_kernel()
    heads, shared = model.size("num_attention_heads"), model.size("num_key_value_heads")
    if heads % gpus or (shared % gpus and gpus % shared):
        yield "the attention heads do not divide evenly"
    if not grid.floating and grid.group_size not in (None, *ENGINE_GROUPS):
        yield f"its kernels take groups of 32, 64 or 128, not {grid.group_size}"
    if group.columns % ((grid.group_size or 1) * (gpus if matrix.split_columns else 1)):
        yield f"the {group.columns} inputs of {group.first} do not split into whole groups"
    if (height := grid.block_rows or 1) > 1 and not matrix.split_columns:
        parts = [group.rows // 2] * 2 if group.second else [*group.linears.values()]
        if any(rows % (height * gpus) for rows in (parts if gpus > 1 else parts[:-1])):
            yield f"the outputs of {group.first} and those joined with it are not whole blocks of {height}"


def vllm(matrix: Matrix, gpus: int) -> Iterator[str]:
    if matrix.grid.shuffled:
        yield "it takes no shuffled groups"
    if (
        matrix.group.experts
        and matrix.grid.is_weight_only_int
        and not matrix.grid.group_size
        and matrix.model.width % 128
    ):
        yield "its kernel for experts with a scale for each channel needs a width that 128 divides"
    yield from _both(matrix, gpus, {("w8a8", "dynamic"), *_MXFP8})


def sglang(matrix: Matrix, gpus: int) -> Iterator[str]:
    grid = matrix.grid
    if matrix.format == "modelopt" and matrix.scheme[0] in ("fp8", "fp8-block"):
        yield f"it does not read {matrix.scheme[0]} in this format"
    packed_with_inputs = grid.inputs and not grid.floating and (grid.bits < 8 or grid.group_size)
    if packed_with_inputs or matrix.scheme in (("fp8-block", "none"), ("mxfp8", "none")):
        yield matrix.no_kernel()
    if matrix.grid.is_weight_only_int:
        yield from _marlin(matrix, gpus)
    yield from _both(matrix, gpus, set())


def _marlin(matrix: Matrix, gpus: int) -> Iterator[str]:
    """As SGLang has it."""
    grid, group = matrix.grid, matrix.group
    if grid.bits not in ((4, 8) if grid.symmetric else (4,)):
        yield "it takes 4 bits, or 8 bits if symmetric"
    if group.experts and not all(block.layout.gated for block in matrix.model.experts.values()):
        yield "its kernel takes only experts with a gate"
    rows, columns = (group.rows, group.columns // gpus) if matrix.split_columns else (group.rows // gpus, group.columns)
    if columns % 64 or (columns % 128 and -(-rows // 64) % 2):
        yield f"its kernel has no tiles for the {rows} x {columns} of {group.first}"


OBJECTIONS = {"vllm": vllm, "sglang": sglang}
