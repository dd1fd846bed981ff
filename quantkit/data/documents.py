"""A record's content, checked: text, a conversation or token ids."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.data.sources import Record
from quantkit.errors import QuantkitError, some

COLUMNS = ("input_ids", "messages", "text")


@dataclass(frozen=True)
class Document:
    """Exactly one of `text`, `messages` and `ids` is set."""

    where: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None
    ids: Sequence[int] | None = None


def documents(records: Iterable[Record], column: str | None, vocabulary: int) -> Iterator[Document]:
    """Blank and null rows are passed over. Any other row that cannot be used is an error."""
    wanted = [column.strip().lower()] if column else COLUMNS
    for where, row in records:
        if row is None or row == {}:
            continue
        cells = (
            {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {wanted[-1]: row}
        )
        if not (present := [name for name in wanted if name in cells]):
            raise QuantkitError(
                f"{where} has no column named {' or '.join(wanted)}. Its columns are {some(map(repr, row), 12)}. "
                "Name one with --column."
            )
        if name := next((name for name in present if not _blank(cells[name])), None):
            yield _document(where, name, cells, vocabulary)


def _blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _document(where: str, name: str, cells: dict[str, Any], vocabulary: int) -> Document:
    value = _unquote(where, name, cells[name]) if name in ("input_ids", "messages") else cells[name]
    if isinstance(value, str):
        return Document(where, text=value)
    if isinstance(value, list) and all(type(item) is int for item in value):
        mask = _unquote(where, "attention_mask", cells.get("attention_mask"))
        if mask:
            if not isinstance(mask, list) or len(mask) != len(value):
                raise QuantkitError(f"{where}: attention_mask must have one entry for each token.")
            value = [token for token, real in zip(value, mask, strict=True) if real]
        return Document(where, ids=array("i", checked_ids(where, value, vocabulary)))
    if isinstance(value, list) and all(isinstance(item, dict) and item.get("role") for item in value):
        # Tables fill absent keys with nulls, which templates take for values.
        turns = [{"content": ""} | {key: item for key, item in turn.items() if item is not None} for turn in value]
        if any(turn["content"] or turn.get("tool_calls") for turn in turns):
            return Document(where, messages=turns, tools=_unquote(where, "tools", cells.get("tools")) or None)
    raise QuantkitError(
        f"{where}: '{name}' must be text, a list of token ids, or a list of messages with a role and content."
    )


def _unquote(where: str, name: str, value: Any) -> Any:
    """A list that a table stores as JSON text."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        parsed = None
    if not isinstance(parsed, list):
        raise QuantkitError(f"{where}: '{name}' must be a list, written as JSON.")
    return parsed


def checked_ids(where: str, ids: list[int], vocabulary: int) -> list[int]:
    if ids and (min(ids) < 0 or max(ids) >= vocabulary):
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise QuantkitError(
            f"{where}: the token id {bad} is outside the model's vocabulary of {vocabulary}. "
            "Was it made with another tokenizer?"
        )
    return ids
