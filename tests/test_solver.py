import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from quantkit.grids import Grid
from quantkit.kernels import twins
from quantkit.model.tree import Absorber
from quantkit.processors import ROUNDED, Problem
from quantkit.processors import gptq as solver
from quantkit.processors.awq import awq
from quantkit.processors.drift import LARGE_STREAM, Drift, relevance, sink_emphasis
from quantkit.processors.folding import fold, storable
from quantkit.processors.rtn import rtn
from quantkit.processors.statistics import Hessian, energy

GRID = Grid(4, 32, signed_scales=True)


def gptq(*problem, effort="fast"):
    return solver.gptq(Problem(*problem), effort)


@pytest.fixture
def problem():
    """Weights, and inputs that are correlated and uneven in size."""
    torch.manual_seed(0)
    x = torch.randn(2000, 320) @ (torch.eye(320) + torch.randn(320, 320) / 12) * torch.randn(320).exp()
    return torch.randn(1, 48, 320) / 20, x


def hessian_of(x):
    hessian = Hessian(x.shape[1], x.device)
    for part in x.split(700):
        hessian.add(part)
    return hessian.finish()


def relative_error(weight, approximation, hessian):
    return (energy(weight - approximation, hessian).sum() / energy(weight, hessian).sum()).sqrt()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_hessian_is_exact(problem, dtype):
    x = problem[1].to(dtype)
    exact = x.double().T @ x.double()
    assert (hessian_of(x) - exact).norm() < 1e-5 * exact.norm()  # sums kept in bfloat16 would miss by 1e-3


@pytest.mark.parametrize("symmetric", [True, False])
def test_codes_are_those_of_gptq_with_an_explicit_inverse(problem, symmetric):
    weight, hessian = problem[0], hessian_of(problem[1])
    ours = gptq(weight, hessian, Grid(4, 32, symmetric, True), 0.01).quantized[0]
    weight, hessian = weight[0], hessian[0]
    zeros = torch.zeros_like(ours.scales) if symmetric else ours.zeros
    inverse = torch.linalg.inv(hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(320))
    rest, codes = weight.double(), torch.empty_like(ours.codes)
    for k in hessian.diagonal().argsort(descending=True):
        scale, zero = ours.scales[:, k // 32].double(), zeros[:, k // 32].double()
        codes[:, k] = ((rest[:, k] / scale).round() + zero).clamp(-8, 7)
        rest -= torch.outer(rest[:, k] - (codes[:, k] - zero) * scale, inverse[k] / inverse[k, k])
        inverse -= torch.outer(inverse[k], inverse[k] / inverse[k, k])
    assert (codes == ours.codes).all(1).float().mean() > 0.95  # a near tie sends one row another way


def test_each_lever_lowers_the_reported_error_which_is_the_real_one(problem):
    weight, x = problem
    hessian = hessian_of(x)
    results = [rtn(weight, GRID).dequantize(), *(gptq(weight, hessian, GRID, 0.01, f).weight() for f in (None, abs))]
    errors = [float(relative_error(weight, result, hessian)) for result in results]
    assert errors[0] > 1.3 * errors[1] and errors[1] > 1.05 * errors[2]
    assert errors[2] == pytest.approx(float((x @ (weight - results[2]).mT).norm() / (x @ weight.mT).norm()), rel=1e-3)


@pytest.mark.parametrize(("symmetric", "group_size"), [(True, 32), (False, 64), (True, None)])
def test_feedback_across_rows_lowers_the_two_sided_loss(problem, symmetric, group_size):
    weight, hessian = problem[0][:, :45] * torch.randn(45, 1).mul(0.3).exp(), hessian_of(problem[1])
    outputs = hessian_of(torch.randn(500, 6) @ torch.randn(6, 45) + 0.3 * torch.randn(500, 45))[0]

    def loss(effort, known):
        error = (
            weight
            - gptq(weight, hessian, Grid(3, group_size, symmetric, True), 0.01, abs, known, effort=effort).weight()
        )
        return float((outputs @ error @ hessian * error).sum())

    assert loss("best", outputs) < 0.6 * min(loss(effort, outputs.diagonal()) for effort in ("balanced", "best"))


@pytest.mark.parametrize("symmetric", [True, False])
def test_awq_rounds_to_nearest_and_each_search_helps(problem, symmetric):
    weight, hessian, grid = problem[0], hessian_of(problem[1]), Grid(4, 32, symmetric, True)
    clipped, scaled = (awq(Problem(weight, hessian, grid, 0.01, fit)) for fit in (None, abs))
    errors = [
        relative_error(weight, w, hessian) for w in (rtn(weight, grid).dequantize(), clipped.weight(), scaled.weight())
    ]
    assert errors[0] > 1.1 * errors[1] and errors[1] > 1.05 * errors[2]
    result = scaled.quantized
    assert torch.equal(
        result.codes, twins.nearest_codes(weight * scaled.balance, result.scales.float(), result.zeros, grid.levels)
    )


@pytest.mark.parametrize("of_outputs", [True, False])
def test_drift_is_corrected_as_far_as_it_holds_on_other_tokens(problem, of_outputs):
    weight, x = problem[0], torch.randn(8000, 320)

    def corrected(miss):
        drift = Drift(weight, of_outputs)
        for half in (0, 1):
            drift.add(half, x[half::2], miss[half::2] @ weight[0].T if of_outputs else miss[half::2])
        return drift.correct(weight, hessian_of(x), 0.75)

    moved, strength = corrected(0.1 * x)
    assert strength == pytest.approx(0.75, rel=0.1)
    assert (moved - 1.1 * weight).norm() < 0.6 * (0.1 * weight).norm()
    assert corrected(torch.randn_like(x))[1] < 0.03
    assert torch.equal(corrected(torch.zeros_like(x))[0], weight)


def test_only_the_gap_of_a_far_larger_stream_counts_less():
    stream = torch.ones(5, 8) * torch.tensor([1000.0, 1, 2, 0, 1])[:, None]
    assert relevance(stream, True).flatten().tolist() == pytest.approx([LARGE_STREAM[True] / 1000, 1, 1, 1, 1])
    assert (sink_emphasis(stream).flatten() > 1).tolist() == [True, False, False, False, False]


def test_a_singular_hessian_raises_the_damping_and_an_empty_one_rounds(problem):
    weight, x = problem
    singular = gptq(weight, hessian_of(x[:1].repeat(4, 1)), GRID, 0.0)
    assert singular.fallbacks == {0: "damping raised to 0.01"}
    empty = gptq(weight, torch.zeros(1, 320, 320), GRID, 0.01, abs)
    assert empty.fallbacks == {0: ROUNDED}
    assert torch.equal(empty.weight(), rtn(weight, GRID).dequantize())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("method", ["fast", "balanced", "best", "awq"])
def test_matrices_side_by_side_get_what_each_gets_alone(problem, method, symmetric):
    x = problem[1]
    weights = torch.randn(4, 48, 320) * torch.tensor([1, 10, 0.1, 1]).view(-1, 1, 1)
    hessians = torch.cat([hessian_of(each) for each in (x, 100 * x.flip(1), 0 * x, x[:900].roll(7, 1))])
    outputs = hessian_of(torch.randn(500, 48))[0]

    def solve(part):
        task = Problem(weights[part], hessians[part], Grid(4, 32, symmetric, True), 0.01, abs, outputs)
        return awq(task) if method == "awq" else solver.gptq(task, method)

    together = solve(slice(None))
    assert together.fallbacks == ({} if method == "awq" else {2: ROUNDED})
    for place in range(4):
        alone = solve(slice(place, place + 1))
        torch.testing.assert_close(together.balance[place], alone.balance[0], rtol=1e-3, atol=0)
        assert (together.quantized.codes[place] == alone.quantized.codes[0]).float().mean() > 0.9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("symmetric", "signed"), [(True, True), (True, False), (False, True)])
