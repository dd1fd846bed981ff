"""quantkit eval"""

from typing import Annotated, Any

from typer import Argument, Option

import quantkit
from quantkit.cli import display, options

_SCORES = {  # the label in a list, the heading in a table, and the format
    "perplexity": ("Perplexity", "Perplexity", ".3f"),
    "reference_perplexity": ("Reference perplexity", None, ".3f"),
    "kl": ("KL (nats)", "KL", ".4g"),
    "kl_p99": ("KL, 99th percentile", "KL 99%", ".4g"),
    "top1_agreement": ("Top-1 agreement", "Top-1", ".2%"),
}


def _of_tasks(help: str) -> Any:
    return Option(help=help, rich_help_panel="Tasks", show_default=False)


def command(
    models: Annotated[list[str], Argument(help="Folders or hub ids.", metavar="MODEL...", show_default=False)],
    reference: Annotated[str | None, Option(help="The original model, for KL and top-1 agreement.")] = None,
    plot: Annotated[
        str | None, Option(help="Draw KL against size, and the error by layer: a PNG, SVG or PDF.", metavar="FILE")
    ] = None,
    adapter: options.Adapter = None,
    dataset: options.Dataset = None,
    dataset_config: options.DatasetConfig = None,
    split: options.Split = None,
    column: options.Column = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    tasks: Annotated[list[str] | None, _of_tasks("Tasks of lm-evaluation-harness or YAML files, with commas.")] = None,
    task_limit: Annotated[int | None, _of_tasks("The most questions from each task. Default: all.")] = None,
    task_shots: Annotated[int | None, _of_tasks("Solved examples before each question. Default: the task's.")] = None,
    task_batch: Annotated[int | None, _of_tasks("Requests in a batch. Default: 8.")] = None,
    device: options.Device = None,
    max_memory: options.MaxMemory = None,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Measure size, perplexity and task scores, and how far each model is from its original."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name not in ("models", "json")}
    with display.Bar() as progress:
        if len(models) == 1:
            result = quantkit.evaluate(models[0], **arguments, progress=progress)
        else:
            result = quantkit.compare(models, **arguments, progress=progress)
    if json:
        display.print_json(result)
        return
    rows = result.get("models", [result])
    if original := result["reference"]:
        rows = [original | {"model": f"{original['model']} (reference)"}, *rows]
    if len(models) == 1:
        _print_one(result)
    else:
        _print_many(rows, result)
    if tasks:
        _print_tasks(rows)
    if result["plot"]:
        display.say(f"Wrote {result['plot']}")


def _with_error(scores: dict[str, Any], key: str, style: str) -> str:
    value, error = scores.get(key), scores.get(f"{key}_stderr")
    return "" if value is None else f"{value:{style}}" + ("" if error is None else f" +/- {error:{style}}")


def _print_one(result: dict[str, Any]) -> None:
    size = f"{display.size(result['bytes'])}, {result['bits_per_weight_overall']:.2f} bits per weight"
    if result["bits_per_weight"] != result["bits_per_weight_overall"]:
        size += f" ({result['bits_per_weight']:.2f} where quantized)"
    facts = [("Model", result["model"]), ("Size", size), ("Data", display.data(result))]
    facts += [("Adapter", result["adapter"]), ("Also rounded", " and ".join(result["simulated"]))]
    facts += [(label, _with_error(result, key, style)) for key, (label, _, style) in _SCORES.items()]
    display.print_facts(display.results, [(label, value) for label, value in facts if value])


def _print_many(rows: list[dict[str, Any]], sample: dict[str, Any]) -> None:
    columns = {
        "Model": [row["model"] for row in rows],
        "Size": [display.size(row["bytes"]) for row in rows],
        "Bits/weight": [f"{row['bits_per_weight']:.2f}" for row in rows],
        "Overall": [f"{row['bits_per_weight_overall']:.2f}" for row in rows],
    }
    for key, (_, heading, style) in _SCORES.items():
        if heading:
            columns[heading] = ["" if row.get(key) is None else f"{row[key]:{style}}" for row in rows]
    columns["Adapter"] = [row["adapter"] or "" for row in rows]
    display.print_table(columns | {"Also rounded": [", ".join(row["simulated"]) for row in rows]})
    display.print_facts(display.results, [("Data", display.data(sample))])


def _print_tasks(rows: list[dict[str, Any]]) -> None:
    for task, metrics in rows[0]["tasks"].items():
        keys = [key for key in metrics if not key.endswith("_stderr")]
        if keys:
            columns = {key: [_with_error(row["tasks"][task], key, ".4f") for row in rows] for key in keys}
            display.results.print()
            display.print_table({f"Task {task}": [row["model"] for row in rows]} | columns)
