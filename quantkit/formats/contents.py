"""What a checkpoint holds, whichever tool wrote it: its quantized Linears, its cache's scales and all the rest."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError, gist
from quantkit.formats import every_format, modelopt, own
from quantkit.formats.codec import Codec, Linear, Shape
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import KEY, Config, Format, Unreadable
from quantkit.formats.gptq import CODES
from quantkit.formats.table import is_transposed_table
from quantkit.grids import Grid
from quantkit.levels import FP8
from quantkit.model.checkpoint import CONFIG, Checkpoint, read_json
from quantkit.model.shards import Derived, Entry, require_finite
from quantkit.model.stream import StreamedModel
from quantkit.rings import padded
from quantkit.trellis import Trellis

# Files in which older tools keep the config, and the method that each implies.
SIDE_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", modelopt.SIDE_FILE: "modelopt"}
_KEYS = (KEY, "compression_config")
_CACHE_SCALE = re.compile(r"(.*?)(?:\.\w+_proj)?\.([kv])_scale")
_OF_CODES = re.compile(
    r"(.*)\.(weight_(packed|scale\w*|global_scale|shape)|qweight|qzeros|suh|svh|s_channel|weight\.absmax)"
)
_IN_LAYERS = re.compile(r"\.\d+(\.|$)")
_ALIKE = ((torch.int8, torch.uint8), (torch.int32, torch.int64))  # as stored, and as we would store it
_UNUSED = ("weight_zero_point", "input_zero_point", "input_scale", "input_global_scale")  # tools leave these behind


@dataclass(frozen=True)
class Coded:
    """A quantized Linear that has not been read yet."""

    module: str
    codec: Codec
    shape: Shape
    entries: dict[str, Entry]

    def decode(self, *stored: Tensor) -> Linear:
        """From what its entries hold."""
        codec, tensors = self.codec, dict(zip(self.entries, stored, strict=True))
        groups, count = tensors.get(codec.groups), codec.grid.tiles(*self.shape[-2:])[1]
        if groups is not None and not ((groups >= 0) & (groups < count)).all():
            raise QuantkitError(f"{self.module}.{codec.groups} names groups outside the {count} that have scales.")
        linear = codec.decode(tensors, self.shape)
        if isinstance(weight := linear.weight, Trellis):
            numbers = {codec.scale: weight.outputs, codec.unit: weight.inputs}
        else:
            numbers = {codec.codes: weight.codes, codec.scale: weight.scales, codec.unit: weight.units}
        require_finite({f"{self.module}.{leaf}": tensor for leaf, tensor in numbers.items() if tensor is not None})
        return linear

    def read(self, device: torch.device | str = "cpu") -> Linear:
        return self.decode(*(entry.read(device) for entry in self.entries.values()))

    def dense(self, dtype: torch.dtype, transposed: bool) -> Entry:
        def compute(*stored: Tensor) -> Tensor:
            weight = self.decode(*stored).dequantize().to(dtype)
            return weight.T if transposed else weight

        return Derived(self.shape[:: -1 if transposed else 1], dtype, tuple(self.entries.values()), compute)


@dataclass(frozen=True)
class Contents:
    rest: Checkpoint  # the other tensors, and the config without its quantization
    format: Format | None = None
    linears: dict[str, Coded] = field(default_factory=dict)  # by name on disk
    cache: Grid | None = None
    cache_scales: dict[str, dict[str, Entry]] = field(default_factory=dict)  # each attention's "k" and "v"
    declared: Config = field(default_factory=dict)  # the format's config
    wrapped: frozenset[str] = frozenset()  # the tables that it does not declare
    borrowers: frozenset[str] = frozenset()  # tied heads that have a copy of the table's scales, which is not in `rest`

    @property
    def grids(self) -> dict[str, Grid]:
        return {module: coded.codec.grid for module, coded in self.linears.items()}

    def transposed(self, module: str) -> bool:
        """GPTQ treats GPT-2's Conv1D weights, and embeddings, as the Linears that they are the transposes of."""
        coded, leaf = self.linears[module], module.rpartition(".")[2]
        conv = self.rest.config.get("model_type") == "gpt2" and leaf.startswith("c_")
        return coded.codec.codes == CODES and (conv or is_transposed_table(module, coded.shape[1], self.rest.config))

    def dense(self, dtype: torch.dtype | None = None) -> Checkpoint:
        """The checkpoint with each weight decoded as it is read, by default to the model's own type."""
        dtype = dtype or self.rest.dtype or torch.bfloat16
        decoded = {
            module + ".weight" * (len(coded.shape) == 2): coded.dense(dtype, self.transposed(module))
            for module, coded in self.linears.items()
        }
        return replace(self.rest, tensors=self.rest.tensors | decoded)


