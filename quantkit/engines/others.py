"""Which engines load the formats that each belong to one tool."""

from quantkit.engines import transformers
from quantkit.engines.verdict import Verdict
from quantkit.formats import gptqmodel
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format

FORMATS = ("gguf", "bitsandbytes", "qqq", "paroquant")


def without_readers() -> dict[str, Verdict]:
    """transformers passes over a method that it does not know, and fills the Linears with random numbers."""
    reason = "it has no reader for this format"
    return {name: Verdict(False, reason, silent=name == "transformers") for name in ("transformers", "vllm", "sglang")}


def verdicts(declaration: Declaration, format: Format) -> dict[str, Verdict]:
    if format.name == "gguf":
        return {"llama.cpp": Verdict(True)}
    if declaration.tables:
        reason = "this format has no form for a quantized table or head"
        return {name: Verdict(False, reason, for_tables=True) for name in without_readers()}
    if format.name == "bitsandbytes":
        return without_readers() | {"transformers": transformers.verdict(declaration, format), "sglang": Verdict(None)}
    unchecked = Verdict(False, "it leaves Linears of some architectures unfilled, and this one is not known to be safe")
    return without_readers() | {"gptqmodel": Verdict(True) if gptqmodel.is_checked(declaration) else unchecked}
