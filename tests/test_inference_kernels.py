"""The inference kernels against their twins: on the GPU where there is one, else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from test_kernels import DEVICE, moved, seeded  # noqa: F401

from quantkit.grids import Grid
from quantkit.kernels.inference import attention, cpu, gpu, inputs, twins
from quantkit.kernels.inference.matrix import Layout, Matrix, pack
from quantkit.processors.inputs import rounded, static_scale
from quantkit.processors.rtn import rtn
from quantkit.runtime.packed import Packed
from quantkit.schemes import SCHEMES, named

ON_GPU = DEVICE == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot multiply bfloat16
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5}
# A grid, and rows and columns that are whole tiles in few of the cases.
CASES = {
    "int2": (Grid(2, 32, False), 70, 160),
    "int3": (Grid(3, 64, True, True), 36, 320),
    "int4": (Grid(4, 128, True, True), 128, 768),
    "int4 with zeros": (Grid(4, 256, False, dtype=torch.float16), 68, 512),
    "int4 per channel": (Grid(4, None, False), 33, 203),
    "int5": (Grid(5, 24, dtype=torch.float32), 20, 216),
    "int6": (Grid(6, 128, False), 65, 256),
    "int7": (Grid(7, 32, True, True), 4, 96),
    "int8": (Grid(8, 64, False), 72, 192),
    "int8 per channel": (Grid(8, None), 1, 131),
    "q6_k": (named("q6_k", "none"), 20, 256),
    "fp8": (named("fp8", "none"), 67, 150),
    "fp8 in ragged blocks": (named("fp8-block", "none"), 192, 320),
    "mxfp8": (named("mxfp8", "none"), 40, 160),
    "mxfp4": (named("mxfp4", "none"), 76, 288),
    "nvfp4": (named("nvfp4", "none"), 66, 208),
    "nvfp4 in whole tiles": (named("nvfp4", "none"), 64, 256),
} | ({"int4 in long rows": (Grid(4, 128), 2060, 4224)} if ON_GPU else {})


def made(grid, rows, columns, count=1):
    weight = torch.randn(count, rows, columns) * torch.randn(count, rows, 1).exp() / 10
    quantized = rtn(weight, grid)
    return quantized.combine(lambda tensor: tensor.flatten(0, 1), quantized), Layout(grid, rows, columns, count)


def on_device(matrix):
    return Matrix(matrix.layout, *moved(*matrix[1:]))


def assert_near(found, expected, tolerance):
    assert found.shape == expected.shape
    errors = (found.cpu().double() - expected).norm(dim=1) / expected.double().norm(dim=1).mean()
    assert errors.mean() < tolerance and errors.max() < 30 * tolerance


@pytest.mark.parametrize("case", CASES)
def test_packing_loses_nothing_and_rows_decode_alone(case):
    weight, layout = made(*CASES[case])
    matrix, ids = pack(weight, layout), torch.randint(layout.rows, (37,))
    assert torch.equal(twins.decode(matrix, slice(0, layout.rows), torch.float32), weight.dequantize())
    assert torch.equal(gpu.decode(on_device(matrix), *moved(ids), torch.float32).cpu(), weight.dequantize()[ids])
    assert gpu.decode(on_device(matrix), *moved(torch.tensor([-1, layout.rows])), HALF).isnan().all()


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, HALF), (19, HALF), (3, torch.float32), *[(13, torch.float16), (150, HALF)] * ON_GPU]
)
@pytest.mark.parametrize("case", CASES)
def test_matmul(case, tokens, dtype):
    matrix = pack(*made(*CASES[case]))
    x, bias = torch.randn(tokens, matrix.layout.columns).to(dtype), torch.randn(matrix.layout.rows).to(dtype)
    found = gpu.matmul(*moved(x), on_device(matrix), *moved(bias), None)
    assert_near(found, twins.matmul(x.float(), matrix, bias, None), TOLERANCE[dtype])


@pytest.mark.parametrize("case", ["int3", "int4 per channel", "int8", "fp8", "nvfp4"])
def test_a_view_of_a_taller_matrix(case):
    weight, layout = made(CASES[case][0], 112, CASES[case][2])
    whole, part = (
        Packed(weight[rows], replace(layout, rows=len(weight.codes[rows])), HALF).to(DEVICE)
        for rows in (slice(None), slice(32, None))
    )
    x, expected = torch.randn(2, layout.columns).to(HALF), weight.dequantize()[32:]
    part.share(whole, 32)
    assert torch.equal(gpu.decode(part.matrix, slice(0, 80), torch.float32).cpu(), expected)
    assert_near(gpu.matmul(*moved(x), part.matrix, None, None), x.float() @ expected.T, TOLERANCE[HALF])


@pytest.mark.parametrize("biased", [False, True])
def test_many_tokens_are_multiplied_by_decoded_pieces(monkeypatch, biased):
    monkeypatch.setattr(gpu, "_DECODED_AT_ONCE", 1)
    matrix, x = pack(*made(Grid(4, 32), 301, 160)), torch.randn(gpu.MANY_TOKENS + 1, 160).to(HALF)
    bias = torch.randn(301).to(HALF) if biased else None
    found = gpu.matmul(*moved(x), on_device(matrix), *moved(bias), None)
    assert_near(found, twins.matmul(x.float(), matrix, bias, None), TOLERANCE[HALF])


@pytest.mark.parametrize(("tokens", "each"), [(1, 3), (2, 1), (9, 2), (50, 2), *[(700, 3)] * ON_GPU])
@pytest.mark.parametrize("case", ["int3", "int6", "fp8 in ragged blocks", "mxfp4"])
def test_a_matrix_for_each_token(case, tokens, each):
    weight, layout = made(*CASES[case], count=5)
    matrix, x = pack(weight, layout), torch.randn(tokens, layout.columns).to(HALF)
    bias, chosen = torch.randn(5, layout.rows).to(HALF), torch.tensor([0, 2, 4, 4])[torch.randint(4, (tokens * each,))]
    expected = twins.matmul(x.float(), matrix, bias, chosen)
    stack = weight.dequantize().view(5, layout.rows, -1)
    plainly = (stack[chosen] @ x.float().repeat_interleave(each, 0)[..., None])[..., 0] + bias[chosen]
    assert_near(expected, plainly, 1e-5)
    assert_near(gpu.matmul(*moved(x), on_device(matrix), *moved(bias, chosen)), expected, TOLERANCE[HALF])


ROUNDING = [(scheme, kind) for scheme, (_, kinds) in SCHEMES.items() for kind, grid in kinds.items() if grid]


@pytest.mark.parametrize(("scheme", "kind"), ROUNDING)
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(3, 24, 160), *[(301, 256, 1024), (37, 48, 80 * 32)] * ON_GPU])
def test_rounded_inputs(scheme, kind, tokens, rows, columns):
    grid = named(scheme, kind)
    matrix, x = pack(*made(grid, rows, columns)), (torch.randn(tokens, columns) * torch.randn(columns).exp()).to(HALF)
    x[1, :128] = 0
    static = static_scale(x.abs().max() / 2, grid.inputs) if grid.inputs.static else None
    expected, bias = rounded(x, grid.inputs, static), torch.randn(rows).to(HALF)
    assert inputs.rounds(grid.inputs)
    assert torch.equal(inputs.round_inputs(*moved(x), grid.inputs, *moved(static, x)).cpu(), expected)
    found = inputs.matmul(*moved(x), on_device(matrix), *moved(bias, None, static))
    assert_near(found, twins.matmul(expected.float(), matrix, bias, None), 2 * TOLERANCE[HALF])


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "size", "rows", "columns", "count"),
    [(4, 64, 70, 192, 1), (2, 96, 128, 288, 3), (6, 32, 1, 64, 1), (8, 128, 200, 256, 1), (8, None, 64, 96, 2),
     (4, None, 17, 512, 1)],
)  # fmt: skip
def test_the_kernels_of_torch_for_a_cpu(bits, size, rows, columns, count, symmetric):
    weight, layout = made(Grid(bits, size, symmetric, symmetric), rows, columns, count)
    matrix, x = (cpu.pack if cpu.suits(weight, layout) else pack)(weight, layout), torch.randn(5, columns).bfloat16()
    ids = torch.randint(count * rows, (90,))
    assert torch.equal(twins.decode(matrix, ids, torch.float32), weight.dequantize()[ids])
    assert_near(cpu.matmul(x, matrix, count - 1), x.float() @ weight.dequantize()[-rows:].T, 8e-3)
    assert cpu.matmul(x.float(), matrix, 0) is None
    assert not cpu.suits(weight, replace(layout, grid=named("mxfp4", "none")))


@pytest.mark.parametrize(
    ("heads", "groups", "size", "length", "seen"),
    [(9, 3, 64, 200, slice(0, 1)), (2, 2, 32, 4, slice(1, 3)), (20, 1, 32, 2500, slice(70, 2310)),
     *[(32, 8, 128, 8192, slice(0, 5001)), (8, 4, 256, 512, slice(300, 512))] * ON_GPU],
)  # fmt: skip
def test_attention_of_one_token(heads, groups, size, length, seen):
    query, (keys, values) = (3 * torch.randn(heads, size)).to(HALF), torch.randn(2, groups, length, size).to(HALF)
    mask = torch.zeros(length, dtype=torch.bool)
    mask[seen] = True
    exact = (each.float()[None] for each in (query[:, None], keys[:, seen], values[:, seen]))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, scale=0.2, enable_gqa=True)[0, :, 0]
    assert_near(attention.attend(*moved(query, keys, values, mask), 0.2), expected, TOLERANCE[HALF])