def sizes(checkpoint: Checkpoint, contents: Contents, adapter_bytes: int = 0) -> dict[str, Any]:
    """The bytes of all tensors, and the bits for each weight: of all, and of the quantized ones if there are any."""
    size = sum(entry.nbytes for entry in checkpoint.tensors.values()) + adapter_bytes
    weights = sum(entry.numel for entry in contents.dense().tensors.values())
    packed = sum(entry.nbytes for coded in contents.linears.values() for entry in coded.entries.values())
    overall, count = 8 * size / max(weights, 1), sum(prod(coded.shape) for coded in contents.linears.values())
    bits = 8 * packed / count if count else overall
    return {"bytes": size, "weights": weights, "bits_per_weight": bits, "bits_per_weight_overall": overall}


def read_contents(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Contents:
    """Checks that every quantized Linear has all its tensors, in the shapes that the config implies."""
    declared, config = _declared(checkpoint)
    if not declared:
        return Contents(checkpoint)
    try:
        declared, tables = own.unwrapped(declared)
        format = next((each for each in every_format().values() if each.reads(declared)), None)
        if format is None:
            raise Unreadable(f"the method {declared.get('quant_method')}")
        format = format.as_stored(checkpoint.tensors)
        tensors = dict(format.scattered(checkpoint.tensors))
        layers = {name: entry for name, entry in tensors.items() if name.rpartition(".")[0] not in tables}
        codecs = dict(format.read(declared, layers)) | dict(own.read_tables(tables, tensors))
        found = list(filter(None, map(_CACHE_SCALE.fullmatch, tensors)))
        cache = format.cache(declared, any(tensors[match[0]].numel == 1 for match in found))
    except Unreadable as error:
        raise QuantkitError(f"quantkit cannot read {checkpoint.name}, which is quantized with {error}.") from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise QuantkitError(
            f"The quantization config of {checkpoint.name} is incomplete or malformed: {gist(error)}."
        ) from None
    scales: dict[str, dict[str, Entry]] = defaultdict(dict)
    for match in found if cache else ():
        scales[match[1]][match[2]] = tensors.pop(match[0])
    linears = {module: _take(checkpoint.name, module, codec, tensors) for module, codec in codecs.items()}
    borrowers = _take_lent_scales(linears, tensors)
    for name, entry in tensors.items():
        module, _, leaf = name.rpartition(".")
        if (module in linears and leaf != "bias") or entry.dtype == FP8:
            raise QuantkitError(
                f"{checkpoint.name} has the tensor {name}, which its quantization config does not explain."
            )
        if _OF_CODES.fullmatch(name):
            raise QuantkitError(f"{checkpoint.name} lacks {module}'s codes, which {name} belongs to. Copy it again.")
    for attention, pair in scales.items():
        for kind in {"k", "v"} - pair.keys():
            raise QuantkitError(f"{checkpoint.name} lacks {attention}.{kind}_scale. Copy the whole model again.")
    rest = replace(checkpoint, config=config, tensors=tensors)
    contents = Contents(rest, format, linears, cache, dict(scales), declared, frozenset(tables), borrowers)
    trellis = any(grid.codebook for grid in contents.grids.values())
    return _unpadded(contents, trust_remote_code) if trellis else contents


def _unpadded(contents: Contents, trust_remote_code: bool) -> Contents:
    """With each tensor cut to the shape that the model has for it. ExLlamaV3 also pads a dense head."""
    shapes = StreamedModel(contents.dense(), torch.device("cpu"), torch.float32, trust_remote_code).stored_shapes()
    linears, tensors = dict(contents.linears), dict(contents.rest.tensors)
    for module, coded in contents.linears.items():
        shape = shapes.get(f"{module}.weight", ())
        if coded.codec.grid.codebook and tuple(map(padded, shape)) == coded.shape:
            linears[module] = replace(coded, shape=shape)
    for name, entry in contents.rest.tensors.items():
        shape = shapes.get(name) or shapes.get(f"{name.removesuffix('.bias')}.weight", ())[:1]
        if shape != entry.shape and tuple(map(padded, shape)) == entry.shape:
            tensors[name] = Derived(shape, entry.dtype, (entry,), partial(_corner, shape))
    return replace(contents, rest=replace(contents.rest, tensors=tensors), linears=linears)


def _corner(shape: tuple[int, ...], tensor: Tensor) -> Tensor:
    return tensor[tuple(map(slice, shape))].contiguous()


def _take_lent_scales(linears: dict[str, Coded], tensors: dict[str, Entry]) -> frozenset[str]:
    """Scales without a weight, outside the layers, in the shape of those of a matrix that is outside them too."""
    outer = (coded for module, coded in linears.items() if not _IN_LAYERS.search(module))
    shapes = {coded.entries[coded.codec.scale].shape for coded in outer if coded.codec.codes == "weight"}
    scaled = (name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale"))
    bare = (module for module in scaled if f"{module}.weight" not in tensors and not _IN_LAYERS.search(module))
    borrowers = frozenset(module for module in bare if tensors[f"{module}.weight_scale"].shape in shapes)
    for module in borrowers:
        del tensors[f"{module}.weight_scale"]
    return borrowers


def redeclared(checkpoint: Checkpoint, contents: Contents, declaration: Declaration) -> dict[str, Config]:
    """The checkpoint's config files, with the tables declared wherever it has its quantization config."""
    assert contents.format
    declared = own.with_tables(contents.format, contents.declared, declaration)

    def changed(config: Config) -> Config:
        return config | {key: declared for key in _KEYS if config.get(key)}

    config = changed(checkpoint.config)
    if isinstance(inner := config.get("text_config"), dict):
        config["text_config"] = changed(inner)
    if config == checkpoint.config or declared.get("quant_method") == own.METHOD:
        config[KEY] = declared
    sides = (checkpoint.folder / name for name in own.side_files(contents.format, declared, declaration))
    return {CONFIG: config} | {
        path.name: contents.format.with_tables(read_json(path), declaration) for path in sides if path.is_file()
    }


def _declared(checkpoint: Checkpoint) -> tuple[Config, Config]:
    """The quantization config, wherever it is, and the model's without it."""
    config, inner = dict(checkpoint.config), checkpoint.config.get("text_config")
    places = [config]
    if isinstance(inner, dict) and inner.keys() & _KEYS:
        config["text_config"] = dict(inner)
        places.append(config["text_config"])
    for declared in filter(None, [place.pop(key, None) for place in places for key in _KEYS]):
        return declared if isinstance(declared, dict) else {"quant_method": declared}, config
    coded = any(entry.dtype == FP8 or name.endswith(CODES) for name, entry in checkpoint.tensors.items())
    for name, method in SIDE_CONFIGS.items():
        if coded and (checkpoint.folder / name).is_file():
            return {"quant_method": method} | read_json(checkpoint.folder / name), config
    return {}, config


def _take(model: str, module: str, codec: Codec, tensors: dict[str, Entry]) -> Coded:
    """Move a Linear's tensors out of `tensors`."""
    try:
        shape = codec.shape(lambda leaf: tensors[f"{module}.{leaf}"])
        layout = codec.layout(shape)
    except KeyError as error:
        raise QuantkitError(f"{model} lacks {error.args[0]}. Copy the whole model again.") from None
    except ValueError:
        raise QuantkitError(f"{module}.{codec.codes} does not hold a matrix. Copy the model again.") from None
    entries = {}
    for leaf, wanted in layout.items():
        if (entry := tensors.pop(name := f"{module}.{leaf}", None)) is None:
            raise QuantkitError(f"{model} lacks {name}. Copy the whole model again.")
        if [size for size in entry.shape if size != 1] != [size for size in wanted.shape if size != 1]:
            raise QuantkitError(f"{name} has shape {entry.shape}, but its weight and the config imply {wanted.shape}.")
        if not _serves_as(entry.dtype, wanted.dtype, leaf == codec.scale and codec.grid.floating):
            raise QuantkitError(f"{name} is stored as {entry.dtype}, but the config implies {wanted.dtype}.")
        entries[leaf] = entry
    for leaf in _UNUSED:
        tensors.pop(f"{module}.{leaf}", None)
    if (dtype := entries[codec.scale].dtype).itemsize > 1:
        codec = replace(codec, grid=replace(codec.grid, dtype=dtype))
    return Coded(module, codec, shape, entries)


def _serves_as(dtype: torch.dtype, wanted: torch.dtype, of_floats: bool) -> bool:
    """The scales `of_floats` may be stored as exponents."""
    exponents, wide = (torch.uint8, torch.float8_e8m0fnu), (torch.float16, torch.bfloat16, torch.float32)
    if of_floats:
        return dtype == wanted or (dtype in exponents and wanted != FP8) or (dtype in wide and wanted in wide)
    return dtype == wanted or (dtype, wanted) in _ALIKE or (dtype in wide and wanted in wide)
