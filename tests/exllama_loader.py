"""Gives checkpoints to ExLlamaV3's own config parser and modules, on a CPU.

Run it with a Python that has ExLlamaV3: exllama_loader.py FOLDER... It prints a JSON line with the version and the
architectures, then one for each folder with `outcome`: "loads", "lacks", "raises", or "wrong" if no error came although
a Linear got tensors that do not fit it, or a tensor of a quantized Linear was not read. The compiled extension is a
mock, so nothing is computed. Only the language model is loaded. The line also has the name that it gives the `table`
of tokens, the Linears that its converter `quantizes`, and the tensors that were left `unread`.
"""

import json
import sys
import traceback
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from unittest.mock import MagicMock, patch

import torch

EXTENSION = "exllamav3_ext"
DEVICE = torch.device("cpu", 0)  # not equal to plain "cpu", for which modules skip setting up their fused kernels


def misfits(linear):
    """Its loader takes a trellis of any shape, and a bias of any type."""
    inner, inputs, outputs = linear.inner, linear.in_features, linear.out_features
    if linear.quant_type == "exl3":
        if (*inner.trellis.shape[:2], len(inner.suh), len(inner.svh)) != (inputs // 16, outputs // 16, inputs, outputs):
            yield "has another shape"
        if linear.weight_scale != 1:  # applied only to dense weights, and so by its converter
            yield f"lacks a factor of {linear.weight_scale:g}"
    elif (inner.weight.shape, inner.weight.dtype) != ((inputs, outputs), torch.float16):
        yield "has another shape or type"
    if inner.bias is not None and (inner.bias.shape, inner.bias.dtype) != ((outputs,), torch.float16):
        yield "has a bias of another shape or type"


def check(folder, result):
    from exllamav3 import Config, Model
    from exllamav3.modules import Embedding, Linear

    config = Config.from_directory(folder, load_method="python")
    model, stored = Model.from_config(config), config.stc.tensor_file_map
    linears = [module for module in model if isinstance(module, Linear)]
    result["table"] = next(module.key for module in model if isinstance(module, Embedding))
    result["quantizes"] = [linear.key for linear in linears if linear.qmap]
    with patch.object(config.stc, "get_tensor", wraps=config.stc.get_tensor) as reads:
        for module in model.modules:
            module.load(DEVICE)
    result["unread"] = sorted(stored.keys() - {call.args[0] for call in reads.call_args_list})
    faults = [f"{linear.key} {fault}" for linear in linears if linear.inner for fault in misfits(linear)]
    for module, _, leaf in (name.rpartition(".") for name in result["unread"]):
        if leaf in ("trellis", "bias") and f"{module}.trellis" in stored:
            faults.append(f"{module}.{leaf} is not read")
    result |= {"outcome": "wrong" if faults else "loads", "detail": "; ".join(faults[:4])}


def main():
    results, sys.stdout = sys.stdout, sys.stderr
    sys.modules[EXTENSION] = MagicMock(__spec__=ModuleSpec(EXTENSION, object(), origin=EXTENSION_SUFFIXES[0]))
    sys.modules[EXTENSION].exl3_moe_cpu_core_order.return_value = [], 0
    from exllamav3.architecture.architectures import get_architectures
    from exllamav3.version import __version__

    print(json.dumps({"version": __version__, "architectures": sorted(get_architectures())}), file=results)
    for folder in sys.argv[1:]:
        result = {"folder": folder}
        try:
            check(folder, result)
        except Exception as error:
            traceback.print_exc()
            outcome = "lacks" if "Unknown architecture" in str(error) else "raises"
            result |= {"outcome": outcome, "detail": " ".join(repr(error).split())[:300]}
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    main()
