"""Which of transformers, vLLM and SGLang will load a result, and keeping them from loading it wrongly."""

from dataclasses import replace
from typing import Any

from quantkit.engines import servers, transformers
from quantkit.engines.verdict import Verdict
from quantkit.errors import ENGINES, QuantkitError
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.model.checkpoint import CONFIG, Checkpoint

# Keys of the config that only one engine reads, with values on which it stops.
_STOPS = {
    "transformers": ("transformers_weights", "transformers-would-load-this-model-wrongly.safetensors"),
    "vllm": ("head_dtype", "vllm-would-load-this-model-wrongly"),
    "sglang": ("use_ngram_embedding", "sglang-would-load-this-model-wrongly"),
}
_UNKNOWN = "NotForEngines"  # checkpoints of 0.3.0 stop both servers with this ending on their architecture


def verdicts(declaration: Declaration, format: Format) -> dict[str, Verdict]:
    return {"transformers": transformers.verdict(declaration, format)} | servers.verdicts(declaration, format)


def guarded_configs(
    declaration: Declaration, format: Format, found: dict[str, Verdict], engine: str | None
) -> dict[str, Any]:
    """The result's config files, changed to turn silent failures into errors."""
    if engine and found[engine].loads is False:
        raise QuantkitError(f"{ENGINES[engine]} would not load the result: {found[engine].reason}.")
    config = declaration.model.checkpoint.config | dict(stop for name, stop in _STOPS.items() if found[name].silent)
    declared = format.config(declaration)
    return {CONFIG: config | {"quantization_config": declared}} | format.side_files(declared)


def unguarded(checkpoint: Checkpoint) -> Checkpoint:
    """Without the safeguards of an earlier result."""
    stops = [key for key, _ in _STOPS.values() if "-would-load-" in str(checkpoint.config.get(key))]
    config = {key: value for key, value in checkpoint.config.items() if key not in stops}
    if config.get("architectures"):
        config["architectures"] = [name.removesuffix(_UNKNOWN) for name in config["architectures"]]
    return replace(checkpoint, config=config)


def describe(found: dict[str, Verdict]) -> dict[str, dict[str, Any]]:
    return {name: {key: value for key, value in vars(each).items() if key != "silent"} for name, each in found.items()}
