"""The settings of one generation, and how they pick the next token."""

from typing import Annotated, Any

import torch
import transformers
from pydantic import BeforeValidator, Field
from torch import Tensor

from quantkit.errors import QuantkitError, gist
from quantkit.recipe import Settings

_COLDEST = 1e-5  # below this a temperature would overflow the logits, and means the likeliest token
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Sampling(Settings):
    """What is None comes from the model's generation config."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 turn it off
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    stop: Annotated[list[_Stop], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field([], max_length=16)


class Chooser:
    """Picks each token on the device, and never waits for it."""

    def __init__(self, sampling: Sampling, config: Any, prompt_length: int, device: torch.device) -> None:
        self._sampling, self._config, self._start = sampling, config, prompt_length
        temperature = sampling.temperature
        if temperature is None:
            asked = any(value is not None for value in (sampling.top_p, sampling.top_k, sampling.min_p))
            temperature = self._setting("temperature", 1.0) if config.do_sample or asked else 0.0
        self._random = None
        if temperature >= _COLDEST:
            self._random = torch.Generator(device)
            self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
        try:
            self._bans = self._processors(
                repetition_penalty=(1.0, transformers.RepetitionPenaltyLogitsProcessor),
                no_repeat_ngram_size=(0, transformers.NoRepeatNGramLogitsProcessor),
                bad_words_ids=([], transformers.NoBadWordsLogitsProcessor),
                suppress_tokens=([], lambda ids: transformers.SuppressTokensLogitsProcessor(ids, device)),
            )
            self._warpers = self._processors(
                temperature=(1.0, lambda value: transformers.TemperatureLogitsWarper(max(value, _COLDEST))),
                top_k=(0, lambda k: transformers.TopKLogitsWarper(k) if k > 0 else None),
                top_p=(1.0, transformers.TopPLogitsWarper),
                min_p=(0.0, transformers.MinPLogitsWarper),
                typical_p=(1.0, transformers.TypicalLogitsWarper),
            )
        except (TypeError, ValueError) as error:
            raise QuantkitError(f"The model's generation_config.json needs mending: {gist(error)}") from None
        self.broken = torch.tensor(False)  # whether the last logits held NaN or +Inf

    def _setting(self, name: str, neutral: Any) -> Any:
        values = (getattr(self._sampling, name, None), getattr(self._config, name, None), neutral)
        return type(neutral)(next(value for value in values if value is not None))

    def _processors(self, **kinds: tuple[Any, Any]) -> Any:
        """From each setting's neutral value and what applies any other."""
        values = ((self._setting(name, neutral), neutral, make) for name, (neutral, make) in kinds.items())
        made = (make(value) for value, neutral, make in values if value != neutral)
        return [processor for processor in made if processor is not None]

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        self.broken = (~logits.max().isfinite()).to("cpu", non_blocking=True)  # it arrives before the token
        for processor in self._bans:
            logits = processor(ids, logits)
        presence, frequency = self._sampling.presence_penalty, self._sampling.frequency_penalty
        if presence or frequency:  # as OpenAI defines them: over the answer, not the prompt
            answer = ids[:, self._start :]
            counts = torch.zeros_like(logits).scatter_add_(1, answer, torch.ones_like(answer, dtype=logits.dtype))
            logits = logits - frequency * counts - presence * counts.sign()
        if self._random is None:
            return logits.argmax(-1)
        for processor in self._warpers:
            logits = processor(ids, logits)
        # A draw from the softmax. `multinomial` would answer NaN with an assertion that ends all use of a GPU.
        waits = torch.empty_like(logits).exponential_(generator=self._random).clamp_(min=1e-30)
        return (logits.softmax(-1) / waits).argmax(-1)
