"""Time a layer's seven Linears, at Llama-3-8B's shapes, on a GPU. Prints a Markdown table of microseconds.

Each figure is the median of replays of a CUDA graph that runs several layers with weights of their own, so no weight is
still in the cache when its turn comes.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantkit.grids import Grid, Quantized
from quantkit.kernels.inference.matrix import Layout
from quantkit.processors.rtn import rtn
from quantkit.runtime.packed import Packed
from quantkit.runtime.trellis import PackedTrellis
from quantkit.schemes import named
from quantkit.trellis import Trellis, Trellises

Product = Callable[[Tensor], Tensor]
LINEARS = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
EXPERTS, ACTIVE, PROJECTIONS = 128, 8, [(1536, 2048), (2048, 768)]  # Qwen3-30B-A3B's
LAYERS = 4
GRIDS = {
    **{f"int{bits}": Grid(bits, 128, signed_scales=True) for bits in (4, 2, 3, 5, 6, 7, 8)},
    "int4-asymmetric": Grid(4, 128, symmetric=False),
    "int4-g32": Grid(4, 32, signed_scales=True),
    **{scheme: named(scheme, "dynamic") for scheme in ("fp8", "fp8-block", "w8a8")},
    **{f"{scheme}a16": named(scheme, "none") for scheme in ("fp8", "mxfp4", "nvfp4")},
    "nvfp4": named("nvfp4", "static"),
    **{f"exl3-{bits}": Grid(bits, None, codebook="mul1") for bits in (2, 3, 4, 6)},
}


def ours(weight: Quantized | Trellis, grid: Grid, count: int = 1) -> Packed | PackedTrellis:
    if isinstance(weight, Trellis):
        rows, columns = weight.shape[0] // count, weight.shape[1]
        codes = weight.codes.view(count, columns // 16, rows // 16, -1)
        stack = Trellis(codes, weight.inputs.repeat(count, 1), weight.outputs.view(count, -1), "mul1", (rows, columns))
        return PackedTrellis(Trellises({range(rows): stack}), torch.bfloat16)
    layout = Layout(grid, len(weight.codes) // count, weight.codes.shape[1], count)
    scale = torch.tensor(2.0**-8, device="cuda") if grid.has_static_inputs else None
    return Packed(weight, layout, torch.bfloat16, input_scale=scale)


def cublas(weight: Quantized) -> Product:
    return partial(torch.nn.functional.linear, weight=weight.dequantize().bfloat16())


def torch_int4(weight: Quantized) -> Product:
    codes = (weight.codes + 8).byte()
    words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    pairs = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, words, 128, pairs)


def gemlite(weight: Quantized) -> Product:
    from gemlite import DType, GemLiteLinear

    linear = GemLiteLinear(4, 128, *weight.codes.shape[::-1], DType.BF16, DType.BF16)
    linear.pack((weight.codes + 8).byte(), weight.scales, 8)
    return linear


def marlin(weight: Quantized) -> Product:
    """From GPTQModel's library, which `--marlin` names."""
    ops, (rows, columns) = torch.ops.gptqmodel_marlin_bf16, weight.codes.shape
    codes = (weight.codes + 8).byte()
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T.contiguous()
    words = ops.gptq_marlin_repack(words, words.new_empty(0), columns, rows, 4)
    scales, locks = weight.scales.T.reshape(-1, 8, 8).mT.reshape(-1, rows), words.new_zeros(1024)
    kind = 4 << 8 | 8 << 17 | 1 << 50  # four bits, less 8
    return lambda x: ops.gptq_marlin_gemm_bf16(
        x, None, words, None, scales, *[None] * 4, locks, kind, len(x), rows, columns, use_fp32_reduce=True
    )


PEERS = {"bf16": cublas, "torch-int4": torch_int4, "gemlite": gemlite, "marlin": marlin}


def random_weight(grid: Grid, rows: int, columns: int) -> Quantized | Trellis:
    if grid.codebook:
        codes = torch.randint(-(2**15), 2**15, (columns // 16, rows // 16, 16 * grid.bits), dtype=torch.int16)
        scales = (torch.randn(size, device="cuda").half() / 7 for size in (columns, rows))
        return Trellis(codes.cuda(), *scales, grid.codebook, (rows, columns))
    return rtn(torch.randn(1, rows, columns, device="cuda", dtype=torch.bfloat16) / 50, grid)[0]


def microseconds(calls: list[Callable[[], Tensor]]) -> float:
    """For each layer."""
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(31)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks[10:], marks[11:])) * 1000 / LAYERS


def inputs(tokens: int, columns: int) -> Tensor:
    return torch.randn(tokens, columns, device="cuda", dtype=torch.bfloat16)


def time_linears(name: str, counts: list[int]) -> list[float]:
    grid = GRIDS.get(name, GRIDS["int4"])
    weights = [random_weight(grid, *shape) for shape in LINEARS]
    products = [PEERS.get(name, partial(ours, grid=grid))(copy.deepcopy(each)) for each in weights * LAYERS]
    times = []
    for tokens in counts:
        by_width = {columns: inputs(tokens, columns) for _, columns in LINEARS}
        xs = [by_width[columns] for _, columns in LINEARS]
        expected = xs[0].float() @ weights[0].dequantize().T
        error = (products[0](xs[0]) - expected).norm() / expected.norm()
        assert error < (0.15 if grid.inputs else 0.02), f"{name} is off by {error:.2%} at {tokens} tokens"
        times.append(microseconds([*map(partial, products, xs * LAYERS)]))
    return times


def time_experts(name: str, counts: list[int]) -> list[float]:
    """bfloat16 is torch's grouped matmul, on tokens that are sorted beforehand."""
    grid = GRIDS.get(name, GRIDS["int4"])
    weights = [random_weight(grid, EXPERTS * rows, columns) for rows, columns in PROJECTIONS]
    stacks = [
        each.dequantize().bfloat16().unflatten(0, (EXPERTS, -1)) if name == "bf16" else ours(each, grid, EXPERTS)
        for each in map(copy.deepcopy, weights * LAYERS)
    ]
    times = []
    for tokens in counts:
        calls = []
        for stack, (_, columns) in zip(stacks, PROJECTIONS * LAYERS, strict=True):
            chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(ACTIVE).indices.flatten()
            x, ends = inputs(len(chosen), columns), chosen.bincount(minlength=EXPERTS).cumsum(0).int()
            dense = isinstance(stack, Tensor)
            calls.append(partial(torch._grouped_mm, x, stack.mT, ends) if dense else partial(stack, x, None, chosen))
        times.append(microseconds(calls))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=[*PEERS, *GRIDS], default=["torch-int4", *GRIDS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 2048])
    parser.add_argument("--experts", action="store_true", help="time a layer's experts, at Qwen3-30B-A3B's shapes")
    parser.add_argument("--marlin", help="GPTQModel's compiled library for bfloat16")
    options = parser.parse_args()
    if options.marlin:
        torch.ops.load_library(options.marlin)
    torch.manual_seed(0)
    measure = partial(time_experts if options.experts else time_linears, counts=options.tokens)
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(map(str, options.tokens))} |")
    print("|---" * (1 + len(options.tokens)) + "|")
    dense = measure("bf16")
    for name in ("bf16", *options.kernels):
        times = dense if name == "bf16" else measure(name)
        cells = (f"{time:.0f} ({base / time:.2f}x)" for time, base in zip(times, dense, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