def test_zero_tiny_and_one_sided_groups(problem, dtype, symmetric, signed):
    weight, x = problem
    rows = weight[0]
    rows[0], rows[1], rows[2], rows[3] = 0, rows[1] * 1e-7, rows[2].abs(), -rows[3].abs()
    rows[:, 5] = x[:, 9] = 0
    grid = Grid(4, 32, symmetric, signed, dtype)
    task = Problem(weight, hessian_of(x), grid, 0.01, abs, torch.eye(48))
    solutions = [awq(task), *(solver.gptq(task, effort) for effort in ("fast", "balanced", "best"))]
    for quantized in (rtn(weight, grid), *(solution.quantized for solution in solutions)):
        assert quantized.scales.isfinite().all() and quantized.scales.ne(0).all()
        assert (symmetric and signed) or quantized.scales.gt(0).all()
        assert not quantized.dequantize()[0, 0].any()
    assert (rtn(weight, grid).dequantize() - weight)[0, 2:].abs().max() < weight.abs().max() / 12


@pytest.mark.parametrize("kind", ["norm", "1+norm"])
def test_a_norm_takes_in_exactly_the_factors_that_the_weights_get(kind):
    absorber = Absorber("norm", kind, 5)
    weight = (torch.tensor([[0.0, 0.37, 1.9, 60000.0, -0.81]]) - absorber.offset).half()
    factors = storable(absorber, weight, torch.tensor([[2.3, 0.71, 3.3, 0.1, 1.7]]))
    folded = fold(absorber, weight, factors, absorber.offset).float()
    torch.testing.assert_close((folded + absorber.offset) * factors, weight.float() + absorber.offset)
    assert factors[0, 3] == 1 and factors[0, 2] == pytest.approx(3.3, rel=0.01)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [1, 33, 200])
def test_the_library_unpacks_what_we_pack(bits, columns):
    torch.manual_seed(bits)
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (5, columns), dtype=torch.int8)
    packed = twins.pack(codes, bits)
    assert torch.equal(unpack_from_int32(packed, bits, codes.shape), codes)
    assert torch.equal(twins.unpack(packed, bits, columns), codes)
