"""OpenAI's requests and responses."""

import json
import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from quantkit.generation.choice import Sampling
from quantkit.generation.generator import Prompt
from quantkit.serving.access import Refusal

# These do not change the answer. Nor do the next, at these values, which many clients always send.
_IGNORED = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "parallel_tool_calls", "include_obfuscation", "annotations",
)  # fmt: skip
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1], "best_of": [1], "echo": [False], "suffix": [""], "logprobs": [False], "top_logprobs": [0],
    "logit_bias": [{}], "tools": [[]], "tool_calls": [[]], "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}], "modalities": [["text"]],
}  # fmt: skip


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # By `repr`, because `logprobs: 0` asks for something and `logprobs: false` does not.
        idle = {key for key, values in _NEUTRAL.items() if repr(given.get(key)) in map(repr, values)}
        return {key: value for key, value in given.items() if value is not None and key not in (*idle, *_IGNORED)}


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of text are supported")
        return "\n".join(part["text"] for part in content)


class _StreamOptions(_Strict):
    include_usage: bool = False


class Request(_Strict, Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def task(self) -> tuple[Prompt, Sampling]:
        raise NotImplementedError


class ChatRequest(Request):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=2048, fail_fast=True)]
    max_completion_tokens: int | None = Field(None, ge=1)

    def task(self) -> tuple[Prompt, Sampling]:
        turns = [message.model_dump(exclude_none=True) for message in self.messages]
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        return turns, self.model_copy(update={"max_tokens": self.max_completion_tokens or self.max_tokens})


class CompletionRequest(Request):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            (prompt,) = prompt
        if not isinstance(prompt, str | list) or (isinstance(prompt, list) and set(map(type, prompt)) - {int}):
            raise ValueError("give one text or one list of token ids in each request")
        return prompt

    def task(self) -> tuple[Prompt, Sampling]:
        return self.prompt, self


def parse(kind: type[Request], body: bytes) -> Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    param = ".".join(map(str, problem["loc"]))[:200] or None
    if problem["type"] == "extra_forbidden":
        raise Refusal(400, f"This server does not support {param}. Leave it out.", "unsupported_parameter", param)
    raise Refusal(400, f"{param or 'The body'}: {problem['msg'].removeprefix('Value error, ')}.", param=param)


class Reply:
    """One answer, whole or as server-sent events. A `result` is what `Generator.run` returns."""

    def __init__(self, model: str, request: Request) -> None:
        self._chat, self._counts = isinstance(request, ChatRequest), request.stream_options.include_usage
        kind = "chat.completion" + ".chunk" * request.stream if self._chat else "text_completion"
        name = f"{'chat' * self._chat}cmpl-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, result: dict[str, Any]) -> dict[str, Any]:
        text = result["text"]
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return self._with_choice(content, result["finish_reason"]) | {"usage": _usage(result)}

    def opening(self) -> str:
        return self._chunk({"role": "assistant", "content": ""}) if self._chat else ""

    def piece(self, text: str) -> str:
        return self._chunk({"content": text})

    def closing(self, result: dict[str, Any]) -> str:
        usage = event(self._head | {"choices": [], "usage": _usage(result)}) if self._counts else ""
        return self._chunk({}, result["finish_reason"]) + usage + "data: [DONE]\n\n"

    def _chunk(self, delta: dict[str, str], reason: str | None = None) -> str:
        return event(self._with_choice({"delta": delta} if self._chat else {"text": delta.get("content", "")}, reason))

    def _with_choice(self, content: dict[str, Any], reason: str | None) -> dict[str, Any]:
        return self._head | {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _usage(result: dict[str, Any]) -> dict[str, int]:
    counts = {key: result[key] for key in ("prompt_tokens", "completion_tokens")}
    return counts | {"total_tokens": sum(counts.values())}
