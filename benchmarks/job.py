"""One timed job in a process of its own: one scheme, each tool otherwise at its defaults.

Prints a JSON line. The clock runs from the model's path to the finished folder.
"""

import argparse
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

Job = Callable[[Path, Path, list[list[int]]], None]
OURS: dict[str, dict[str, Any]] = {
    "rtn": {"method": "rtn"},
    "fp8": {"method": "fp8"},
    "fp8-no-sync": {"method": "fp8", "sync": False},
    "rtn-no-sync": {"method": "rtn", "sync": False},
    "awq": {"method": "awq"},
    "fast": {"effort": "fast"},
    "balanced": {"effort": "balanced"},
    "balanced-rotate": {"effort": "balanced", "rotate": True},
    "best": {"effort": "best"},
    "best-rotate": {"effort": "best", "rotate": True},
    "paroquant": {"method": "paroquant"},
    "qqq": {"format": "qqq", "scheme": "w4a8", "group_size": None},
    "eora": {"adapter_rank": 32},
    "mixed": {},
    "mixed-transformers": {"engine": "transformers"},
    "exl3-fast": {"method": "exl3", "effort": "fast"},
    "exl3": {"method": "exl3"},
    "exl3-best": {"method": "exl3", "effort": "best"},
}
WEIGHTS = (".safetensors", ".gguf")
GROUPED = ("w2a16", "w3a16", "w4a16", "w8a16", "w4a8")
PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-tensor": "FP8", "fp8-block": "FP8_BLOCK"}  # llm-compressor's; others are alike


def quantkit_job(options: argparse.Namespace) -> Job:
    from quantkit import quantize

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        grid = {"scheme": options.scheme, "group_size": options.group_size if options.scheme in GROUPED else None}
        if options.job.startswith("mixed"):  # what the scheme takes with its scales
            grid = {"target_bits": int(options.scheme[1]) + 16 / options.group_size}
        if options.job.startswith("exl3"):
            grid = {"bits": int(options.scheme[1]), "head_bits": 16}
        if options.scheme == "fp8-tensor":  # as in llm-compressor's preset
            grid["activations"] = "static"
        quantize(model, output, dataset=options.rows, samples=len(ids), **grid | OURS[options.job])

    return run


def preset(options: argparse.Namespace) -> Any:
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(PRESETS.get(options.scheme, options.scheme), ["Linear"])
    if options.scheme in GROUPED:
        scheme.weights.group_size = options.group_size
    if options.job.endswith("mse"):
        scheme.weights.observer = "mse"
    return scheme


def llmcompressor_job(options: argparse.Namespace) -> Job:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        kind, scheme = options.job.removeprefix("llm-compressor-"), preset(options)
        rounding = QuantizationModifier if kind in ("rtn", "awq") else GPTQModifier
        before = {"awq": [AWQModifier()], "smoothquant": [SmoothQuantModifier(smoothing_strength=0.8)]}.get(kind, [])
        data = {
            "dataset": Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}),
            "num_calibration_samples": len(ids),
            "max_seq_length": max(map(len, ids)),
        }
        with load_quantizable_moe() if "experts" in (model / "config.json").read_text() else nullcontext():
            loaded = AutoModelForCausalLM.from_pretrained(model, dtype=options.peer_dtype)
        tokenizer = AutoTokenizer.from_pretrained(model)
        oneshot(
            model=loaded,
            processor=tokenizer,
            recipe=[*before, rounding(config_groups={"group_0": scheme}, ignore=["lm_head"])],
            **(data if kind != "rtn" or options.scheme in ("nvfp4", "fp8-tensor") else {}),
        )
        loaded.save_pretrained(output, save_compressed=True)
        tokenizer.save_pretrained(output)

    return run


def model_free_job(options: argparse.Namespace) -> Job:
    from llmcompressor import model_free_ptq

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        model_free_ptq(model, output, preset(options), ignore=["lm_head", "model.embed_tokens"], max_workers=8)

    return run


def gptqmodel_job(options: argparse.Namespace) -> Job:
    from gptqmodel import GPTQModel, QuantizeConfig

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        settings = {"bits": int(options.scheme[1]), "group_size": options.group_size}
        if kind := options.job.partition("-")[2]:
            settings |= {"quant_method": kind, "format": kind}
        loaded = GPTQModel.load(str(model), QuantizeConfig(**settings))
        loaded.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids])
        loaded.save(str(output))

    return run


