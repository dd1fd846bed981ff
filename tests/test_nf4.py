"""NF4 in the container of bitsandbytes, which is also its reader and the rounding to beat."""

import pytest
import reader
import tiny
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import quantkit
from quantkit import QuantkitError

functional = pytest.importorskip("bitsandbytes.functional")


def load(folder):
    model = reader.load(folder, device_map="cpu")
    for module in (module for module in model.modules() if hasattr(module, "compute_dtype")):
        module.compute_dtype = torch.float32
    return model


def their_weights(model):
    packed = {name: module.weight for name, module in model.named_modules() if hasattr(module, "quant_state")}
    return {f"{name}.weight": functional.dequantize_4bit(each.data, each.quant_state) for name, each in packed.items()}


def rounded_by_them(source, folder, nested):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"method": "rtn"}),
        ("llama", {"effort": "best", "rules": [{"match": "mlp", "layers": 1, "skip": True}]}),
        ("qwen2", {"method": "awq"}),
        ("phi3", {}),
        ("gpt2", {"effort": "fast"}),
        ("mixtral", {"rules": [{"match": "experts", "skip": True}]}),
    ],
)
def test_transformers_gives_our_logits(kind, settings, rows, tmp_path, out):
    source = tiny.save(tmp_path / "source", kind)
    assert quantkit.quantize(source, out, scheme="nf4", dataset=rows, **settings)["engines"]["transformers"]["loads"]
    ours = tiny.decoded(out)
    for name, weight in (theirs := their_weights(load(out))).items():
        assert torch.equal(weight, ours[name].to(weight.dtype)), name
    assert len(theirs) >= 8 and tiny.agree(out, source, rows, load) < 0.1
    ids = tiny.read_rows(rows)
    mine = reader.logits(quantkit.load(out, device="cpu", dtype="float32"), ids)
    assert reader.divergence(mine, reader.logits(load(out), ids)).median() < 1e-5


@pytest.mark.parametrize("nested", [False, True])
def test_their_checkpoints_are_read_and_beaten(nested, llama, rows, tmp_path, out):
    model, ours = rounded_by_them(llama, theirs := tmp_path / "theirs", nested), tiny.decoded(theirs)
    for name, weight in their_weights(model).items():
        torch.testing.assert_close(ours[name], weight)
    quantkit.quantize(llama, out, format="bitsandbytes", dataset=rows)
    mine, rounded = (each["kl"] for each in quantkit.compare([out, theirs], llama, dataset=rows)["models"])
    assert mine < 0.7 * rounded


def test_experts_are_refused(tmp_path, out):
    with pytest.raises(QuantkitError, match="cannot hold experts"):
        quantkit.quantize(tiny.save(tmp_path / "source", "mixtral"), out, scheme="nf4", method="rtn")
