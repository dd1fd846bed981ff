"""`quantkit.generate`: one answer from a model whose weights stay packed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.generation.choice import Sampling
from quantkit.generation.generator import Generator, Prompt
from quantkit.recipe import validate

MOST_TOKENS = 1024


def generate(
    model: str | Path,
    prompt: Prompt,
    *,
    system: str | None = None,
    raw: bool = False,
    on_text: Callable[[str], object] | None = None,
    adapter: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    compile: bool = False,
    trust_remote_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Answer a text as a user's turn, or continue it if `raw` or the model has no chat template.

    `prompt` may also be a list of messages or of token ids, `settings` are the fields of `Sampling`, and `on_text`
    gets each piece of the answer as it comes.
    """
    sampling = validate(Sampling, settings)
    if system is not None and (raw or not isinstance(prompt, str)):
        raise QuantkitError("--system goes with a text that is answered as a chat. Leave it out, or leave out --raw.")
    generator = Generator(model, trust_remote_code)
    if isinstance(prompt, str) and not raw and (generator.chats or system is not None):
        turns = {"system": system, "user": prompt}
        prompt = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
    job = generator.prepare(prompt, sampling, MOST_TOKENS)
    generator.load(device, dtype, compile, adapter)
    return generator.run(job, lambda text: on_text and text and on_text(text))
