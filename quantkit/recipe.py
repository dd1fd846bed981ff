"""The recipe: every setting that changes the output, validated in one place."""

import difflib
import re
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from quantkit.errors import QuantkitError, gist

CONFIGS = Path(__file__).parent / "configs"
PER_CHANNEL = -1


class DataOptions(BaseModel):
    """Which tokens to run through the model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    dataset: str | None = Field(None, min_length=1)
    dataset_config: str | None = None
    split: str | None = None
    column: str | None = None
    samples: int | None = Field(None, ge=1, le=1 << 20)
    seq_len: int | None = Field(None, ge=2)

    @field_validator("dataset", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value


class Recipe(DataOptions):
    method: Literal["gptq", "rtn"] = "gptq"
    effort: Literal["fast"] = "fast"
    format: Literal["compressed-tensors"] = "compressed-tensors"
    bits: int = Field(4, ge=2, le=8)
    group_size: int | None = None
    symmetric: bool = True
    signed_scales: bool = True
    damping: float = Field(0.02, ge=0, le=1)
    seed: int = Field(0, ge=0)

    @field_validator("group_size", mode="before")
    @classmethod
    def _channel_by_name(cls, value: Any) -> Any:
        return PER_CHANNEL if value == "channel" else value

    @field_validator("group_size")
    @classmethod
    def _group_holds_weights(cls, value: int) -> int:
        if value < 2 and value != PER_CHANNEL:
            raise ValueError("Use a size such as 32, 64 or 128, or -1 for one group for each channel")
        return value

    @property
    def calibrated(self) -> bool:
        return self.method != "rtn"

    @property
    def scheme(self) -> str:
        return f"w{self.bits}a16"


Options = TypeVar("Options", bound=DataOptions)


def validate(kind: type[Options], settings: dict[str, Any]) -> Options:
    try:
        return kind.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name.lower(), kind.model_fields, n=1)
        hint = f"Did you mean '{near[0]}'?" if near else f"The settings are: {', '.join(kind.model_fields)}."
        raise QuantkitError(f"There is no setting '{name}'. {hint}")
    message = problem["msg"].removeprefix("Value error, ")
    raise QuantkitError(f"{name} cannot be {problem['input']!r}. {message}.")


def build_recipe(source: str | Path | None, options: dict[str, Any]) -> Recipe:
    """The recipe from a YAML file or a recipe's name, with `options` taking precedence."""
    given = {key: value for key, value in options.items() if value is not None}
    return validate(Recipe, _expand_scheme(_read(source) if source else {}) | _expand_scheme(given))


def _read(source: str | Path) -> dict[str, Any]:
    named = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}
    path = Path(source) if Path(source).is_file() else named.get(str(source))
    if path is None:
        raise QuantkitError(f"The recipe '{source}' is neither a file nor one of: {', '.join(named)}.")
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise QuantkitError(f"{path} is not valid YAML: {gist(error)}") from None
    if not isinstance(settings, dict):
        raise QuantkitError(f"{path} must hold settings such as 'bits: 4', one on each line.")
    return settings


def _expand_scheme(settings: dict[str, Any]) -> dict[str, Any]:
    if (scheme := settings.pop("scheme", None)) is None:
        return settings
    if not (match := re.fullmatch(r"w([2-8])a16", str(scheme).lower())):
        raise QuantkitError(f"There is no scheme '{scheme}'. Use w2a16 to w8a16.")
    if settings.setdefault("bits", int(match[1])) != int(match[1]):
        raise QuantkitError(f"The scheme {scheme} contradicts bits {settings['bits']}. Give only one of them.")
    return settings
