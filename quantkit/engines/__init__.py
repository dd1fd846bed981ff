"""Which of transformers, vLLM and SGLang will load a result, and keeping them from loading it wrongly."""

from dataclasses import replace
from typing import Any

from quantkit.engines import servers, transformers
from quantkit.engines.verdict import Verdict
from quantkit.errors import ENGINES, QuantkitError
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Format
from quantkit.model.checkpoint import CONFIG, Checkpoint

# transformers reads the file that this key of the config names, and the engines ignore the key.
STOP_KEY, STOP_FILE = "transformers_weights", "transformers-would-load-this-model-wrongly.safetensors"
STOP_ENGINES = "NotForEngines"  # after the name of the architecture, which transformers' Auto classes do not read


def verdicts(declaration: Declaration, format: Format) -> dict[str, Verdict]:
    return {"transformers": transformers.verdict(declaration, format)} | servers.verdicts(declaration, format)


def guarded_configs(
    declaration: Declaration, format: Format, found: dict[str, Verdict], engine: str | None
) -> dict[str, Any]:
    """The result's config files, changed to make each silent failure an error. Where none can, the user chooses."""
    if engine and found[engine].loads is False:
        raise QuantkitError(f"{ENGINES[engine]} would not load the result: {found[engine].reason}.")
    config = declaration.model.checkpoint.config | ({STOP_KEY: STOP_FILE} if found["transformers"].silent else {})
    others = {name: verdict for name, verdict in found.items() if name != "transformers"}
    if wrong := [name for name, verdict in others.items() if verdict.silent]:
        usable = [name for name, verdict in others.items() if verdict.loads is not False]
        if not usable or engine == "transformers":
            config["architectures"] = [name + STOP_ENGINES for name in config.get("architectures") or [""]]
        elif not engine:
            raise QuantkitError(
                f"{ENGINES[wrong[0]]} would load the result wrongly, without an error: {found[wrong[0]].reason}. "
                f"If it is meant for {ENGINES[usable[0]]}, add --engine {usable[0]}."
            )
    declared = format.config(declaration)
    return {CONFIG: config | {"quantization_config": declared}} | format.side_files(declared)


def unguarded(checkpoint: Checkpoint) -> Checkpoint:
    """Without the safeguards of an earlier result."""
    config = dict(checkpoint.config)
    if str(config.get(STOP_KEY)).startswith("transformers-would-load-"):
        del config[STOP_KEY]
    if config.get("architectures"):
        config["architectures"] = [name.removesuffix(STOP_ENGINES) for name in config["architectures"]]
    return replace(checkpoint, config=config)


def describe(found: dict[str, Verdict]) -> dict[str, dict[str, Any]]:
    return {name: {key: value for key, value in vars(each).items() if key != "silent"} for name, each in found.items()}
