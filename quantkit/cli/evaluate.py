"""quantkit eval"""

from typing import Annotated, Any

from typer import Option

import quantkit
from quantkit.cli import display, options

_SCORES = {
    "perplexity": ("Perplexity", ".3f"),
    "reference_perplexity": ("Reference perplexity", ".3f"),
    "kl": ("KL (nats)", ".4g"),
    "top1_agreement": ("Top-1 agreement", ".2%"),
}


def command(
    model: options.Model,
    reference: Annotated[str | None, Option(help="The original model, for KL and top-1 agreement.")] = None,
    dataset: options.Dataset = None,
    dataset_config: options.DatasetConfig = None,
    split: options.Split = None,
    column: options.Column = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    device: options.Device = None,
    max_memory: options.MaxMemory = None,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Measure perplexity, and how far a model is from its original."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    with display.Bar() as progress:
        result = quantkit.evaluate(**arguments, progress=progress)
    if json:
        display.print_json(result)
        return
    facts = [("Model", result["model"]), ("Data", display.data(result))]
    facts += [("Also rounded", " and ".join(result["simulated"]))] * bool(result["simulated"])
    for key, (label, style) in _SCORES.items():
        if result.get(key) is not None:
            error = result[f"{key}_stderr"]
            facts.append((label, f"{result[key]:{style}}" + ("" if error is None else f" +/- {error:{style}}")))
    display.print_facts(display.results, facts)
