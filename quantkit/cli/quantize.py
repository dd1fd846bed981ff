"""quantkit quantize"""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import quantkit
from quantkit.cli import display, options
from quantkit.cli.adapt import errors
from quantkit.cli.requantize import table_facts
from quantkit.errors import some

_RECIPE, _TABLES = "Recipe", "Table of tokens and head (any of these quantizes them too)"
_SCHEMES = (
    "w2a16 to w8a16, w8a8, w4a8, fp8, fp8-tensor, fp8-block, mxfp8, mxfp4, nvfp4 or nf4. "
    "A float scheme with a16 after it, as nvfp4a16, is weight-only. Default: w4a16. "
    "For GGUF: q4_0, q5_0, q5_1, q8_0, q4_k, q5_k, q6_k, q4_k_s, q4_k_m (default), q5_k_s or q5_k_m."
)


def command(
    model: options.Model,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: NAME-SCHEME-METHOD, here.")] = None,
    method: Annotated[
        str | None,
        Option(help="gptq (default), awq, rtn, fp8 (rtn for FP8), exl3 or paroquant.", rich_help_panel=_RECIPE),
    ] = None,
    effort: Annotated[
        str | None, Option(help="fast, balanced or best. Default: balanced; fast for awq.", rich_help_panel=_RECIPE)
    ] = None,
    scheme: Annotated[str | None, Option(help=_SCHEMES, rich_help_panel=_RECIPE)] = None,
    activations: Annotated[
        str | None, Option(help="dynamic, static or none. Default: the scheme's usual ones.", rich_help_panel=_RECIPE)
    ] = None,
    scale_format: Annotated[
        str | None, Option(help="Of FP8 weights: float (default), or ue8m0 for powers of two.", rich_help_panel=_RECIPE)
    ] = None,
    kv_cache: Annotated[
        str | None, Option(help="fp8: calibrate scales for a quantized cache.", rich_help_panel=_RECIPE)
    ] = None,
    bits: Annotated[
        float | None, Option(help="2 to 8, or 1 for exl3. Default: 4.", metavar="INTEGER", rich_help_panel=_RECIPE)
    ] = None,
    target_bits: Annotated[
        float | None, Option(help="Mix widths, to at most this many bits for each weight.", rich_help_panel=_RECIPE)
    ] = None,
    target_size: Annotated[
        str | None, Option(help="Mix widths, to a folder of at most this size: 12GB, 800MiB.", rich_help_panel=_RECIPE)
    ] = None,
    codebook: Annotated[
        str | None, Option(help="Of exl3: mul1 (default), mcg or 3inst.", rich_help_panel=_RECIPE)
    ] = None,
    head_bits: Annotated[
        int | None, Option(help="Of exl3: 1 to 8, or 16 for a dense head. Default: 6.", rich_help_panel=_RECIPE)
    ] = None,
    group_size: Annotated[
        int | None,
        Option(help="Weights for each scale; -1 for per channel. Default: 128, 64 or 32.", rich_help_panel=_RECIPE),
    ] = None,
    symmetric: Annotated[
        bool | None, Option("--symmetric/--asymmetric", help="Default: symmetric.", rich_help_panel=_RECIPE)
    ] = None,
    rotate: Annotated[
        bool | None,
        Option(
            help="Fold in a Hadamard rotation. Default: only with best, if it costs no space.", rich_help_panel=_RECIPE
        ),
    ] = None,
    format: Annotated[
        str | None, Option(help=f"{options.FORMATS}, gguf, bitsandbytes. Default: the first.", rich_help_panel=_RECIPE)
    ] = None,
    engine: Annotated[
        str | None,
        Option(help=options.ENGINE, rich_help_panel=_RECIPE),
    ] = None,
    recipe: Annotated[
        str | None, Option(help="A YAML file or a recipe's name. Options take precedence.", rich_help_panel=_RECIPE)
    ] = None,
    adapter_rank: Annotated[
        int | None, Option(help="Also fit a LoRA adapter of this rank to the errors.", rich_help_panel=_RECIPE)
    ] = None,
    embedding_bits: Annotated[int | None, Option(help="2 to 8. Default: 8.", rich_help_panel=_TABLES)] = None,
    embedding_scheme: Annotated[str | None, Option(help="fp8, in place of integers.", rich_help_panel=_TABLES)] = None,
    embedding_group_size: Annotated[int | None, Option(help="As --group-size.", rich_help_panel=_TABLES)] = None,
    embedding_method: Annotated[
        str | None, Option(help="gptq or rtn. Default: gptq if the layers are calibrated.", rich_help_panel=_TABLES)
    ] = None,
    embedding_part: Annotated[
        str | None,
        Option("--embedding-part", "--part", help="input, output or both (default).", rich_help_panel=_TABLES),
    ] = None,
    dataset: options.Dataset = None,
    dataset_config: options.DatasetConfig = None,
    split: options.Split = None,
    column: options.Column = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    seed: options.Seed = None,
    device: options.Device = None,
    devices: Annotated[
        str | None, Option(help="Share the job among GPUs of this host: all, or numbers such as 0,1.")
    ] = None,
    max_memory: options.MaxMemory = None,
    max_kl: options.MaxKl = None,
    force: options.Force = False,
    sync: options.Sync = True,
    strict: Annotated[bool, Option("--strict", help="Fail if any module needs a fallback.")] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Quantize a model. Run the same command again to resume an interrupted run."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    distributed = "TORCHELASTIC_RUN_ID" in os.environ
    with display.resumable(), _Display() as progress:
        report = quantkit.quantize(**arguments, distributed=distributed, progress=progress)
    if not distributed or os.environ["RANK"] == "0":
        display.print_report(report, json, _facts)


def _sizes(report: dict[str, Any]) -> str:
    return (
        f"{display.size(report['source_bytes'])} -> {display.size(report['output_bytes'])}, "
        f"{report['bits_per_weight']:.2f} bits for each quantized weight ({report['quantized_share']:.0%} of all)"
    )


class _Display(display.Bar):
    def planned(self, summary: dict[str, Any]) -> None:
        recipe, self._layers = summary["recipe"], summary["layers"]
        effort = f" at effort {recipe['effort']}" if {*summary["methods"]} - {"rtn", "fp8"} else ""
        method = f"{' and '.join(summary['methods'])}{effort}{', rotated' * recipe['rotate']}"
        ranks = f", {summary['ranks']} ranks" * (summary["ranks"] > 1)
        facts = [
            ("Model", f"{summary['model']}: {summary['layers']} layers, {summary['linears']} Linears to quantize"),
            ("Method", f"{method}, {display.grids(summary['schemes'])}" + ", FP8 cache" * ("kv_cache" in recipe)),
            *table_facts(summary["tables"]),
            ("Data", display.data(summary["data"]) if summary["data"] else "none needed"),
            ("Device", f"{summary['device']} ({summary['kernels']} kernels){ranks}"),
            ("Size", _sizes(summary)),
            ("Output", f"{summary['output']} ({recipe['format']})"),
            *display.engines(summary["engines"]),
        ]
        self.announce(facts, summary["notes"])
        if summary["resumed_layers"]:
            display.say(f"Resuming: {summary['resumed_layers']} of {summary['layers']} layers are finished.")

    def layer_finished(self, index: int, modules: list[dict[str, Any]]) -> None:
        if not modules:
            return
        worst = max(modules, key=lambda module: module["error"])
        mean = sum(module["error"] for module in modules) / len(modules)
        line = f"Layer {index + 1:>{len(str(self._layers))}}/{self._layers}  mean error {mean:6.2%}"
        line += f"  worst {worst['error']:6.2%} in {worst['name'].rpartition('.')[2]:<10}"
        if fallbacks := sum(bool(module["fallback"]) for module in modules):
            line += f"  {fallbacks} fallbacks"
        display.say((line if display.messages.is_terminal else f"{line}  {self.time_left(index + 1)}").rstrip())


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    worst = max(report["modules"], key=lambda module: module["error"])
    fallbacks = [f"{name} ({reason})" for name, reason in report["fallbacks"].items()]
    facts = [
        ("Size", _sizes(report)),
        ("Worst error", f"{worst['error']:.2%} in {worst['name']}"),
        *table_facts(report["tables"]),
        ("Fallbacks", f"{len(fallbacks)} of {report['linears']}: {some(fallbacks)}" if fallbacks else "none"),
    ]
    if tokens := sorted(report["tokens_per_expert"].values()):
        spread = f"{tokens[0]:,} to {tokens[-1]:,} tokens each, median {tokens[len(tokens) // 2]:,}"
        facts.append(("Experts", f"{len(tokens):,}: {spread}; {tokens.count(0):,} had none"))
    if adapter := report["adapter"]:
        size = display.size(adapter["bytes"])
        facts.append(("Adapter", f"{adapter['folder']}, {size}; mean error {errors(report['modules'])}"))
        facts.append(("", "quantkit applies it by itself. Other loaders need it named, as a PEFT adapter"))
    if report["file"]:
        facts.append(("Run with", shlex.join(["llama-cli", "-m", str(Path(report["output"], report["file"]))])))
    elif report["engines"]["transformers"]["loads"]:
        facts.append(("Load with", f"transformers.{report['loader']}.from_pretrained({report['output']!r})"))
    else:
        facts += display.engines(report["engines"])
    return facts
