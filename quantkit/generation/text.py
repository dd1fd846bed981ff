"""Tokens to text as they come: only whole characters, and nothing that may turn out to begin a stop string."""

from functools import partial
from typing import Any


class TextStream:
    def __init__(self, tokenizer: Any, context: list[int], stops: list[str]) -> None:
        """`context` is what the text continues, since some tokenizers drop the space before a first word."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._before, self._new = context, list[int]()
        self._stops, self._held = stops, ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that can be shown now."""
        self._new.append(token)
        text = self._fresh()
        whole = text.rstrip("\ufffd")  # which stands for the bytes of a character that is not complete
        if not text or (whole != text and self._first_stop(self._held + whole) is None):
            return ""
        self._before, self._new = self._new, []
        return self._release(text, last=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._fresh(), last=True)

    def _fresh(self) -> str:
        return self._decode(self._before + self._new)[len(self._decode(self._before)) :]

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _release(self, text: str, last: bool) -> str:
        text = self._held + text
        if (end := self._first_stop(text)) is not None:
            self.stopped = True
        else:
            begun = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            end = len(text) if last else next(begun, len(text))
        self._held = text[end:]
        return text[:end]
