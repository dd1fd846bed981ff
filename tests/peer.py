"""Other tools as writers and readers. Run it with a Python that has them (docs/formats.md), on a CPU.

peer.py read IDS FOLDER...   saves each folder's logits for the token ids in the file IDS, as FOLDER.logits
peer.py decode FOLDER...     saves the weights that GPTQModel decodes from each folder's trellises, as FOLDER.weights
peer.py open FOLDER          gives the folder to GPTQModel's own loader
peer.py write SOURCE WORK    quantizes SOURCE with each tool, into WORK/NAME, and saves the weights that the tool's own
                             loader gives, as WORK/NAME.weights
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {"TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2", "CUDA_VISIBLE_DEVICES": ""}

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig  # noqa: E402

ROWS = torch.randint(3, 256, (16, 64), generator=torch.Generator().manual_seed(0))


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    method = config["quantization_config"]["quant_method"]
    if method == "modelopt":
        return load_modelopt(folder, config)
    if method == "exl3":
        from gptqmodel import GPTQModel

        return GPTQModel.load(str(folder), device="cpu", backend="exl3_torch", dtype=torch.float32).model
    if method in ("qqq", "paroquant"):
        from gptqmodel import GPTQModel

        backend = "qqq_torch" if method == "qqq" else "paroquant_cuda"  # which is plain torch on a CPU
        model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
        return model.float() if method == "qqq" else model
    per_channel = config["quantization_config"].get("group_size") == -1  # the kernel that transformers picks has none
    if method in ("gptq", "awq") and (
        "transformers_weights" in config or "meta" in config["quantization_config"] or per_channel
    ):
        from gptqmodel import GPTQModel

        return GPTQModel.load(str(folder), device="cpu", backend="torch" if method == "gptq" else "auto").model
    options = (
        {"quantization_config": CompressedTensorsConfig(dequantize=True)} if method == "compressed-tensors" else {}
    )
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def tensors(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def trellises(folder):
    """Each weight, with its padding."""
    from gptqmodel.nn_modules.exllamav3_torch import ExllamaV3TorchLinear

    stored, found = tensors(folder), {}
    for module in (name.removesuffix(".trellis") for name in stored if name.endswith(".trellis")):
        own = {name.rpartition(".")[2]: tensor for name, tensor in stored.items() if name.startswith(f"{module}.")}
        sizes = {"in_features": len(own["suh"]), "out_features": len(own["svh"])}
        linear = ExllamaV3TorchLinear.from_tensors(name=module, tensors=own, **sizes)
        found[f"{module}.weight"] = linear.get_weight_tensor(torch.float32).T
    return found


def load_modelopt(folder, config):
    """ModelOpt has no loader for what it exports, but its tensor classes decode it."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    stored = tensors(folder)
    algorithm = config.pop("quantization_config")["quant_algo"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    for name, weight in model.named_parameters():
        codes, scale = stored[name], stored.get(f"{name}_scale")
        if scale is None:
            weight.data = codes.float()
        elif "NVFP4" in algorithm:
            scales = {"scale": scale, "double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
            weight.data = NVFP4QTensor(weight.shape, torch.float32, codes).dequantize(**scales)
        elif algorithm == "MXFP8":
            weight.data = MXFP8QTensor(weight.shape, torch.float32, codes).dequantize(scale=scale)
        else:
            blocks = {-2: 128, -1: 128} if scale.ndim == 4 else None
            scale = scale[:, 0, :, 0] if blocks else scale.reshape(-1, 1)
            weight.data = FP8QTensor(weight.shape, torch.float32, codes).dequantize(scale=scale, block_sizes=blocks)
    return model.eval()


def llmcompressor(scheme, gptq=False, **options):
    def write(source, folder):
        from datasets import Dataset
        from llmcompressor import oneshot
        from llmcompressor.modifiers.gptq import GPTQModifier
        from llmcompressor.modifiers.quantization import QuantizationModifier

        model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
        chosen = {"scheme": scheme} if isinstance(scheme, str) else {"config_groups": {"group_0": scheme}}
        recipe = (GPTQModifier if gptq else QuantizationModifier)(**chosen, ignore=["lm_head"], **options)
        dataset = Dataset.from_dict({"input_ids": ROWS.tolist()})
        oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=dataset, num_calibration_samples=len(ROWS))
        model.save_pretrained(folder, save_compressed=True)

    return write


def gptqmodel(**options):
    def write(source, folder):
        from gptqmodel import GPTQModel, QuantizeConfig

        model = GPTQModel.load(str(source), QuantizeConfig(**{"group_size": 32, "device": "cpu"} | options))
        model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in ROWS.tolist()])
        model.save(str(folder))

    return write