def bitsandbytes_job(options: argparse.Namespace) -> Job:
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        AutoModelForCausalLM.from_pretrained(model, quantization_config=config).save_pretrained(output)
        AutoTokenizer.from_pretrained(model).save_pretrained(output)

    return run


def autoround_job(options: argparse.Namespace) -> Job:
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=options.peer_dtype)
        tokenizer = AutoTokenizer.from_pretrained(model)
        tool = AutoRound(
            loaded, tokenizer, bits=int(options.scheme[1]), group_size=options.group_size, sym=True,
            dataset=[torch.tensor([row]) for row in ids], nsamples=len(ids), seqlen=len(ids[0]),
            enable_torch_compile=False,
        )  # fmt: skip
        tool.quantize()
        tool.save_quantized(str(output), format="auto_round")

    return run


def exllama_job(options: argparse.Namespace) -> Job:
    import torch
    from exllamav3.conversion import convert_model
    from exllamav3.modules import Linear
    from safetensors.torch import save_file

    def trimming(self: Any, *args: Any, build: Any = Linear.__init__, **kwargs: Any) -> None:
        """As it is, its MLP cannot run with a hidden size that 128 does not divide, such as SmolLM2's."""
        build(self, *args, **kwargs)
        self.trim_padded_out |= self.key.endswith("down_proj")

    Linear.__init__ = trimming

    def run(model: Path, output: Path, ids: list[list[int]]) -> None:
        with tempfile.TemporaryDirectory(dir=output.parent) as work:
            save_file({"input_ids": torch.tensor(ids)}, rows := Path(work, "rows.safetensors"))
            settings = {"i": model, "o": output, "w": Path(work, "work"), "b": options.scheme[1], "hb": 16}
            settings |= {"cd": rows, "cr": len(ids), "cc": len(ids[0])}
            words = [word for key, value in settings.items() for word in (f"-{key}", str(value))]
            arguments, state, ready, why = convert_model.prepare(convert_model.parser.parse_args(words))
            assert ready, why
            convert_model.main(arguments, state)

    return run


PEERS = {
    **{f"llm-compressor-{recipe}": llmcompressor_job for recipe in ("rtn", "gptq", "gptq-mse", "smoothquant", "awq")},
    "llm-compressor-model-free": model_free_job,
    "copy": lambda _: lambda model, output, ids: shutil.copytree(model, output),
    **{f"gptqmodel{kind}": gptqmodel_job for kind in ("", "-paroquant")},
    "bitsandbytes": bitsandbytes_job,
    "auto-round": autoround_job,
    "exllamav3": exllama_job,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*OURS, *PEERS])
    for name in ("model", "output", "rows"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--peer-dtype", default="auto")
    parser.add_argument("--warm-up", type=Path, help="a small model to run first, so that kernels are compiled")
    parser.add_argument("--shallow", type=Path, help="a model with fewer layers, to time as well")
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that torch may take")
    options = parser.parse_args()

    began = time.perf_counter()
    run = PEERS.get(options.job, quantkit_job)(options)
    import torch

    result = {"job": options.job, "import_seconds": time.perf_counter() - began}
    ids = [json.loads(line)["input_ids"] for line in options.rows.read_text().splitlines()]
    gpu = torch.cuda.is_available()
    if options.cap:
        torch.cuda.set_per_process_memory_fraction(options.cap * 2**30 / torch.cuda.mem_get_info()[1])
    for key, model in (("warm_up_", options.warm_up), ("shallow_", options.shallow), ("", options.model)):
        if model:
            if gpu:
                torch.cuda.empty_cache()
            os.sync()
            began = time.perf_counter()
            run(model, options.output, ids)
            result[f"{key}seconds"] = time.perf_counter() - began
            if key:
                shutil.rmtree(options.output)
    result["bytes"] = sum(path.stat().st_size for path in options.output.rglob("*") if path.suffix in WEIGHTS)
    # The peak resident set. getrusage would count the parent's too.
    result["host_gib"] = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    if gpu:
        result["gpu_gib"] = torch.cuda.max_memory_reserved() / 2**30
        result["gpu_allocated_gib"] = torch.cuda.max_memory_allocated() / 2**30
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
