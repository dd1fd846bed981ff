"""The recipe: every setting that changes the output, validated in one place."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from quantkit import ggml
from quantkit.configs import CONFIGS
from quantkit.errors import QuantkitError, gist
from quantkit.schemes import PAROQUANT, PER_CHANNEL, SCHEMES, TRELLIS

_OF_SCHEME = ("activations", "scale_format", "group_size", "symmetric")  # settings that another scheme does not inherit
_AMOUNTS = ("bits", "target_bits", "target_size")
_USUAL_SCHEMES = {"fp8": "fp8-block", "mxfp4": "mxfp4", "bitsandbytes": "nf4", "qqq": "w4a8"}  # by format
SPAN = re.compile(r"(?P<first>-?\d+)(?P<range>\s*-\s*(?P<last>-?\d+)?)?")


def _group_holds_weights(size: int) -> int:
    if size < 2 and size != PER_CHANNEL:
        raise ValueError("Use a size such as 32, 64 or 128, or -1 for one group for each channel")
    return size


def _one_size(value: Any) -> Any:
    """pydantic reads only the start of a size, and so takes 1,200MB for one byte."""
    if isinstance(value, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", value):
        raise ValueError("Write a number without commas and then a unit, such as 1.5GB or 1200MiB")
    return value


def _whole(bits: Any) -> Any:
    if isinstance(bits, float) and bits % 1:
        raise ValueError("For an average, use --target-bits")
    return bits


def _listed(value: Any) -> Any:
    """A list, or text with commas, as a list of texts."""
    parts = value if isinstance(value, list | tuple | range) else str(value).split(",")
    return [str(part).strip() for part in parts]


def _spans_of_layers(spans: list[str]) -> list[str]:
    if not all(map(SPAN.fullmatch, spans)):
        raise ValueError("Write layers as in 0, 4-7, 28- or -1")
    return spans


def _plain(name: Any) -> str:
    return str(name).strip().lower().replace("_", "-")


def _suggestion(given: Any, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(given).lower(), known, n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


def _per_channel(size: Any) -> Any:
    if _plain(size) == "channel":
        return PER_CHANNEL
    if hint := _suggestion(size, ["channel"]):
        raise ValueError(f"It is not a size.{hint}")
    return size


FormatName = Literal[
    "compressed-tensors", "gptq", "gptq-v2", "awq", "fp8", "mxfp4", "modelopt", "exl3", "gguf", "bitsandbytes", "qqq",
    "paroquant",
]  # fmt: skip
Method = Annotated[Literal["gptq", "awq", "rtn", "fp8", "exl3", "paroquant"], BeforeValidator(_plain)]
Activations = Annotated[Literal["dynamic", "static", "none"], BeforeValidator(_plain)]
ScaleFormat = Annotated[Literal["float", "ue8m0"], BeforeValidator(_plain)]
Engine = Annotated[Literal["transformers", "vllm", "sglang", "exllamav3", "llama.cpp"], BeforeValidator(_plain)]
Effort = Annotated[Literal["fast", "balanced", "best"], BeforeValidator(_plain)]
Bits = Annotated[int, BeforeValidator(_whole), Field(ge=1, le=8)]  # only a trellis can have 1
GroupSize = Annotated[int, BeforeValidator(_per_channel), AfterValidator(_group_holds_weights)]
Rank = Annotated[int, Field(ge=1, le=512)]
Texts = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would take `adapter_rank: yes` for a rank of 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("It is not a switch: give it a value, or leave it out")
        return value


class DataOptions(Settings):
    """Which tokens to run through the model."""

    dataset: Annotated[str | None, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)] = Field(
        None, min_length=1
    )
    dataset_config: str | None = None
    split: str | None = None
    column: str | None = None
    samples: int | None = Field(None, ge=1, le=1 << 20)
    seq_len: int | None = Field(None, ge=2)


class Rule(Settings):
    """Other settings for the Linears that `match` and `layers` pick."""

    match: Texts = ["*"]
    layers: Annotated[Texts, AfterValidator(_spans_of_layers)] = ["0-"]
    method: Method | None = None
    scheme: str | None = None
    activations: Activations | None = None
    bits: Bits | None = None
    group_size: GroupSize | None = None
    symmetric: bool | None = None
    skip: bool | None = None

    @property
    def changes(self) -> dict[str, Any]:
        """A rule that says how to quantize a Linear also undoes an earlier skip. A scheme starts afresh."""
        given = self.model_dump(exclude={"match", "layers"}, exclude_none=True)
        fresh = dict.fromkeys(_OF_SCHEME) | {"symmetric": True} if self.scheme else {}
        return {"skip": False} | fresh | _expand_scheme(given) if given else {}

    @model_validator(mode="after")
    def _says_one_thing(self) -> "Rule":
        if not self.changes or (self.skip and len(self.changes) > 1):
            raise ValueError(
                "A rule sets either skip, or some of method, scheme, activations, bits, group_size and symmetric"
            )
        return self


class TableOptions(Settings):
    """For the table of tokens and the head."""

    part: Annotated[Literal["input", "output", "both"], BeforeValidator(_plain)] = "both"
    scheme: Literal["fp8"] | None = None
    bits: int = Field(8, ge=2, le=8)
    group_size: GroupSize | None = None
    method: Annotated[Literal["gptq", "rtn"], BeforeValidator(_plain)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_weights_alone(cls, given: Any) -> Any:
        if not isinstance(given, dict) or (scheme := given.get("scheme")) is None:
            return given
        if not re.fullmatch("w[2-8]a16|fp8(-?a16)?", _plain(scheme)):
            raise QuantkitError(f"A table or a head cannot have the scheme {scheme}. Use fp8, or give bits.")
        if _plain(scheme).startswith("fp8") and given.get("group_size") not in (None, PER_CHANNEL):
            raise QuantkitError("In fp8, each row of a table or a head has one scale. Leave out the group size.")
        return {key: value for key, value in _expand_scheme(given).items() if key != "activations"}


class RequantizeOptions(TableOptions, DataOptions):
    method: Annotated[Literal["gptq", "rtn"], BeforeValidator(_plain)] = "gptq"
    engine: Engine | None = None
    seed: int = Field(0, ge=0)

    @property
    def label(self) -> str:
        part = {"input": "table", "output": "head", "both": "embeddings"}[self.part]
        return f"{part}-{self.scheme or f'int{self.bits}'}"


class AdaptOptions(DataOptions):
    rank: Rank = 32
    effort: Annotated[Literal["fast", "balanced"], BeforeValidator(_plain)] = "balanced"
    seed: int = Field(0, ge=0)


class Recipe(DataOptions):
    """What is None here is settled by the plan, from the model and the data."""

    method: Method = "gptq"
    effort: Effort | None = None
    format: Annotated[FormatName, BeforeValidator(_plain)] = "compressed-tensors"
    engine: Engine | None = None
    scheme: str | None = None  # None for integers with 16-bit activations, which `bits` describes
    activations: Activations | None = None
    scale_format: ScaleFormat | None = None
    kv_cache: Annotated[Literal["fp8"], BeforeValidator(_plain)] | None = None
    bits: Bits = 4
    group_size: GroupSize | None = None
    symmetric: bool = True
    signed_scales: bool = True
    codebook: Annotated[Literal["mul1", "mcg", "3inst"], BeforeValidator(_plain)] | None = None
    head_bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 16] | None = None
    target_bits: float | None = Field(None, gt=0)
    target_size: Annotated[ByteSize, Field(gt=0), BeforeValidator(_one_size)] | None = None
    damping: float | None = Field(None, ge=0, le=1)
    rotate: bool | None = None
    seed: int = Field(0, ge=0)
    rules: list[Rule] | None = None
    embeddings: TableOptions | None = None
    adapter_rank: Rank | None = None

    @property
    def label(self) -> str:
        if self.target_size:
            return self.target_size.human_readable(decimal=True)
        if self.target_bits or self.scheme == TRELLIS:
            return f"{self.target_bits or self.bits:g}bpw"
        return f"{self.scheme}{'a16' * (self.activations == 'none')}" if self.scheme else f"w{self.bits}a16"

    @property
    def has_target(self) -> bool:
        return bool(self.target_bits or self.target_size)


class ConvertOptions(Settings):
    format: Annotated[Literal[FormatName, "dense"], BeforeValidator(_plain)]
    engine: Engine | None = None


def validate[Options: Settings](kind: type[Options], settings: dict[str, Any]) -> Options:
    try:
        return kind.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
    place, where, known = problem["loc"], "", list(kind.model_fields)
    if place[0] == "rules" and len(place) > 1:
        place, where, known = place[2:], f"Rule {int(place[1]) + 1}: ", list(Rule.model_fields)
    if place[:1] == ("embeddings",) and len(place) > 1:
        place, where, known = place[1:], "Embeddings: ", list(TableOptions.model_fields)
    name = str(place[0]) if place else "it"
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        hint = _suggestion(name, known) or f" The settings are: {', '.join(known)}."
        if kind is Recipe and name in Rule.model_fields and not where:
            hint = " It belongs in a rule: indent it under 'rules:', and start each rule with a dash."
        raise QuantkitError(f"{where}There is no setting '{name}'.{hint}")
    message = problem["msg"].removeprefix("Value error, ")
    hint = _suggestion(problem["input"], re.findall("'(.+?)'", message)) if problem["type"] == "literal_error" else ""
    raise QuantkitError(f"{where}{name} cannot be {problem['input']!r}. {message}{'.' * (message[-1] != '?')}{hint}")


def build_recipe(source: str | Path | None, options: dict[str, Any]) -> Recipe:
    """The recipe from a YAML file or a recipe's name, with `options` taking precedence."""
    given = {key: value for key, value in options.items() if value is not None}
    saved = _read(source) if source else {}
    for each in (saved, given):
        if len(amounts := [key for key in _AMOUNTS if each.get(key) is not None]) > 1:
            raise QuantkitError(f"{' and '.join(amounts)} contradict each other. Give only one of them.")
    if given.keys() & {*_AMOUNTS}:
        saved = {key: value for key, value in saved.items() if key not in _AMOUNTS[1:]}
    saved, given = _expand_scheme(saved), _expand_scheme(given)
    if given.get("scheme", saved.get("scheme")) != saved.get("scheme"):
        saved = {key: value for key, value in saved.items() if key not in _OF_SCHEME}
    settings = _with_embeddings(saved | given)
    in_gguf = next((name for bits, name in ggml.BY_BITS.items() if bits == settings.get("bits")), "q4_k_m")
    usual = (_USUAL_SCHEMES | {"gguf": in_gguf}).get(_plain(settings.get("format")))
    usual = usual or ("fp8" if _plain(settings.get("method")) == "fp8" else None)
    if usual and "scheme" not in settings and settings.get("bits") in (None, SCHEMES[usual][0].bits):
        settings = _expand_scheme(settings | {"scheme": usual})
    return validate(Recipe, _with_trellis(_with_own_format(settings)))


