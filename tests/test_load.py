"""`quantkit.load`, held against transformers running the same weights dense, or reading the checkpoint itself."""

import json

import pytest
import reader
import shrink
import sweep
import tiny
import torch
from test_architectures import DIVERSE, SLIDING, skip_if_refused
from transformers import PreTrainedModel

import quantkit
from quantkit.runtime import decoding
from quantkit.runtime.decoding import Decoder
from quantkit.runtime.joining import joined
from quantkit.runtime.modules import PackedGroupedLinear
from quantkit.runtime.packed import Packed

ON_GPU = torch.cuda.is_available()
IDS = sweep.IDS[:2, :12]
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
UP = "model.layers.1.mlp.up_proj"


def logits(model, ids=IDS):
    return reader.logits(model, ids.to(model.device)).float().cpu()


def error(found, expected):
    """The median over tokens, since a few change their experts or round an input the other way."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def dense_logits(folder):
    quantkit.convert(folder, dense := folder.with_name("dense"), format="dense", force=True)
    return logits(reader.load(dense))


def packed_weights(model):
    return sum(each.layout.count * each.rows * each.columns for each in model.modules() if isinstance(each, Packed))


def decoded(decoder, prompt, count):
    """The likeliest tokens, and their logits."""
    seen = []
    tokens = list(decoder.tokens(prompt, count, lambda _, scores: seen.append(scores) or scores.argmax(-1)))
    return tokens, torch.cat(seen).cpu()


@pytest.fixture(scope="module")
def small(llama, tmp_path_factory):
    return quantkit.quantize(llama, tmp_path_factory.mktemp("small") / "out", method="rtn")["output"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"bits": bits, "symmetric": bits % 2 == 0, "group_size": 32} for bits in range(2, 9)),
        {"bits": 8, "group_size": -1},
        {"rules": [{"match": "mlp", "scheme": "fp8"}, {"match": "o_proj", "skip": True}]},
        *({"scheme": each} for each in ("fp8", "fp8-block", "mxfp8", "mxfp4a16", "nvfp4a16", "nvfp4", "w8a8", "w4a8")),
        {"scheme": "fp8-tensor", "activations": "static"},
    ],
    ids=str,
)
def test_it_gives_the_logits_of_compressed_tensors(llama, rows, out, settings):
    report = quantkit.quantize(llama, out, method="rtn", dataset=rows, **settings)
    expected, original = logits(reader.load(out)), logits(reader.load(llama))
    rounds = any(scheme["activations"] != "none" for scheme in report["schemes"])
    bound = 0.75 * error(original, expected) if rounds else 0.01  # the reader decodes some to bfloat16
    assert error(logits(quantkit.load(out, dtype="float32")), expected) < bound
    model = quantkit.load(out)
    assert isinstance(model, PreTrainedModel) and model.dtype == torch.bfloat16 and not model.training
    assert error(logits(model), expected) < 0.04 + rounds * error(original, expected)
    if settings.get("bits") in (None, 4, 8) or ON_GPU:
        assert model.get_memory_footprint() < 1.15 * report["output_bytes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "gptq", "bits": 3},
        {"format": "gptq-v2", "symmetric": False},
        {"format": "awq", "symmetric": False, "group_size": 32},
        {"format": "fp8"},
        {"format": "modelopt", "scheme": "nvfp4"},
    ],
    ids=str,
)
def test_every_container_runs_alike(llama, rows, out, settings):
    quantkit.quantize(llama, out, method="rtn", dataset=rows, **settings)
    quantkit.convert(out, moved := out.with_name("moved"), format="compressed-tensors")
    model = quantkit.load(out)
    assert packed_weights(model) == 4 * 128 * (128 + 64 + 64 + 128 + 3 * 256)
    assert error(logits(model), logits(quantkit.load(moved))) < 1e-6


@pytest.mark.parametrize("kind", [*DIVERSE, "bamba", "falcon", "gpt2", "olmo", "rwkv"])
def test_architectures(kind, tmp_path, out, graphs):
    skip_if_refused(kind)
    report = quantkit.quantize(shrink.save(tmp_path / "source", kind), out, method="rtn", group_size=32)
    model = quantkit.load(out)
    assert packed_weights(model) == sum(rows * columns for rows, columns in (m["shape"] for m in report["modules"]))
    assert error(logits(model), dense_logits(out)) < (1e-2 if ON_GPU else 1e-4)
    tokens, scores = decoded(Decoder(model), IDS[0].tolist(), 4)
    found = model.generate(IDS[:1].to(model.device), max_new_tokens=4, eos_token_id=None, **WITH_LOGITS)
    assert tokens == found.sequences[0, -4:].tolist() and error(scores, torch.cat(found.logits).cpu()) < 1e-3


def test_fused_experts_of_gpt_oss_and_in_fp8(tmp_path, out):
    quantkit.quantize(shrink.save(tmp_path / "oss", "gpt_oss"), out, method="rtn", format="mxfp4")
    assert packed_weights(model := quantkit.load(out)) and error(logits(model), dense_logits(out)) < 1e-2

    def to_fp8(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            codes = (tensors[name] * 100).to(torch.float8_e4m3fn)
            scales = torch.rand(len(codes), *(-(-size // 32) for size in codes.shape[1:])) / 50
            tensors |= {name: codes, f"{name}_scale_inv": scales}

    tiny.edit_tensors(source := shrink.save(tmp_path / "gemma", "gemma4"), to_fp8)
    tiny.edit_config(source, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert packed_weights(model := quantkit.load(source)) and error(logits(model), dense_logits(source)) < 0.1


def as_gptq(tensors, key, weight, order):
    """Eight bits, in shuffled groups of 32. Gives the weight that they stand for."""
    groups = torch.arange(len(order))[order] // 32
    scales = (torch.rand(len(order) // 32, len(weight)) / 1000 + weight.abs().max() / 127).half()
    codes = (weight / scales[groups].T).round()
    del tensors[f"{key}.weight"]
    tensors[f"{key}.qweight"] = (codes + 128).byte().contiguous().view(torch.int32).T.contiguous()
    tensors[f"{key}.qzeros"] = torch.full((len(scales), len(weight)), 127, dtype=torch.uint8).view(torch.int32)
    tensors |= {f"{key}.scales": scales, f"{key}.g_idx": groups.int()}
    return codes * scales[groups].T


@pytest.mark.parametrize(
    ("kind", "ending", "transposed"),
    [
        ("llama", "up_proj", False),
        ("qwen3_moe", ("gate_proj", "up_proj", "down_proj"), False),
        ("gpt2", ("c_attn", "c_proj"), True),
        ("gemma3_text", "embed_tokens", True),
        ("llama", "lm_head", False),
        ("deepseek_v4", "wo_a", False),
    ],
)
def test_what_only_other_tools_write(tmp_path, kind, ending, transposed):
    """Shuffled groups, in experts too; Conv1D; a table with groups across its tokens; a block-diagonal Linear."""
    skip_if_refused(kind)
    source, dense = (shrink.save(tmp_path / name, kind, tie_word_embeddings=False) for name in ("source", "dense"))
    expected = {}

    def quantize(tensors):
        for key in [key for name in tensors if (key := name.removesuffix(".weight")).endswith(ending)]:
            weight = tensors[f"{key}.weight"].T if transposed else tensors[f"{key}.weight"]
            seed = torch.Generator().manual_seed(sum(map(ord, key.rpartition(".")[0])))
            weight = as_gptq(tensors, key, weight, torch.randperm(weight.shape[1], generator=seed))
            expected[f"{key}.weight"] = (weight.T if transposed else weight).contiguous()

    tiny.edit_tensors(source, quantize)
    tiny.edit_tensors(dense, lambda tensors: tensors.update(expected))
    tiny.edit_config(
        source, quantization_config={"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True}
    )
    model, theirs = quantkit.load(source), reader.load(dense)
    assert packed_weights(model) == sum(map(torch.numel, expected.values())) > 0
    assert error(logits(model), logits(theirs)) < (1e-2 if ON_GPU else 1e-4)
    assert any(isinstance(each, PackedGroupedLinear) for each in model.modules()) == (kind == "deepseek_v4")
    for name, module in model.named_modules():
        if hasattr(module, "packed") and hasattr(module, "weight"):
            torch.testing.assert_close(module.weight.clone().cpu(), theirs.get_submodule(name).weight)


@pytest.mark.parametrize(
    ("kind", "tied", "format", "settings"),
    [
        ("gemma3_text", True, "compressed-tensors", {}),  # it scales what it looks up
        ("gemma4", True, "compressed-tensors", {"bits": 3}),  # it reads a row of the weight
        ("llama", True, "awq", {"scheme": "fp8"}),
        ("llama", False, "gptq", {"bits": 4}),
    ],
)
def test_a_quantized_table_and_head(tmp_path, out, kind, tied, format, settings):
    source = shrink.save(tmp_path / "source", kind, torch.bfloat16, tie_word_embeddings=tied)
    quantkit.quantize(source, layers := tmp_path / "layers", method="rtn", format=format, group_size=32)
    quantkit.requantize_embeddings(layers, out, method="rtn", **settings)
    model, expected = quantkit.load(out, dtype="float32"), dense_logits(out)
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    assert (table.packed is head.packed) == tied and error(logits(model), expected) < 0.01
    assert torch.equal(table.weight[7, :], table.weight.clone()[7])
    assert error(logits(quantkit.load(out)), expected) < 0.1


def test_it_behaves_as_any_model(small, tmp_path):
    model = quantkit.load(small, device="cpu")
    expected, linear = logits(model), model.get_submodule(UP)
    assert isinstance(linear, torch.nn.Linear) and (linear.weight.shape, linear.weight.dtype) == (
        (256, 128),
        model.dtype,
    )
    assert linear(torch.empty(3, 0, 128, dtype=model.dtype)).shape == (3, 0, 256)
    model.tie_weights()
    assert error(logits(model.to("cuda" if ON_GPU else "cpu", torch.float32)), expected) < 0.04
    assert error(logits(model.to("cpu", torch.bfloat16)), expected) < 0.01
    with pytest.raises(quantkit.QuantkitError, match="Copy the folder"):
        model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        linear.weight.zero_()
    with pytest.raises(RuntimeError, match="autograd"):  # rather than leave the gradient out
        linear(torch.ones(1, 128, dtype=model.dtype, requires_grad=True)).sum().backward()


def test_bad_input(own_llama, out):
    quantkit.quantize(own_llama, out, method="rtn")
    with pytest.raises(quantkit.QuantkitError, match="dtype cannot be int8"):
        quantkit.load(out, dtype=torch.int8)
    (out / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    assert quantkit.load(out).generation_config.eos_token_id == [2, 7]
    (out / "generation_config.json").write_text("{")
    with pytest.raises(quantkit.QuantkitError, match="generation_config.json is not valid"):
        quantkit.load(out)
    tiny.edit_tensors(out, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(quantkit.QuantkitError, match="lacks model.norm.weight"):
        quantkit.load(out)


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "fp8"), ("qwen3_moe", "w4a16")])
def test_it_compiles_as_one_graph(tmp_path, out, kind, scheme):
    quantkit.quantize(shrink.save(tmp_path / "source", kind, torch.bfloat16), out, method="rtn", scheme=scheme)
    model = quantkit.load(out)
    expected = logits(model)
    options = {"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"}
    model.forward = torch.compile(model.forward, fullgraph=True, **options)
    for _ in range(3):
        assert error(logits(model), expected) < (0.1 if ON_GPU else 1e-6)


@pytest.fixture
def graphs(monkeypatch):
    """Without a GPU, the step that a graph would record is run anew each time."""

    def record(graph, forward, _):
        def step(token):
            with joined(forward.__self__._joints):
                graph.logits = forward(token[None], graph.cache)[0]
            return int(token)

        graph.step = step
        return True

    monkeypatch.setattr(decoding, "SHORTEST_CACHE", 4)
    if not ON_GPU:
        monkeypatch.setattr(decoding, "_has_graphs", lambda _: True)
        monkeypatch.setattr(decoding._Graph, "record", record)


@pytest.mark.parametrize(
    ("kind", "changes"), [("gemma3_text", SLIDING), ("mistral", {"sliding_window": 8}), ("qwen2", {})]
)
def test_a_fixed_cache_grows_slides_and_serves_again(tmp_path, out, graphs, kind, changes):
    source = tiny.save(tmp_path / "source", kind, torch.bfloat16 if ON_GPU else torch.float32, **changes)
    rules = [{"layers": 0, "skip": True}] if kind == "qwen2" else [{"layers": 0, "bits": 8, "symmetric": False}]
    quantkit.quantize(source, out, method="rtn", group_size=32, rules=rules)
    model = quantkit.load(out)
    before, decoder = logits(model), Decoder(model)
    for prompt in ([5, 6], [9], [*range(20, 36)]):
        tokens, scores = decoded(decoder, prompt, 20)
        expected = logits(model, torch.tensor([prompt + tokens[:-1]]))[0, -20:]
        assert ((scores - expected).norm(dim=1) / expected.norm(dim=1)).max() < (0.05 if ON_GPU else 1e-4)
    assert decoder.uses_graphs and len(decoder._joints) == 4
    assert error(logits(model), before) < 1e-6
