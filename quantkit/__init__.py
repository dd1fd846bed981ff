"""Fast, accurate, streaming quantization of language models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.adaptation import adapt
    from quantkit.conversion import convert
    from quantkit.evaluation import compare, evaluate
    from quantkit.generation import generate
    from quantkit.inspection import inspect
    from quantkit.quantization import quantize
    from quantkit.requantization import requantize_embeddings
    from quantkit.runtime.loading import load
    from quantkit.serving import serve

__version__ = "0.8.0"
__all__ = [
    "QuantkitError", "adapt", "compare", "convert", "evaluate", "generate", "inspect", "load", "quantize",
    "requantize_embeddings", "serve",
]  # fmt: skip

# Huge pages spare torch a page fault for every 4 kB of each large temporary: a quarter of the time on a CPU.
# torch reads this when it makes its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_HOMES = {
    "quantize": "quantization",
    "evaluate": "evaluation",
    "compare": "evaluation",
    "inspect": "inspection",
    "convert": "conversion",
    "requantize_embeddings": "requantization",
    "adapt": "adaptation",
    "load": "runtime.loading",
    "generate": "generation",
    "serve": "serving",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `quantkit --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)
