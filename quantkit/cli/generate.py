"""quantkit generate"""

import sys
from typing import Annotated, Any

from typer import Argument, Option

import quantkit
from quantkit.cli import display, options


def _sampling(help: str) -> Any:
    return Option(help=help, rich_help_panel="Sampling (defaults come from the model's generation config)")


def command(
    model: options.Model,
    prompt: Annotated[str, Argument(help="The text, or - to read it from stdin.", metavar="PROMPT")],
    system: Annotated[str | None, Option(help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    max_tokens: Annotated[int | None, _sampling("The most tokens in the answer. Otherwise 1024.")] = None,
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.")] = None,
    top_p: Annotated[float | None, _sampling("Draw from the likeliest tokens that make up this probability.")] = None,
    top_k: Annotated[int | None, _sampling("Draw from this many tokens; 0 for all.")] = None,
    min_p: Annotated[float | None, _sampling("Leave out tokens below this share of the top probability.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, it discourages tokens already seen.")] = None,
    seed: Annotated[int | None, _sampling("Makes a draw repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("End before this text. May be given several times.")] = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    compile: options.Compile = False,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Stream a model's answer to a prompt, and measure its tokens per second."""
    arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    if prompt == "-":
        arguments["prompt"] = sys.stdin.buffer.read().decode(errors="surrogateescape")
    if json:
        display.print_json(quantkit.generate(**arguments))
        return
    result = quantkit.generate(**arguments, on_text=display.print_piece)
    display.print_piece("\n")
    count, rate = result["completion_tokens"], result["tokens_per_second"]
    speed = f" at {rate:.1f} tokens per second" if rate else ""
    first = f"the first after {result['seconds_to_first_token']:.2f} s, from a prompt of {result['prompt_tokens']:,}"
    display.say(f"{count:,} token{'s' * (count != 1)}{speed}; {first}", "dim")
    if result["finish_reason"] == "length":
        display.say("The answer was cut off by --max-tokens, or by the end of the model's context.", "dim")
