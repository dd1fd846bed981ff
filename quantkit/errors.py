"""The exceptions that users are meant to see, and the wording that messages share."""

from collections.abc import Iterable
from typing import Any

ENGINES = {
    "transformers": "transformers", "vllm": "vLLM", "sglang": "SGLang", "exllamav3": "ExLlamaV3",
    "llama.cpp": "llama.cpp", "gptqmodel": "GPTQModel",
}  # fmt: skip


class QuantkitError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class UnsupportedModel(QuantkitError):
    """The model is intact, but quantkit cannot handle its architecture."""


def require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < float("inf"):
            raise QuantkitError(f"--{name.replace('_', '-')} must be a positive number.")


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names and a count of the rest, to keep a message short."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def grid_in_words(settings: dict[str, Any]) -> str:
    inputs = "" if settings["activations"] == "none" else f" with {settings['activations']} activations"
    if settings["scheme"] == "exl3":
        return f"a trellis of {settings['bits']} bit{'s' * (settings['bits'] != 1)}"
    if settings["scheme"].startswith(("q", "nf")):
        return settings["scheme"]
    if not settings["scheme"].startswith("w"):
        return settings["scheme"] + (inputs or ", weights only")
    group = "per channel" if settings["group_size"] == -1 else f"groups of {settings['group_size']}"
    words = f"{settings['bits']} bits, {group}, {'symmetric' if settings['symmetric'] else 'asymmetric'}"
    return f"{settings['scheme']} ({words}){inputs}" if inputs else words


def rows_in_words(check: dict[str, Any]) -> str:
    """Those that a run's final check has scored."""
    return f"{check['tokens']:,} {'held-out' if check['held_out'] else 'calibration'} tokens ({check['dataset']})"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("hours", 3600)
    return f"{seconds / scale:.1f} {unit}"


def gist(error: BaseException) -> str:
    """A library's message on one line."""
    return " ".join(str(error).split())[:240] or type(error).__name__