def _with_own_format(settings: dict[str, Any]) -> dict[str, Any]:
    """A scheme that only one format holds implies it. The method and the format paroquant imply each other."""
    name, implied = SCHEMES[settings.get("scheme")][0].name, {}
    if name:
        implied = {"format": "gguf" if name in ggml.TYPES else "bitsandbytes"}
    elif PAROQUANT in (_plain(settings.get("method")), _plain(settings.get("format"))):
        implied = {"format": PAROQUANT, "method": PAROQUANT}
    return implied | {key: value for key, value in settings.items() if value is not None or key not in implied}


def _with_trellis(settings: dict[str, Any]) -> dict[str, Any]:
    """exl3 is a method, a scheme and a format, and each implies the others."""
    implied = dict.fromkeys(("method", "scheme", "format"), TRELLIS)
    if all(_plain(settings.get(key)) != TRELLIS for key in implied):
        for key in (key for key in ("codebook", "head_bits") if settings.get(key) is not None):
            raise QuantkitError(f"{key} is for --method exl3.{' Use --embedding-bits.' * (key == 'head_bits')}")
        return settings
    if isinstance(tables := settings.get("embeddings"), dict):
        if _plain(tables.get("part", "input")) != "input":
            raise QuantkitError("With exl3, the embedding options are for the table alone. The head has --head-bits.")
        settings = settings | {"embeddings": tables | {"part": "input"}}
    return implied | {key: value for key, value in settings.items() if value is not None}


