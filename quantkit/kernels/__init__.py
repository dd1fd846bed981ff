"""The hot loops. `gpu` has them in Triton and `twins` in plain torch, under the same names."""

from functools import cache
from types import ModuleType

import torch

from quantkit.kernels import twins


@cache
def on(device: torch.device) -> ModuleType:
    """The kernels to use for tensors on `device`."""
    if device.type != "cuda":
        return twins
    try:
        import triton

        from quantkit.kernels import gpu

        # Triton builds its driver with the system's C compiler on first use.
        triton.runtime.driver.active.get_current_target()
    except Exception:
        return twins
    return gpu
