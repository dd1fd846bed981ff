"""Launching so that, from Hopper on, a kernel starts while the one before it ends. Few tokens make kernels short."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from quantkit.kernels.gpu import OPTIONS, shared_memory


class Properties(NamedTuple):
    processors: int
    shared_memory: int
    capability: tuple[int, int]


@cache
def properties(device: torch.device) -> Properties:
    if device.type != "cuda":  # the interpreter
        return Properties(2, 0, (0, 0))
    found = torch.cuda.get_device_properties(device)
    return Properties(
        found.multi_processor_count, shared_memory(device), (0, 0) if torch.version.hip else (found.major, found.minor)
    )


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The kernel's last parameter is EARLY. It must call `follow` before it touches what another kernel does."""
    early = properties(arguments[0].device).capability >= (9, 0)
    kernel[grid](*arguments, early, **options, **OPTIONS, **({"launch_pdl": True} if early else {}))


@triton.jit
def follow(EARLY: tl.constexpr) -> None:
    """Wait for the last kernel's results, and let the next start. Any sooner, it would crowd a few processors."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
