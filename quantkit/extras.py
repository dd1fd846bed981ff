"""The libraries that only some features need."""

from importlib.util import find_spec

from quantkit.errors import QuantkitError

_MODULES = {"tasks": ("lm_eval",), "plot": ("matplotlib",), "serve": ("fastapi", "uvicorn"), "gguf": ("gguf",)}


def require(extra: str, feature: str) -> None:
    if missing := [name for name in _MODULES[extra] if not find_spec(name)]:
        raise QuantkitError(
            f"{feature} needs {' and '.join(missing)}. In quantkit's source folder, run: pip install '.[{extra}]'"
        )
