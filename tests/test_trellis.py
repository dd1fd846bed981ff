"""The trellis and its kernels: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
from test_kernels import DEVICE, seeded  # noqa: F401

from quantkit import rings
from quantkit.kernels import trellis
from quantkit.kernels.trellis import products, twins, viterbi
from quantkit.processors.exl3 import gain
from quantkit.trellis import Trellis

ON_GPU = DEVICE == "cuda"
CODEBOOKS = {
    "3inst": [0x3A25, 0xBB5B, 0xC066, 0xB110],
    "mcg": [0x3F60, 0x304E, 0x3E0F, 0x3ACD],
    "mul1": [0xC2E8, 0x3921, 0xB89E, 0xB936],
}
RATES = [(bits, [*CODEBOOKS][bits % 3]) for bits in range(1, 9)]


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_codebooks_have_the_known_values(codebook):
    values = rings.lookup(torch.tensor([0, 1, 0x1234, 0xFFFF]), codebook)
    assert values.view(torch.uint16).tolist() == CODEBOOKS[codebook]


def test_a_ring_has_the_known_states():
    words = torch.zeros(24, dtype=torch.int64)
    words[0], words[23] = 0x12345678, 0x9ABCDEF0
    assert rings.states(words.int().view(torch.int16))[[0, 1, 5, 255]].tolist() == [0xF780, 0xBC04, 0x48D1, 0xDEF0]


def test_a_tile_is_in_the_order_of_a_tensor_core():
    matrix = torch.arange(32 * 48).view(32, 48)
    tiles = rings.to_tiles(matrix)
    for t, j in (divmod(i, 8) for i in range(256)):
        assert tiles[1, 2, 8 * t + j] == matrix[16 + 2 * (t % 4) + j % 2 + 8 * (j // 2 % 2), 32 + t // 4 + 8 * (j // 4)]
    assert torch.equal(rings.from_tiles(tiles), matrix)


@pytest.mark.parametrize(("bits", "codebook"), RATES)
def test_a_ring_closes_and_comes_near_the_bound(bits, codebook):
    size = gain(bits, codebook)
    tiles = torch.randn(2048 if ON_GPU else 16 if 2 <= bits <= 4 else 2, 256, device=DEVICE)
    states = trellis.search(tiles * size, bits, codebook)
    assert torch.equal(rings.states(rings.pack(states.to(torch.uint8) & (1 << bits) - 1, bits)), states)
    error = (rings.lookup(states, codebook) / size - tiles).square().mean()
    assert 0.8 < error * 4**bits < (1.3 if 2 <= bits <= 4 else 3)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(("bits", "codebook"), RATES)
def test_the_kernel_finds_as_good_a_path_as_its_twin(bits, codebook, closed):
    x = torch.randn((300, 256) if ON_GPU else (1, 19), device=DEVICE).half().float()
    edges = torch.randint(1 << 16 - bits, (len(x),), device=DEVICE).int() if closed else None
    ours, theirs = (kernel.best_path(x, bits, codebook, edges) for kernel in (viterbi, twins))
    ends = ours & (1 << 16 - bits) - 1
    assert torch.equal(ends[:, :-1], ours[:, 1:] >> bits)
    assert not closed or (torch.equal(ends[:, -1], edges) and torch.equal(ours[:, 0] >> bits, edges))
    costs = [float((rings.lookup(path, codebook) - x).square().sum()) for path in (ours, theirs)]
    assert costs[0] == pytest.approx(costs[1], rel=0.02)


def made(bits, codebook, count, rows, columns):
    height, width = rings.padded(rows), rings.padded(columns)
    codes = torch.randint(-(2**15), 2**15, (count, width // 16, height // 16, int(16 * bits)), dtype=torch.int16)
    tensors = codes, torch.randn(count, width).half() / 8, torch.randn(count, height).half()
    return Trellis(*(tensor.to(DEVICE) for tensor in tensors), codebook, (rows, columns))


def assert_near(ours, wanted):
    assert ours.shape == wanted.shape and (ours - wanted).norm() < 2e-3 * wanted.norm()


@pytest.mark.parametrize(("bits", "codebook"), [*RATES, (2.5, "mul1")])
def test_the_matmul_multiplies_by_the_decoded_weight(bits, codebook):
    shapes = [(1, 1000, 4100), (17, 384, 512), (700, 130, 256)] if ON_GPU else [(1 if bits % 2 else 19, 100, 200)]
    for tokens, rows, columns in shapes:
        weight, x = made(bits, codebook, 1, rows, columns), torch.randn(tokens, columns, device=DEVICE).half()
        for kernel in (products, twins):
            assert_near(kernel.matmul(x, weight, None), x.float() @ weight.dequantize()[0].T)


@pytest.mark.parametrize("tokens", [1, 300 if ON_GPU else 20])
def test_the_matmul_takes_each_token_to_its_experts(tokens):
    weight, x = made(3, "mul1", 3, 128, 100), torch.randn(tokens, 100, device=DEVICE).half()
    chosen = torch.randint(3, (2 * tokens,), device=DEVICE)
    wanted = (weight.dequantize()[chosen] @ x.float().repeat_interleave(2, 0)[..., None])[..., 0]
    for kernel in (products, twins):
        assert_near(kernel.matmul(x, weight, chosen), wanted)
