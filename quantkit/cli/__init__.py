"""The command line. It only parses and prints, and imports torch only once a command runs."""

import os
import sys

import typer

from quantkit.cli import adapt, convert, evaluate, generate, inspect, quantize, requantize, serve
from quantkit.cli.display import say
from quantkit.errors import QuantkitError

app = typer.Typer(
    help="Quantize language models, one layer at a time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("quantize")(quantize.command)
app.command("eval")(evaluate.command)
app.command("inspect")(inspect.command)
app.command("convert")(convert.command)
app.add_typer(requantize.app, name="requantize")
app.command("adapt")(adapt.command)
app.command("generate")(generate.command)
app.command("serve")(serve.command)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="quantkit")
    except (QuantkitError, OSError) as error:
        say(f"Error: {error}", "red")
        sys.exit(1)
