"""Each Triton kernel against its twin: on the GPU where there is one, else in Triton's interpreter."""

from importlib.metadata import version

import pytest
import torch
from numpy.lib import NumpyVersion

from quantkit.ggml import TYPES
from quantkit.grids import Grid
from quantkit.kernels import twins
from quantkit.schemes import named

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


FLOATS = [named(scheme, "none") for scheme in ("nvfp4", "mxfp4", "mxfp8")]
NAMED = [TYPES["q5_1"], TYPES["q8_0"], named("nf4", "none")]
GRIDS = [
    Grid(bits, size, symmetric, True) for bits, size in ((4, 128), (2, 32), (8, 24)) for symmetric in (True, False)
]
LONG = [Grid(3, None), Grid(3, None, False)]


def same_codes(first, second):
    return torch.equal(first.cpu().view(torch.int8), second.view(torch.int8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("grid", [*GRIDS, *FLOATS, *NAMED, named("fp8", "none")])
def test_rounding(grid, dtype):
    weight = (torch.randn(2, 3, 1152) * torch.randn(1152).mul(3).exp()).clamp(-6e4, 6e4).to(dtype)
    scales, zeros = (None if each is None else each[0] for each in grid.candidates(weight, [0.7]))
    expected = twins.nearest_codes(weight, scales, zeros, grid.levels)
    assert same_codes(gpu.nearest_codes(*moved(weight, scales, zeros), grid.levels), expected)


@pytest.mark.parametrize("grid", [*GRIDS, *LONG, *FLOATS, *NAMED])
def test_scale_search(grid):
    columns = 3 * grid.group_size if grid.group_size else 5000
    weight, importance = torch.randn(2, 37 if grid.group_size else 3, columns), torch.rand(2, columns)
    weight[0, 0] = 0
    inputs = (weight, importance, *grid.candidates(weight, grid.search_ratios()))
    chosen = (gpu.best_scales(*moved(*inputs), grid.levels).cpu(), twins.best_scales(*inputs, grid.levels))
    if not grid.floating:
        assert torch.equal(*chosen)
    else:  # scales an octave apart can tie
        scales = (inputs[2].gather(0, best[None])[0] for best in chosen)
        decoded = (grid.store(twins.nearest_codes(weight, each, None, grid.levels), each, None) for each in scales)
        torch.testing.assert_close(*(each.dequantize() for each in decoded))


@pytest.mark.parametrize("grid", [*GRIDS, *FLOATS[1:], *NAMED])
@pytest.mark.parametrize(("columns", "rows"), [(72, 19), (7, 1), *[(40, 8200)] * (DEVICE == "cuda")])
def test_sweep(grid, columns, rows):
    weight, carry = torch.randn(2, columns + 5, rows), torch.randn(2, columns, rows) / 10
    feedback = torch.randn(2, columns + 5, columns + 5) / 10
    scales = torch.randn(2, 3, rows).sign() * (1 + torch.rand(2, 3, rows)) / grid.levels.high
    zeros = None if grid.symmetric else torch.randint(*map(int, grid.levels[:2]), (2, 3, rows)).float()
    zeros = zeros + torch.rand_like(zeros) if grid.offsets else zeros
    codes = torch.full(weight.shape, 99, dtype=torch.int8).view(grid.levels.dtype)
    inputs = (weight, carry, feedback, torch.randint(3, (2, columns + 5)), scales, zeros, codes)
    theirs = moved(*inputs)
    for kernels, (w, c, f, g, s, z, q) in ((twins, inputs), (gpu, theirs)):  # a block of each of two matrices
        kernels.sweep(w[:, 5:], c, f[:, 5:, 5:], g[:, 5:], s, z, q[:, 5:], grid.levels)
    # Sums in another order flip a few ties, and with each of them the rest of its row.
    alike = (theirs[-1].cpu().view(torch.int8) == codes.view(torch.int8)).all(1)
    assert alike.float().mean() > 0.999
    torch.testing.assert_close(theirs[0].cpu().mT[alike], weight.mT[alike])


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [1, 50, 4128])
def test_pack(bits, columns):
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (3, columns), dtype=torch.int8)
    assert torch.equal(gpu.pack(*moved(codes), bits).cpu(), twins.pack(codes, bits))
