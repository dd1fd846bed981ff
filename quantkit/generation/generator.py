"""A model that answers prompts, one at a time, for `generate` and `serve`."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from quantkit.data.documents import checked_ids
from quantkit.data.encoder import Encoder
from quantkit.errors import QuantkitError
from quantkit.formats.contents import read_contents
from quantkit.generation.choice import Chooser, Sampling
from quantkit.generation.text import TextStream
from quantkit.model.checkpoint import open_checkpoint
from quantkit.model.stream import StreamedModel
from quantkit.runtime.decoding import Decoder
from quantkit.runtime.loading import load

Prompt = str | list[dict[str, Any]] | list[int]  # a text, a conversation or token ids


class TooLong(QuantkitError):
    """The prompt and the answer asked for do not fit."""


@dataclass(frozen=True)
class Job:
    ids: list[int]
    chat: bool
    sampling: Sampling
    most: int  # tokens in the answer, unless the settings or the model's config say


class Generator:
    """It can `prepare` jobs before `load` reads any weight. `run` must always be called from one thread."""

    def __init__(self, model: str | Path, trust_remote_code: bool, max_length: int | None = None) -> None:
        checkpoint = open_checkpoint(model)
        dense = read_contents(checkpoint, trust_remote_code).dense()
        empty = StreamedModel(dense, torch.device("cpu"), torch.float32, trust_remote_code)
        self.name, self._folder, self._trust_remote_code = checkpoint.name, checkpoint.folder, trust_remote_code
        self.max_length = min(filter(None, (empty.positions, max_length)), default=None)
        self._encoder = Encoder(checkpoint.folder, empty.vocabulary, trust_remote_code)
        self.chats = bool(self._encoder.tokenizer.chat_template)
        self._encoder.prompt("a")  # the first call may set up the tokenizer, which is not safe beside other threads

    def load(self, device: str | None, dtype: str | None, compile: bool, adapter: str | Path | None = None) -> None:
        self._model = load(
            self._folder, adapter=adapter, device=device, dtype=dtype, trust_remote_code=self._trust_remote_code
        )
        self._compile = compile

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model, compile=self._compile)

    @cached_property
    def _ends(self) -> set[int]:
        listed = self._model.generation_config.eos_token_id
        return {*(listed if isinstance(listed, list) else [listed]), self._encoder.tokenizer.eos_token_id} - {None}

    def prepare(self, prompt: Prompt, sampling: Sampling, most: int) -> Job:
        given: Any = prompt
        if isinstance(prompt, list) and all(isinstance(token, int) for token in prompt):
            ids, chat = checked_ids("The prompt", given, self._encoder.vocabulary), False
        elif (chat := not isinstance(prompt, str)) and not self.chats:
            raise QuantkitError(f"{self.name} has no chat template. Give it plain text to complete instead.")
        else:
            ids = self._encoder.prompt(given)
        if not ids:
            raise QuantkitError("The prompt is empty. Give the model something to go on from.")
        if self.max_length and len(ids) + (sampling.max_tokens or 1) > self.max_length:
            answer = f" and up to {sampling.max_tokens:,} of answer" if sampling.max_tokens else " and an answer"
            raise TooLong(
                f"{len(ids):,} tokens of prompt{answer} exceed the limit of {self.max_length:,}. "
                "Shorten the prompt, or ask for fewer tokens."
            )
        return Job(ids, chat, sampling, most)

    def run(self, job: Job, emit: Callable[[str], object]) -> dict[str, Any]:
        """`emit` gets the new text, often none, after every token. It may raise to end the generation."""
        config, sampling = self._model.generation_config, job.sampling
        limit = sampling.max_tokens or config.max_new_tokens or job.most
        limit = min(limit, self.max_length - len(job.ids)) if self.max_length else limit
        choose = Chooser(sampling, config, len(job.ids), self._model.device)
        stream = TextStream(self._encoder.tokenizer, [] if job.chat else job.ids, sampling.stop)
        pieces, times, ended = [], [time.perf_counter()], False
        try:
            with closing(self._decoder.tokens(job.ids, limit, choose)) as tokens:
                for token in tokens:
                    times.append(time.perf_counter())
                    if choose.broken:
                        raise QuantkitError("The logits are not finite. Try --dtype float32, or check the weights.")
                    if ended := token in self._ends:
                        break
                    pieces.append(stream.add(token))
                    emit(pieces[-1])
                    if stream.stopped:
                        break
        except torch.OutOfMemoryError:
            raise QuantkitError("The device has no memory for so many tokens. Ask for fewer.") from None
        pieces.append(stream.finish())
        emit(pieces[-1])
        return {
            "model": self.name,
            "text": "".join(pieces),
            "chat": job.chat,
            "finish_reason": "stop" if ended or stream.stopped else "length",
            "prompt_tokens": len(job.ids),
            "completion_tokens": len(times) - 1,
            "seconds_to_first_token": times[1] - times[0],
            "tokens_per_second": (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None,
        }