def _with_embeddings(settings: dict[str, Any]) -> dict[str, Any]:
    """`embedding_bits` and the like are short for the keys of `embeddings`, and take precedence."""
    short = {key: key.removeprefix("embedding_") for key in settings if key.startswith("embedding_")}
    if not short or not isinstance(long := settings.get("embeddings") or {}, dict):
        return settings
    given = {name: settings[key] for key, name in short.items()}
    stale = ("scheme", "bits", "group_size") if "scheme" in given else ("scheme",) if "bits" in given else ()
    merged = {key: value for key, value in long.items() if key not in stale} | given
    return {key: value for key, value in settings.items() if key not in short} | {"embeddings": merged}


class _Loader(yaml.SafeLoader):
    """Plain YAML would read `1:3` in base 60 and `010` in base 8, and keep only the last of two equal keys, which
    merges two rules whose dash is missing."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith(":int") and ":" in node.value:
            return node.value
        if node.tag.endswith(":int") and re.fullmatch(r"-?\d+", node.value):
            return int(node.value)
        if isinstance(node, yaml.MappingNode):
            keys = [key.value for key, _ in node.value]
            for key in (key for place, (key, _) in enumerate(node.value) if key.value in keys[:place]):
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_object(node, deep)


class _Dumper(yaml.SafeDumper):
    """A list of names or layers takes one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict) for item in sequence))


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, width=120)


