"""Which engines load a model in EXL3's format."""

from quantkit.engines.verdict import Verdict
from quantkit.formats.declaration import Declaration


def verdicts(declaration: Declaration) -> dict[str, Verdict]:
    """transformers passes over a method that it does not know, and fills the Linears with random numbers."""
    reason = "it has no reader for this format"
    others = {
        name: Verdict(False, reason, silent=name == "transformers") for name in ("transformers", "vllm", "sglang")
    }
    return others | {"exllamav3": Verdict(None)}