def autoround(source, folder):
    from auto_round import AutoRound

    options = {"group_size": 32, "iters": 0, "layer_config": {"model.layers.1.mlp.down_proj": {"bits": 8}}}
    AutoRound(str(source), disable_opt_rtn=True, **options).quantize_and_save(str(folder), format="auto_round")
    for path in folder.glob("*/*"):
        path.rename(folder / path.name)


def modelopt(preset):
    def write(source, folder):
        import modelopt.torch.quantization as mtq
        from modelopt.torch.export import export_hf_checkpoint

        model = AutoModelForCausalLM.from_pretrained(source)
        export_hf_checkpoint(mtq.quantize(model, getattr(mtq, preset), lambda model: model(ROWS)), export_dir=folder)

    return write


CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
SCHEMES = "W4A16 W4A16_ASYM W8A8 W4A8 W4AFP8 FP8_DYNAMIC FP8_BLOCK NVFP4 NVFP4A16 MXFP4 MXFP4A16 MXFP8"
OFFSET = {"targets": ["Linear"], "weights": {"strategy": "tensor"}, "input_activations": {"symmetric": False}}
WRITERS = {
    "llmcompressor-static-asymmetric": llmcompressor(OFFSET),
    **{f"llmcompressor-{scheme}": llmcompressor(scheme) for scheme in SCHEMES.split()},
    "llmcompressor-FP8-cache": llmcompressor("FP8", kv_cache_scheme=CACHE),
    "llmcompressor-W3A16-gptq": llmcompressor("W3A16", gptq=True),
    "gptqmodel-4": gptqmodel(),
    "gptqmodel-4-shuffled": gptqmodel(desc_act=True, act_group_aware=False),
    "gptqmodel-2-asymmetric": gptqmodel(bits=2, sym=False),
    "gptqmodel-3-asymmetric": gptqmodel(bits=3, sym=False),
    "gptqmodel-8-v2": gptqmodel(bits=8, sym=False, format="gptq_v2", group_size=-1, act_group_aware=False),
    "gptqmodel-mixed": gptqmodel(dynamic={r".*\.0\.mlp.*": {"bits": 8}, r"-:.*\.1\.self_attn.*": {}}, lm_head=True),
    "gptqmodel-awq": gptqmodel(quant_method="awq", format="gemm", sym=False),
    "autoround": autoround,
    **{f"modelopt-{name}": modelopt(f"{name}_CFG") for name in ("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN")},
    **{f"modelopt-{name}": modelopt(f"{name}_CFG") for name in ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", "NVFP4_DEFAULT")},
}


def weights(model):
    """A packed Linear shows its weight when it is given the identity."""
    found = {}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "lm_head")) and hasattr(module, "qweight"):
            columns = getattr(module, "in_features", None) or module.infeatures
            found[f"{name}.weight"] = module(torch.eye(columns, dtype=model.dtype)).T.float()
        elif name.endswith(("_proj", "lm_head")):
            found[f"{name}.weight"] = module.weight.data.float()
    return found


@torch.no_grad()
def main(command, first, *rest):
    if command == "read":
        for folder in map(Path, rest):
            torch.save(load(folder)(torch.load(first), use_cache=False).logits.float(), f"{folder}.logits")
        return
    if command == "decode":
        for folder in map(Path, (first, *rest)):
            torch.save(trellises(folder), f"{folder}.weights")
        return
    if command == "open":
        from gptqmodel import GPTQModel

        GPTQModel.load(first, device="cpu", backend="torch")
        return
    for name in WRITERS:
        WRITERS[name](Path(first), folder := Path(rest[0], name))
        torch.save(weights(load(folder)), f"{folder}.weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
