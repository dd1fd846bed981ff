"""The device: which one, how much of it is free, and how it multiplies fastest."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from quantkit.errors import QuantkitError

GIB = 1 << 30


def pick_device(name: str | None) -> torch.device:
    name = (name or "auto").lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if name not in gpus:
        raise QuantkitError(f"There is no device '{name}' here. Use one of: {', '.join(['cpu', *gpus])}.")
    return torch.device(name)


def pick_devices(names: str | Sequence[str | int]) -> list[torch.device]:
    """From "all", or from names and GPUs' numbers, in a list or with commas."""
    if names == "all":
        return [*map(pick_device, [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"])]
    words = [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]
    devices = [pick_device(f"cuda:{word}" if word.isdigit() else word) for word in words if word]
    kinds = {device.type for device in devices}
    if len(kinds) != 1 or ("cuda" in kinds and len(set(devices)) < len(devices)):
        raise QuantkitError("--devices takes different GPUs, as in 0,1, or all, or several CPU ranks, as in cpu,cpu.")
    return devices


@contextmanager
def working_on(device: torch.device, out_of_memory: str | None = None) -> Iterator[None]:
    """No gradients, no trace in the global random state, and `device` current, since Triton launches there."""
    gpu = device.type == "cuda"
    try:
        with torch.no_grad(), torch.random.fork_rng([device] if gpu else []), torch.cuda.device(device if gpu else -1):
            yield
    except torch.OutOfMemoryError:
        raise QuantkitError(
            out_of_memory
            or f"One layer and its statistics do not fit in the free memory of {device}. "
            "Free some, or use a shorter --seq-len or --device cpu."
        ) from None


def calibration_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where it is fast, else float32. Never float16, which large activations overflow."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if fast else torch.float32


def host_memory() -> int:
    """Bytes of host memory to plan with: half of the machine's or the container's.

    Not what happens to be free, so that a command splits its batches the same way every time.
    """
    total = psutil.virtual_memory().total
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // 2


def total_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return 2 * host_memory()
    return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))


def device_memory(device: torch.device, limit_gib: float | None) -> int:
    """Bytes that a run may still allocate on `device`."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        room = min(free, total_memory(device)) - torch.cuda.memory_allocated(device)
    else:
        room = host_memory()
    return min(room, int(limit_gib * GIB)) if limit_gib else room


def power_of_two(size: int) -> int:
    """Rounded down, so that small changes in free memory do not change a split, and with it the bytes."""
    return 1 << (max(size, 1).bit_length() - 1)


@contextmanager
def _precision(backend: Any, precision: str) -> Iterator[None]:
    before = backend.fp32_precision
    backend.fp32_precision = precision
    try:
        yield
    finally:
        backend.fp32_precision = before


def tensor_cores() -> AbstractContextManager[None]:
    """Let float32 products on a GPU round their inputs to 10 bits (TF32)."""
    return _precision(torch.backends.cuda.matmul, "tf32")


def bfloat16_inputs(promised: bool) -> AbstractContextManager[None]:
    """Tell the CPU's float32 products whether their inputs hold only bfloat16 values: twice as fast, and exact."""
    return _precision(torch.backends.mkldnn.matmul, "bf16" if promised else "ieee")  # type: ignore[attr-defined]
