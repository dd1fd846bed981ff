"""Gives checkpoints to vLLM's or SGLang's own config parser and weight loader, on a CPU.

Run it with a Python that has the engine: engine_loader.py {vllm,sglang} FOLDER... For each folder it prints a JSON
line with `outcome`: "loads", "raises", or "wrong" if no error came although a weight was not filled or a code was
lost. Only the choice of GPU kernels is stubbed, so their limits on shapes are not checked, and nothing is computed.
"""

import importlib.abc
import importlib.machinery
import json
import logging
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

UNFILLED = -123456789
# What a checkpoint with quantized weights alone does not hold.
OPTIONAL = r"\.[qkv]_(scale|zero_point)$|prob_scale$|g_idx|qzeros$|weight_shape$|inv_freq$"
# Parameters that engines make in any case, each with the stored tensors that would fill it.
SPARE = {
    r"input_(global_)?scale$": r"(input|activation)_(global_)?scale$",
    r"w(13|2)_(weight_)?bias$": r"experts\..*bias$",
}
UNKNOWN = re.compile(r"are not supported for now|was supported in vLLM until|has no SGL?lang implementation")


class Inert:
    def __init__(self, *args, **kwargs):
        pass


def vllm():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm import __version__, config, distributed
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.platforms import current_platform
    from vllm.scalar_type import scalar_types as types

    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    torch.library.define("_C::gelu_quick", "(Tensor x) -> Tensor")
    linear.choose_mp_linear_kernel = lambda *_, **__: Inert
    for name in (name for name in dir(linear) if re.fullmatch("init_.*_kernel", name)):
        setattr(linear, name, lambda *_, **__: MagicMock())
    for kind, backend in (("fp8", "TRITON"), ("int8", "TRITON"), ("nvfp4", "MARLIN"), ("mxfp4", "MARLIN")):
        oracle = importlib.import_module(f"vllm.model_executor.layers.fused_moe.oracle.{kind}")
        backends = next(value for name, value in vars(oracle).items() if name.lower() == f"{kind}moebackend")
        setattr(oracle, f"select_{kind}_moe_backend", lambda *_, chosen=backends[backend], **__: (chosen, MagicMock()))
    type(current_platform).supported_quantization = []
    marlin_utils._query_cpu_marlin_supported_quant_types = lambda *_: [types.uint4, types.uint4b8, types.uint8b128]
    int_wna16.select_wna16_moe_backend = lambda *_, **__: (int_wna16.WNA16MoEBackend.MARLIN, Inert)
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors  # noqa: F401
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo

    # In this process: a new one for each model would take most of the time.
    _LazyRegisteredModel.inspect_model_cls = lambda self: _ModelInfo.from_model_cls(self.load_model_cls())

    def build(folder, meeting):
        model = config.ModelConfig(
            folder, skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16", max_model_len=64
        )
        settings = config.VllmConfig(model_config=model)
        build.current = config.set_current_vllm_config(settings)
        build.current.__enter__()
        distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        return initialize_model(settings)

    return build, __version__


class AbsentKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang imports its compiled packages even where it does not call them."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("sgl_kernel", "flashinfer", "tilelang"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def sglang():
    sys.meta_path.append(AbsentKernels())
    from sgl_kernel.scalar_type import scalar_types

    scalar_types.uint4.size_bits, scalar_types.uint4b8.size_bits, scalar_types.uint8b128.size_bits = 4, 4, 8
    from sglang.srt import utils

    utils.get_device = utils.common.get_device = lambda *_: "cpu"
    from sglang import __version__
    from sglang.srt import distributed, runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers import quantization
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.quantization import marlin_utils, mxfp4
    from sglang.srt.layers.quantization.awq import awq
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_loader import loader
    from sglang.srt.models.registry import ModelRegistry  # noqa: F401
    from sglang.srt.server_args import ServerArgs

    CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    marlin_utils.get_device_capability, marlin_utils._is_cuda, awq._is_cuda = lambda *_: (9, 0), True, True
    quantization.QUANTIZATION_METHODS["mxfp4"] = mxfp4.Mxfp4Config
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])

    def build(folder, meeting):
        plain = {"skip_tokenizer_init": True, "disable_radix_cache": True, "attention_backend": "triton"}
        arguments = ServerArgs(model_path=folder, device="cpu", dtype="bfloat16", **plain)
        runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0))
        model, load = ModelConfig.from_server_args(arguments), LoadConfig()
        distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
        distributed.initialize_model_parallel()
        initialize_dp_attention(arguments)
        return loader._initialize_model(model, load, loader._get_quantization_config(model, load))

    return build, __version__


def is_unfilled(name, weight):
    if not weight.is_floating_point():
        return weight.dtype == torch.int32 and weight.eq(UNFILLED).any()
    padded = re.search(r"w(13|2)_(weight_)?bias$", name)
    return weight.float().isnan().all() if padded else weight.float().isnan().any()


def code_sum(name, tensor):
    coded = tensor.itemsize == 1 or name.endswith(("packed", "qweight"))
    return (
        int(tensor.contiguous().view(torch.uint8).sum()) if coded and tensor.dtype != torch.bool and tensor.ndim else 0
    )


def check(build, folder, meeting):
    torch.set_default_dtype(torch.bfloat16)
    model = build(folder, meeting)
    stored = {name: tensor for shard in Path(folder).glob("*.safetensors") for name, tensor in load_file(shard).items()}
    spare = [own for own, source in SPARE.items() if not any(re.search(source, name) for name in stored)]
    optional = re.compile("|".join([OPTIONAL, *spare]))
    parameters = {name: weight.data for name, weight in model.named_parameters() if not optional.search(name)}
    for weight in parameters.values():
        weight.fill_(UNFILLED if weight.dtype == torch.int32 else torch.nan if weight.is_floating_point() else 0)
    model.load_weights((name, t.bfloat16() if t.dtype == torch.float32 else t) for name, t in sorted(stored.items()))
    unfilled = [name for name, weight in parameters.items() if is_unfilled(name, weight)]
    ours, theirs = (sum(code_sum(name, tensor) for name, tensor in each.items()) for each in (stored, parameters))
    detail = f"not filled: {', '.join(unfilled)}" if unfilled else "codes are lost" if ours != theirs else ""
    return {"outcome": "wrong" if detail else "loads", "detail": detail, "class": type(model).__name__}


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"
    results, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    logging.disable(logging.ERROR)
    build, version = {"vllm": vllm, "sglang": sglang}[sys.argv[1]]()
    print(version, file=results, flush=True)
    for folder in sys.argv[2:]:
        if not (child := os.fork()):  # engines keep one model's settings for the life of a process
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    result = check(build, folder, f"file://{scratch}/group")
            except Exception as error:
                traceback.print_exc()
                result = {
                    "outcome": "lacks" if UNKNOWN.search(str(error)) else "raises",
                    "detail": " ".join(repr(error).split())[:300],
                }
            print(json.dumps({"folder": folder} | result), file=results, flush=True)
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
