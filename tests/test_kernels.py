"""Each Triton kernel against its twin: on the GPU where there is one, else in Triton's interpreter."""

from importlib.metadata import version

import pytest
import torch
from numpy.lib import NumpyVersion

from quantkit.grids import IntGrid
from quantkit.kernels import twins

gpu = pytest.importorskip("quantkit.kernels.gpu")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and version("triton").startswith("3.6") and NumpyVersion(version("numpy")) >= "2.4.0":
    pytest.skip("the interpreter of Triton 3.6 cannot run loops with NumPy 2.4", allow_module_level=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moved(*tensors):
    return [None if tensor is None else tensor.clone().to(DEVICE) for tensor in tensors]


@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (100, 200), (192, 384), *[(17000, 4200)] * (DEVICE == "cuda")])
def test_gram(tokens, width):
    # The interpreter cannot multiply bfloat16.
    x = torch.randn(tokens, width).to(torch.bfloat16 if DEVICE == "cuda" else torch.float16)
    expected = torch.ones(width, width)
    total, on_device = moved(expected, x)
    twins.add_gram(expected, x)
    gpu.add_gram(total, on_device)
    torch.testing.assert_close(total.cpu().tril(), expected.tril(), rtol=1e-4, atol=1e-4 + 1e-6 * tokens)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "size", "columns"), [(4, 128, 256), (2, 32, 96), (8, 24, 72), (3, None, 5000)])
def test_scale_search(bits, size, columns, symmetric):
    grid = IntGrid(bits, size, symmetric)
    weight, importance = torch.randn(2, 37 if size else 3, columns), torch.rand(2, columns)
    weight[0, 0] = 0
    inputs = (weight, importance, *grid.candidates(weight, grid.search_ratios()))
    expected = twins.best_scales(*inputs, grid.low, grid.high)
    assert torch.equal(gpu.best_scales(*moved(*inputs), grid.low, grid.high).cpu(), expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "columns", "rows"), [(4, 96, 32), (2, 40, 19), (8, 7, 1), *[(2, 40, 8200)] * (DEVICE == "cuda")]
)
def test_sweep(bits, columns, rows, symmetric):
    grid = IntGrid(bits, None, symmetric)
    weight, carry = torch.randn(2, columns + 5, rows), torch.randn(2, columns, rows) / 10
    feedback = torch.randn(2, columns + 5, columns + 5) / 10
    scales = torch.randn(2, 3, rows).sign() * (1 + torch.rand(2, 3, rows)) * 2.0 ** (1 - bits)
    zeros = None if symmetric else torch.randint(grid.low, grid.high + 1, (2, 3, rows)).float()
    codes = torch.full(weight.shape, 99, dtype=torch.int8)
    inputs = (weight, carry, feedback, torch.randint(3, (2, columns + 5)), scales, zeros, codes)
    theirs = moved(*inputs)
    for kernels, (w, c, f, g, s, z, q) in ((twins, inputs), (gpu, theirs)):  # a block of each of two matrices
        kernels.sweep(w[:, 5:], c, f[:, 5:, 5:], g[:, 5:], s, z, q[:, 5:], grid.low, grid.high)
    assert torch.equal(theirs[-1].cpu(), codes)
    torch.testing.assert_close(theirs[0].cpu(), weight)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [1, 50, 4128])
def test_pack(bits, columns):
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (3, columns), dtype=torch.int8)
    assert torch.equal(gpu.pack(*moved(codes), bits).cpu(), twins.pack(codes, bits))