def _read(source: str | Path) -> dict[str, Any]:
    named = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}
    path = file if (file := Path(source).expanduser()).is_file() else named.get(_plain(source))
    if path is None:
        hint = _suggestion(source, named)
        raise QuantkitError(f"The recipe '{source}' is neither a file nor one of: {', '.join(named)}.{hint}")
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except yaml.reader.ReaderError:
        raise QuantkitError(f"{path} is not plain UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date that does not exist
        raise QuantkitError(f"{path} is not valid YAML: {_yaml_problem(error)}") from None
    if not isinstance(settings, dict):
        raise QuantkitError(f"{path} must hold settings such as 'bits: 4', one on each line.")
    return {str(key): value for key, value in settings.items()}


def _yaml_problem(error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return gist(error)
    problem = ", ".join(filter(None, (error.context, error.problem)))
    hints = {
        "alias": " Put quotes around a pattern that starts with *.",
        r"'\\t'": " Use spaces, not tabs.",
        "mapping values|expected ':'": " Check the indentation, and that a plain space follows each colon up to there.",
    }
    hint = next((hint for sign, hint in hints.items() if re.search(sign, problem)), "")
    return f"{problem} in line {error.problem_mark.line + 1}.{hint}"


def _expand_scheme(settings: dict[str, Any]) -> dict[str, Any]:
    """With what the scheme's name implies, and that name as `SCHEMES` has it."""
    if (scheme := settings.get("scheme")) is None:
        return {key: value for key, value in settings.items() if key != "scheme"}
    name: str | None = _plain(scheme)
    if match := re.fullmatch(r"w([2-8])a16", str(name)):
        name, implied = None, dict[str, Any](bits=int(match[1]))
    elif name == TRELLIS:
        implied = {}
    elif (spelled := str(name).replace("-", "_")) in (*ggml.TYPES, *ggml.MIXES):
        name, implied = spelled, {"bits": SCHEMES[spelled][0].bits}
    elif (name := re.sub("-?a16$", "", str(name))) in SCHEMES:
        implied = {"bits": SCHEMES[name][0].bits} | ({} if name == _plain(scheme) else {"activations": "none"})
    else:
        known = [*filter(None, SCHEMES)]
        hint = _suggestion(scheme, [*known, *(f"w{bits}a16" for bits in range(2, 9))])
        raise QuantkitError(f"There is no scheme '{scheme}'. Use w2a16 to w8a16, {', '.join(known)}.{hint}")
    for key, value in implied.items():
        if settings.get(key) not in (None, value):
            raise QuantkitError(f"The scheme {scheme} contradicts {key} {settings[key]}. Give only one of them.")
    return settings | implied | {"scheme": name}
