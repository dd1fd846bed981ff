"""Every checkpoint is judged by its logits under transformers with compressed-tensors."""

import json

import pytest
import shrink
import sweep
import tiny
import torch
import transformers
from packaging.version import Version
from transformers.models.llama.modeling_llama import LlamaAttention

import quantkit

SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = tiny.SIZES | SLIDING
VISION = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
}
# type: (changes to the config, how many input groups of a layer have an absorber)
MODELS = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, 4),
    "qwen2": ({"tie_word_embeddings": True}, 4),
    "qwen3": ({}, 4),
    "mistral": ({"sliding_window": 8}, 4),
    "gemma2": (SLIDING, 4),
    "gemma3_text": (SLIDING, 4),
    "gemma3": ({"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}, 4),
    "phi3": ({}, 4),
    "gpt2": ({}, 3),
    "gpt_neox": ({}, 3),
    "opt": ({"ffn_dim": 256, "word_embed_proj_dim": 128, "init_std": 0.05}, 4),
    "olmo": ({"clip_qkv": 8.0}, 1),  # norms without weights, and a clamp after V
    "olmo2": ({}, 2),  # norms after the blocks
    "cohere": ({}, 3),  # attention and MLP side by side
    "bloom": ({"hidden_size": 128}, 3),
}
DIVERSE = {
    "qwen3_moe": "experts stored one by one",
    "mixtral": "experts under other names on disk",
    "granitemoe": "fused experts",
    "gpt_oss": "transposed, interleaved experts with biases",
    "llama4": "transposed experts that weigh their inputs, and a tower",
    "deepseek_v3": "latent attention, dense first layers and shared experts",
    "deepseek_v4": "several residual streams and hashed experts",
    "glm_moe_dsa": "an indexer whose choice later layers reuse, and experts",
    "longcat_flash": "two blocks in a layer, and experts that do nothing",
    "qwen3_next": "linear attention and gated shared experts",
    "qwen3_vl_moe": "a tower and fused experts",
    "nemotron_h": "Mamba 2 mixers and experts without a gate",
    "jamba": "Mamba mixers and experts behind a Linear router",
    "gemma4": "shared keys and values, and experts beside an MLP",
    "gemma3n_text": "shared keys and values, and a stack of hidden states",
    "falcon_h1": "attention and a mixer side by side",
    "mamba": "mixers alone",
    "lfm2": "convolutions",
    "olmo_hybrid": "tensors that loading joins",
    "gpt_bigcode": "one key and value head",
    "llava": "a tower, and other prefixes on disk",
    "idefics3": "a tower that comes first",
    "qwen2_audio": "an audio tower",
}
JOBS = {
    "gptq": {},
    "best": {"effort": "best"},
    "awq": {"method": "awq"},
    "rtn": {"method": "rtn"},
    "fine": {"bits": 8},
    "fine awq": {"method": "awq", "bits": 8},
}


@pytest.mark.parametrize("kind", MODELS)
def test_an_independent_reader_gives_the_logits_that_eval_scores(kind, rows, tmp_path):
    changes, absorbers = MODELS[kind]
    source, ids = tiny.save(tmp_path / kind, kind, torch.float32, **changes), tiny.read_rows(rows)
    for tree in quantkit.inspect(source)["tree"]:
        assert sum(bool(group["absorber"]) for group in tree["groups"]) == absorbers
    kl = {}
    for name, settings in JOBS.items():
        report = quantkit.quantize(source, tmp_path / name, dataset=rows, group_size=32, **settings)
        assert not report["fallbacks"]
        kl[name] = tiny.their_kl(tmp_path / name, source, ids)
    assert quantkit.evaluate(tmp_path / "gptq", source, dataset=rows)["kl"] == pytest.approx(kl["gptq"], rel=5e-3)
    assert max(kl["gptq"], kl["best"]) < 0.8 * kl["rtn"] and kl["awq"] < kl["rtn"]
    assert max(kl["fine"], kl["fine awq"]) < kl["gptq"] / 50  # a wrong fold would not shrink with the step


def skip_if_refused(kind):
    if kind in ("deepseek_v4", "longcat_flash") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older releases build it in a way that is refused")


@pytest.mark.parametrize("kind", DIVERSE)
def test_diverse_types_pass_the_sweep(kind, tmp_path):
    skip_if_refused(kind)
    report = sweep.judge(shrink.save(tmp_path / "source", kind), tmp_path)
    assert not report["fallbacks"]
    assert bool(report["tokens_per_expert"]) == ("experts" in DIVERSE[kind])


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("symmetric", "group_size"), [(True, 32), (False, 64), (True, -1), (False, -1)])
def test_every_grid(llama, rows, out, bits, symmetric, group_size):
    report = quantkit.quantize(llama, out, dataset=rows, bits=bits, symmetric=symmetric, group_size=group_size)
    kl = tiny.their_kl(out, llama, tiny.read_rows(rows))
    assert quantkit.evaluate(out, llama, dataset=rows)["kl"] == pytest.approx(kl, rel=5e-3)
    assert kl < 8 * 4.0**-bits
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in tiny.tensors(out).values())
    assert quantkit.inspect(out)["quantization"]["bits_per_weight"] == report["bits_per_weight"]


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("jetmoe", {}, "mlp.input_linear cannot be quantized"),
        ("bert", {}, "not causal"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("xlstm", {"num_heads": 2}, "fails in bfloat16"),
    ],
)
def test_what_cannot_be_done_right_is_refused(kind, changes, reason, rows, tmp_path):
    source = tiny.save(tmp_path / "source", kind, **changes)
    with pytest.raises(quantkit.QuantkitError, match=reason):
        quantkit.quantize(source, tmp_path / "out", dataset=rows)
    assert list(tmp_path.iterdir()) == [source]
    assert reason in quantkit.inspect(source)["unsupported"]


def test_a_layer_that_looks_alike_but_acts_otherwise_gets_its_own_tree(llama, monkeypatch):
    forward = LlamaAttention.forward

    def leaky(self, hidden_states, **kwargs):
        output, weights = forward(self, hidden_states, **kwargs)
        return output + hidden_states * (self.layer_idx == 2), weights

    monkeypatch.setattr(LlamaAttention, "forward", leaky)
    trees = quantkit.inspect(llama)["tree"]
    assert [(tree["layers"], bool(tree["groups"][0]["absorber"])) for tree in trees] == [
        ([0, 1, 3], True),
        ([2], False),
    ]


def test_remote_code_runs_only_when_trusted(own_llama, rows, out, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (own_llama / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'homemade'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    tiny.edit_config(own_llama, model_type="homemade", auto_map=classes)
    with pytest.raises(quantkit.QuantkitError, match="--trust-remote-code"):
        quantkit.quantize(own_llama, out, dataset=rows)
    assert not (tmp_path / "ran").exists()
    quantkit.quantize(own_llama, out, dataset=rows, trust_remote_code=True)
    assert json.loads((out / "config.json").read_text())["auto_map"] == classes
    assert (out / "custom.py").exists()
