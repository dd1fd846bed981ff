"""A record's content, checked: text, a conversation or token ids."""

import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from quantkit.data.sources import Record
from quantkit.errors import QuantkitError, some

COLUMNS = ("input_ids", "messages", "text")
_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")  # a conversation in a table's cell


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
    wanted = [_plain(column)] if column else COLUMNS
    for where, row in records:
        if row is None or row == {}:
            continue
        cells = _by_name(where, row, wanted) if isinstance(row, dict) else {wanted[-1]: row}
        if not (present := [name for name in wanted if name in cells]):
            raise QuantkitError(
                f"{where} has no column named {' or '.join(wanted)}. Its columns are {some(map(repr, row), 12)}. "
                "Name one with --column. A table must start with its header."
            )
        if name := next((name for name in present if not _blank(cells[name])), None):
            yield _document(where, name, cells, vocabulary)


@lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _by_name(where: str, row: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if _blank(cells.get(name := _plain(key))):
            cells[name] = value
        elif name in wanted and not _blank(value):
            raise QuantkitError(f"{where} has two columns named {name}. Rename one.")
    return cells


def _blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # an empty cell of pandas
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _document(where: str, name: str, cells: dict[str, Any], vocabulary: int) -> Document:
    value = cells[name]
    if name in ("input_ids", "messages") or (name != "text" and isinstance(value, str) and _CHAT.match(value)):
        value = _unquote(where, name, value)
    if isinstance(value, str):
        return Document(where, text=value)
    if isinstance(value, list) and all(type(item) is int for item in value):
        mask = _unquote(where, "attention_mask", cells.get("attention_mask"))
        if not _blank(mask):
            if not isinstance(mask, list) or len(mask) != len(value) or not {*map(type, mask)} <= {int, bool, float}:
                raise QuantkitError(f"{where}: attention_mask must have one number for each token.")
            value = [token for token, real in zip(value, mask, strict=True) if real]
        return Document(where, ids=array("i", checked_ids(where, value, vocabulary)))
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        turns = [*map(_turn, value)]
        if all(turn["role"] for turn in turns) and any(turn["content"] or turn.get("tool_calls") for turn in turns):
            tools = _unquote(where, "tools", cells.get("tools"))
            return Document(where, messages=turns, tools=None if _blank(tools) else tools)
    raise QuantkitError(
        f"{where}: '{name}' must be text, a list of integer token ids, or a list of messages with role and content."
    )


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    """Tables fill absent keys with nulls, which templates take for values. Templates know roles in lower case only."""
    turn = {"content": ""} | {_plain(key): item for key, item in message.items() if item is not None}
    return turn | {"role": role.strip().lower() if isinstance(role := turn.get("role"), str) else ""}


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
