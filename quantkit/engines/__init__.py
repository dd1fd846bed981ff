"""Which of transformers, vLLM and SGLang will load a result, and keeping them from loading it wrongly."""

from dataclasses import replace
from typing import Any

from quantkit.engines import exllama, others, servers, tables, transformers
from quantkit.engines.verdict import Verdict
from quantkit.errors import ENGINES, QuantkitError
from quantkit.formats import own
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import KEY, Config, Format
from quantkit.model.checkpoint import CONFIG, SAFEGUARD, Checkpoint
from quantkit.schemes import TRELLIS

# Keys of the config that only one engine reads, with values on which it stops.
_STOPS = {
    "transformers": ("transformers_weights", "transformers-would-load-this-model-wrongly.safetensors"),
    "vllm": ("head_dtype", "vllm-would-load-this-model-wrongly"),
    "sglang": ("use_ngram_embedding", "sglang-would-load-this-model-wrongly"),
}
_TABLE = "-this-table-"  # in place of "-this-model-", where only a table or a head is at fault
# This ending on the architecture stops ExLlamaV3. Checkpoints of 0.3.0 stop both servers with it.
_UNKNOWN = "NotForEngines"


def verdicts(declaration: Declaration, format: Format) -> dict[str, Verdict]:
    if format.name == TRELLIS:
        return exllama.verdicts(declaration, unguarded(declaration.model.checkpoint).config.get("architectures") or [])
    if format.name in others.FORMATS:
        return others.verdicts(declaration, format)
    if declaration.shapes:
        found = {"transformers": transformers.verdict(declaration, format)} | servers.verdicts(declaration, format)
    else:  # nothing is known of the layers
        found = dict.fromkeys(_STOPS, Verdict(None))
    return {name: tables.amended(name, verdict, declaration, format) for name, verdict in found.items()}


def with_earlier_stops(found: dict[str, Verdict], config: Config) -> dict[str, Verdict]:
    """For a result that has the layers of a checkpoint with this config, and so keeps its safeguards."""
    stopped = [name for name, (key, value) in _STOPS.items() if config.get(key) == value]
    stopped += ["vllm", "sglang"] * any(name.endswith(_UNKNOWN) for name in config.get("architectures") or ())
    reason = "the source's config has a safeguard against it"
    return found | {
        name: Verdict(False, found[name].reason if found[name].loads is False else reason, silent=True)
        for name in stopped
    }


def guarded(config: Config, found: dict[str, Verdict], engine: str | None) -> Config:
    """The result's config, changed to turn silent failures into errors."""
    if engine and engine not in found:
        needs = {"exllamav3": "runs only what --method exl3 makes", "llama.cpp": "runs only --format gguf"}
        raise QuantkitError(f"{ENGINES[engine]} {needs.get(engine, 'has not been tried with this format')}.")
    if engine and found[engine].loads is False:
        raise QuantkitError(f"{ENGINES[engine]} would not load the result: {found[engine].reason}.")
    config = {key: value for key, value in config.items() if not (isinstance(value, str) and _TABLE in value)}
    for name, (key, value) in _STOPS.items():
        if name in found and (found[name].silent or found[name].for_tables):
            config[key] = value if found[name].silent else value.replace("-this-model-", _TABLE)
    if "exllamav3" in found and found["exllamav3"].silent:
        config["architectures"] = [name.removesuffix(_UNKNOWN) + _UNKNOWN for name in config["architectures"]]
    return config


def guarded_configs(
    declaration: Declaration, format: Format, found: dict[str, Verdict], engine: str | None
) -> dict[str, Any]:
    """The config files of a result that is declared afresh."""
    config = guarded(declaration.model.checkpoint.config, found, engine)
    declared = own.with_tables(format, format.config(declaration), declaration)
    return {CONFIG: config | {KEY: declared}} | own.side_files(format, declared, declaration)


def unguarded(checkpoint: Checkpoint) -> Checkpoint:
    """Without the safeguards of an earlier result."""
    stops = [key for key, _ in _STOPS.values() if SAFEGUARD in str(checkpoint.config.get(key))]
    config = {key: value for key, value in checkpoint.config.items() if key not in stops}
    if config.get("architectures"):
        config["architectures"] = [name.removesuffix(_UNKNOWN) for name in config["architectures"]]
    return replace(checkpoint, config=config)


def describe(found: dict[str, Verdict]) -> dict[str, dict[str, Any]]:
    keys = ("loads", "reason", "tensor_parallel")
    return {name: {key: getattr(each, key) for key in keys} for name, each in found.items()}
