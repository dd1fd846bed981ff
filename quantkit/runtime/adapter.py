"""Adding an adapter's products to the outputs of a model's Linears, packed or not."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from quantkit.errors import QuantkitError
from quantkit.formats.lora import Adapter
from quantkit.model.shards import require_finite
from quantkit.model.stream import StreamedModel


def attach(model: StreamedModel, adapter: Adapter | None) -> None:
    """For the rest of the model's life."""
    modules = dict(model.module.named_modules())
    for path, (up, down, factor) in adapter.linears.items() if adapter else ():
        if not isinstance(module := modules.get(path), nn.Linear | Conv1D):
            raise QuantkitError(f"The adapter is for another model: {model.checkpoint.name} has no Linear {path}.")
        rows, columns = model.empty[f"{path}.weight"].shape[:: -1 if isinstance(module, Conv1D) else 1]
        if (up.shape, down.shape) != ((rows, down.shape[0]), (down.shape[0], columns)):
            raise QuantkitError(f"The adapter is for another model: it does not fit the {rows} x {columns} of {path}.")
        tensors = {"adapter_up": up.read(model.device).float() * factor, "adapter_down": down.read(model.device)}
        require_finite({f"The {name.replace('_', ' ')} of {path}": tensor for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor.to(model.dtype), persistent=False)
        module.register_forward_hook(_add)


def _add(module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    low = linear(args[0].to(module.adapter_down.dtype), module.adapter_down)
    return output + linear(low, module.adapter_up).to(output.dtype)
