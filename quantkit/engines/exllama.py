"""Which engines load a model in EXL3's format."""

from collections.abc import Iterator
from typing import Any

from quantkit.engines.others import without_readers
from quantkit.engines.verdict import Verdict
from quantkit.formats.declaration import Declaration
from quantkit.model.exceptions import loader_results
from quantkit.rings import BLOCK

WIDEST_MLP = 55296  # ExLlamaV3 cuts a wider one into slices


def verdicts(declaration: Declaration, classes: list[str]) -> dict[str, Verdict]:
    return without_readers() | {"exllamav3": _verdict(declaration, classes)}


def _verdict(declaration: Declaration, classes: list[str]) -> Verdict:
    """It goes by the name of the model's class, not by its type."""
    model, tried = declaration.model, loader_results()["exllamav3"]
    release = f"ExLlamaV3 {tried['version']}"
    outcomes = {name: outcome for outcome in ("loads", "raises", "wrong", "untried") for name in tried[outcome]}
    names = (f"{classes[0]} {model.config.model_type}", classes[0]) if len(classes) == 1 else ()
    if not (name := next((name for name in names if name in outcomes), None)):
        return Verdict(False, f"{release} does not have this architecture")
    if outcomes[name] == "raises":
        return Verdict(False, f"the loader of {release} fails on this architecture")
    if outcomes[name] == "wrong":
        return Verdict(False, f"{release} would run this architecture with wrong weights", silent=True)
    if objection := next(_objections(declaration, tried, name), None):
        return objection
    if outcomes[name] == "untried":
        return Verdict(None)
    if model.width % BLOCK and name != "GptOssForCausalLM":  # its experts cut their padding off, but other MLPs do not
        return Verdict(None, f"its MLPs may not run with a width that {BLOCK} does not divide")
    ignored = ", ".join(tried["ignores"].get(name, ()))
    return Verdict(True, f"it ignores {ignored}, as it does in the unquantized model" if ignored else None)


def _objections(declaration: Declaration, tried: dict[str, Any], name: str) -> Iterator[Verdict]:
    shapes, table = declaration.shapes, tried["table"].get(name)
    if any(each.serves("input") for each in declaration.tables):
        yield Verdict(False, "it reads no table of integers; leave the table unquantized")
    if table and f"{table}.weight" not in declaration.model.checkpoint.tensors:
        yield Verdict(False, f"it looks for the model's tensors under other names, such as {table}")
    if name.startswith("Qwen4") and declaration.model.tied and not declaration.tables:
        yield Verdict(False, "it ties no head of this architecture to the table; quantize the head")
    if dense := [each for each in tried["dense"].get(name, ()) if any(key.endswith(f".{each}") for key in shapes)]:
        yield Verdict(False, f"it loads only if a rule skips {' and '.join(dense)}")
    if any(key.endswith((".up_proj", ".down_proj")) and max(shape) > WIDEST_MLP for key, shape in shapes.items()):
        reason = f"it slices an MLP wider than {WIDEST_MLP:,}, and would take the whole of it for each slice"
        yield Verdict(False, reason, silent=True)
