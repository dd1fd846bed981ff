"""quantkit serve"""

from contextlib import suppress
from typing import Annotated, Any

from typer import Option

import quantkit
from quantkit.cli import display, options


class _Announcer(display.Bar):
    def planned(self, summary: dict[str, Any]) -> None:
        key = "API key needed" if summary["key"] else "no key, so for this machine only"
        display.say(f"Serving {summary['model']} at {summary['url']} ({key}). Stop it with Ctrl-C.")
        if not summary["chat"]:
            self.note("The model has no chat template, so only /v1/completions works.")


def command(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(help="The key that clients must send. Prefer the variable, which ps hides.", envvar="QUANTKIT_API_KEY"),
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in the API. Default: its folder's or hub id.")] = None,
    max_length: Annotated[int | None, Option(help="The most tokens of prompt and answer. Default: 4096.")] = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    compile: options.Compile = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Try a model through OpenAI's chat and completions API. For production, use vLLM or SGLang."""
    arguments: dict[str, Any] = dict(locals())
    with suppress(KeyboardInterrupt):
        quantkit.serve(**arguments, progress=_Announcer())
