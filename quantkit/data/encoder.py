"""Documents to token ids, with the model's own tokenizer and chat template."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from quantkit.data.documents import Document, checked_ids
from quantkit.errors import QuantkitError, gist

_TOKENIZER_FILES = ("tokenizer.json", "*.model", "vocab*", "*tiktoken*", "tekken.json")
_FIXED_DAY = datetime(2025, 1, 1)
_USUAL_ROLES = ("system", "user", "assistant", "tool", "ipython", "function")  # whose content templates may rewrite


def _left_out(document: Document, text: str) -> str | None:
    """Many templates pass over a role that they do not know."""
    odd = (turn for turn in document.messages or () if turn["role"] not in _USUAL_ROLES)
    lost = (turn for turn in odd if isinstance(turn["content"], str) and turn["content"].strip() not in text)
    return next((turn["role"] for turn in lost), None)


class Encoder:
    """The tokenizer is loaded on first use, so rows of token ids need none."""

    def __init__(self, folder: Path, vocabulary: int, trust_remote_code: bool) -> None:
        self.folder, self.vocabulary, self._trust_remote_code = folder, vocabulary, trust_remote_code

    @cached_property
    def tokenizer(self) -> Any:
        # Without any file, transformers makes up an empty tokenizer from the model type.
        if not any(any(self.folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            raise QuantkitError(f"{self.folder} has no tokenizer. Add its files, or give rows of input_ids.")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self._trust_remote_code)
        except Exception as error:
            raise QuantkitError(f"The tokenizer in {self.folder} cannot be loaded: {gist(error)}") from error

    @cached_property
    def start(self) -> list[int]:
        """What a row begins with: BOS if the tokenizer adds one, else nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if bos is not None and self.tokenizer("a")["input_ids"][:1] == [bos] else []

    @cached_property
    def separator(self) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return [eos] if eos is not None and eos < self.vocabulary else []

    def encode(self, document: Document, any_form: bool = False, most_chars: int | None = None) -> list[int]:
        """The tokens that follow `start`. With `any_form`, a conversation may do without the template."""
        return self._ids(document.where, (document.text or self._render(document, any_form))[:most_chars])

    def prompt(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """What a model goes on from: a text, or a conversation up to the start of the next answer."""
        if not isinstance(prompt, str):
            try:
                prompt = str(self.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True))
            except Exception as error:
                raise QuantkitError(f"The model's chat template refuses this conversation: {gist(error)}") from None
        return self.start + self._ids("The prompt", prompt)

    def _ids(self, where: str, text: str) -> list[int]:
        try:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        except (TypeError, UnicodeError):
            raise QuantkitError(f"{where}: the text is not valid Unicode. Fix or remove it.") from None
        while self.start and ids[:1] == self.start:
            del ids[0]
        return checked_ids(where, ids, self.vocabulary)

    def _render(self, document: Document, any_form: bool) -> str:
        problem = "the model has no chat template. Give text rows instead"
        if self.tokenizer.chat_template:
            try:
                # Some templates print today's date, which would change the data from one day to the next.
                text = self.tokenizer.apply_chat_template(
                    document.messages, tools=document.tools, tokenize=False, strftime_now=_FIXED_DAY.strftime
                )
            except Exception as error:
                problem = f"the model's chat template refuses this conversation ({gist(error)})"
            else:
                if not (role := _left_out(document, text)):
                    return text
                problem = f"the model's chat template leaves out the role {role!r}. Rename it, as to user or assistant"
        if not any_form:
            raise QuantkitError(f"{document.where}: {problem}.")
        return "\n\n".join(
            f"{turn['role'].title()}: {turn['content']}{json.dumps(turn['tool_calls']) if 'tool_calls' in turn else ''}"
            for turn in document.messages or ()
        )
