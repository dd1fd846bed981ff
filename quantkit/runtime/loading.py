"""`quantkit.load`: a transformers model whose quantized weights stay packed."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from quantkit import engines
from quantkit.errors import QuantkitError, gist
from quantkit.formats.contents import Contents, read_contents
from quantkit.formats.lora import open_adapter
from quantkit.hardware import pick_device, working_on
from quantkit.model import compat
from quantkit.model.checkpoint import FLOATS, open_checkpoint
from quantkit.model.experts import Stacked
from quantkit.model.stream import StreamedModel
from quantkit.runtime import experts, modules, weights
from quantkit.runtime.adapter import attach
from quantkit.runtime.weights import AnyPacked

_GENERATION = "generation_config.json"


def load(
    model: str | Path,
    *,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The model in a folder or on the hub, whichever tool quantized it, ready for `forward` and `generate`.

    `dtype` is that of its activations and its unquantized weights: by default the model's own, except that float16
    becomes bfloat16 on a CPU. `adapter` is a LoRA adapter's folder or hub id, or "none"; by default the model's own is
    applied if it has one. Raises `QuantkitError` for bad input.
    """
    target = pick_device(str(device) if device else None)
    if dtype and (name := str(dtype).removeprefix("torch.")) not in FLOATS:
        raise QuantkitError(f"dtype cannot be {name}. Use {', '.join(FLOATS)}.")
    contents = read_contents(engines.unguarded(open_checkpoint(model)), trust_remote_code)
    own = contents.rest.dtype or (torch.bfloat16 if contents.linears else torch.float32)
    wanted = FLOATS[name] if dtype else torch.bfloat16 if (own, target.type) == (torch.float16, "cpu") else own
    advice = f"{contents.rest.name} does not fit in the free memory of {target}. Free some, or use the CPU."
    with working_on(target, advice):
        streamed = StreamedModel(contents.dense(wanted), target, wanted, trust_remote_code)
        streamed.check_tensors()
        attach(streamed, found := open_adapter(adapter, streamed.checkpoint))
        packed = _pack_experts(streamed, contents) | _pack_modules(streamed, contents)
        streamed.load_all_but(packed)
    result, folder = streamed.module, contents.rest.folder
    result.name_or_path = result.config.name_or_path = str(folder)
    if (folder / _GENERATION).is_file():
        try:
            result.generation_config = GenerationConfig.from_pretrained(folder)
        except (OSError, TypeError, ValueError) as error:
            raise QuantkitError(f"{folder / _GENERATION} is not valid: {gist(error)}") from None
    if packed or found or streamed.experts:
        compat.keep_weights_unchanged(result.config)
        result.save_pretrained, result.tie_weights = _refuse_to_save, _keep_ties
    return result


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise QuantkitError("No loader reads weights in the form that they run in. Copy the folder, or use `convert`.")


def _keep_ties(*_: Any, **__: Any) -> None:
    """They are tied already, and transformers would look for parameters."""


def _pack_modules(model: StreamedModel, contents: Contents) -> set[str]:
    """Gives the names of the weights. Those that transformers rearranges as it loads are left to be decoded."""
    done: dict[str, AnyPacked | None] = {}  # a tied head shares its table's
    names = set()
    for path, module in list(model.module.named_modules()):
        key = model.names.sources.get(name := f"{path}.weight", [""])[0].removesuffix(".weight")
        if (coded := contents.linears.get(key)) is None or isinstance(module, Stacked):
            continue
        transposed, upright = contents.transposed(key), model.names.kept_upright(name)
        if (kind := modules.packed_class(module, transposed)) is None or not upright:
            continue
        if issubclass(kind, modules.PackedGptqEmbedding):
            done[key] = weights.gptq_table(coded, model, module)
        elif key not in done:
            done[key] = weights.whole(coded, model, modules.blocks(module))
        if packed := done[key]:
            modules.install(module, kind, packed)
            names.add(name)
    return names


def _pack_experts(model: StreamedModel, contents: Contents) -> set[str]:
    names = set()
    for path, block in model.experts.items():
        first, second = (_stack(model, contents, f"{path}.{name}") for name in block.names)
        if first and second:
            experts.install(block, first, second)
            names |= {f"{path}.{name}.weight" for name in block.names}
    return names


def _stack(model: StreamedModel, contents: Contents, path: str) -> AnyPacked | None:
    shape, parts = model.empty[f"{path}.weight"].shape, model.names.parts(path)
    if all(part.key in contents.linears for part in parts):
        return weights.stacked({part: contents.linears[part.key] for part in parts}, model, *shape)
    fused = contents.linears.get(model.names.sources[f"{path}.weight"][0])
    return weights.whole(fused, model, shape[0]) if fused and model.names.kept_upright(f"{path}.weight") else None
