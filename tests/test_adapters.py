"""EoRA: the fit, PEFT as its reader, and following a checkpoint's rotation and channel factors."""

import json
import shutil

import pytest
import reader
import tiny
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.cli import app
from quantkit.loopers.work import Work
from quantkit.processors.eora import eora

peft = pytest.importorskip("peft")
OWN = "quantkit-adapter"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def with_peft(adapter):
    """PEFT wants a Linear of compressed-tensors decoded, which the first forward does."""

    def load(folder):
        reader.logits(base := reader.load(folder, device_map="cpu"), torch.zeros(1, 1, dtype=torch.int64))
        return peft.PeftModel.from_pretrained(base, adapter)

    return load


def kl(model, reference, rows, **options):
    return quantkit.evaluate(model, reference, dataset=rows, **options)["kl"]


@pytest.fixture(scope="module")
def adapted(llama, rows, tmp_path_factory):
    quantkit.quantize(llama, folder := tmp_path_factory.mktemp("adapted") / "w3", bits=3, adapter_rank=16, dataset=rows)
    return folder


@pytest.mark.parametrize("shape", [(96, 200), (200, 96), (8, 64)])
def test_the_fit_is_as_good_as_a_whitened_svd(shape):
    torch.manual_seed(0)
    x, error = torch.randn(500, shape[1]) * torch.randn(shape[1]).exp(), torch.randn(shape)
    root = torch.linalg.cholesky(x.T @ x)
    left = ((error - eora(error, x.T @ x, 12, 0.0).product()) @ root).square().sum()
    assert left <= 1.005 * torch.linalg.svdvals(error @ root)[12:].square().sum() + 1e-2
    assert not eora(error * 0, torch.zeros_like(root), 12, 0.0).product().any()


def test_peft_eval_load_and_generate_apply_it(adapted, llama, rows):
    assert tiny.agree(adapted, llama, rows, with_peft(adapted / OWN)) < 0.8 * kl(adapted, llama, rows, adapter="none")
    ids = tiny.read_rows(rows)
    theirs = reader.logits(with_peft(adapted / OWN)(adapted), ids)
    ours, without = (quantkit.load(adapted, adapter=each, device="cpu", dtype="float32") for each in (None, "none"))
    assert reader.divergence(reader.logits(ours, ids), theirs).mean() < 1e-5
    torch.testing.assert_close(reader.logits(without, ids), tiny.their_logits(adapted, ids), atol=1e-3, rtol=0)
    answers = [
        quantkit.generate(adapted, "Hello", adapter=each, temperature=0, max_tokens=24) for each in (None, "none")
    ]
    assert answers[0]["text"] != answers[1]["text"]
    report = json.loads((adapted / "quantkit-report.json").read_text())
    assert quantkit.evaluate(adapted, dataset=rows)["bytes"] == report["output_bytes"]


CASES = {
    "balanced": ("qwen2", {}, {}),
    "rotated": ("qwen2", {"tie_word_embeddings": True}, {"rotate": True, "seed": 5, "embedding_bits": 4}),
    "offset norms": ("gemma3_text", {}, {"method": "awq"}),
    "fused": ("phi3", {}, {"method": "rtn"}),
    "renamed": ("gpt2", {}, {"effort": "fast"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_full_rank_gives_back_the_original(case, rows, tmp_path, out):
    """Whatever was folded into the weights. Only the table and the head stay as they are."""
    kind, changes, settings = CASES[case]
    source, settings = tiny.save(tmp_path / "source", kind, torch.float32, **changes), {"effort": "fast"} | settings
    quantkit.quantize(source, out, bits=3, adapter_rank=128, dataset=rows, **settings)
    quantkit.adapt(out, later := tmp_path / "later", reference=source, rank=128, effort="fast", dataset=rows)
    bound = kl(out, source, rows, adapter="none") * (0.3 if "embedding_bits" in settings else 1e-4)
    assert kl(out, source, rows) < bound and kl(out, source, rows, adapter=later) < bound


@pytest.mark.parametrize(
    ("kind", "changes", "settings"),
    [
        ("llama", {}, {"bits": 3, "rotate": True, "rules": [{"match": "mlp", "layers": 0, "skip": True}]}),
        ("qwen3_moe", EXPERTS, {"bits": 3}),
        ("llama", {}, {"bits": 3, "rules": [{"match": "down_proj", "bits": 5}]}),
        ("llama", {}, {"scheme": "w4a8", "method": "rtn"}),
        ("llama", {}, {"scheme": "nf4"}),
    ],
)
def test_peft_applies_the_adapter_of_an_existing_checkpoint(kind, changes, settings, rows, tmp_path, out):
    source, adapter = tiny.save(tmp_path / "source", kind, **changes), tmp_path / "adapter"
    quantkit.quantize(source, out, dataset=rows, **settings)
    before = tiny.contents(out)
    report = quantkit.adapt(out, adapter, reference=source, rank=16, dataset=rows)
    assert tiny.contents(out) == before and report["rotated"] == settings.get("rotate", False)
    assert sorted(tiny.contents(adapter)) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    assert bool(changes) == any("experts get no adapter" in note for note in report["notes"])
    theirs = reader.logits(with_peft(adapter)(out), ids := tiny.read_rows(rows))
    ours = kl(out, source, rows, adapter=adapter)
    assert ours == pytest.approx(float(reader.divergence(theirs, tiny.their_logits(source, ids)).mean()), rel=0.05)
    assert ours < 0.85 * kl(out, source, rows)


@pytest.mark.parametrize("existing", [False, True])
def test_a_resumed_run_gives_the_same_adapter(existing, adapted, llama, rows, tmp_path, out):
    def run(folder):
        if existing:
            return quantkit.adapt(adapted, folder, reference=llama, rank=4, dataset=rows)
        return quantkit.quantize(llama, folder, bits=3, adapter_rank=16, dataset=rows)

    tiny.crash(Work, "commit_layer", 3, lambda: run(out))
    assert run(out)["resumed_layers"] == 2
    assert tiny.contents(out) == tiny.contents(run(tmp_path / "whole") and tmp_path / "whole")


def test_it_follows_its_codes_and_no_others(adapted, llama, rows, tmp_path, out):
    quantkit.convert(adapted, moved := tmp_path / "moved", format="dense")
    assert kl(moved, llama, rows) == pytest.approx(kl(adapted, llama, rows), rel=0.02)
    report = quantkit.quantize(adapted, out, method="rtn", bits=2)
    assert not (out / OWN).exists() and any("adapter" in note for note in report["notes"])
    for other in (out, llama):
        with pytest.raises(QuantkitError, match="errors of another checkpoint"):
            quantkit.load(other, adapter=adapted / OWN)
    quantkit.quantize(llama, shutil.copytree(adapted, again := tmp_path / "again"), method="rtn", force=True)
    assert not (again / OWN).exists()


def test_it_runs_in_the_models_type_on_the_usual_device(adapted, rows):
    model, ids = quantkit.load(adapted), tiny.read_rows(rows)
    exact = reader.logits(quantkit.load(adapted, device="cpu", dtype="float32"), ids)
    assert reader.divergence(reader.logits(model, ids.to(model.device)).cpu(), exact).mean() < 3e-4


def test_any_plain_lora_is_applied(llama, rows, tmp_path):
    options = {
        "r": 4,
        "lora_alpha": 6,
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {"q_proj": 1},
    }
    model = peft.get_peft_model(reader.load(llama), peft.LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(tmp_path)
    ours, ids = quantkit.load(llama, adapter=tmp_path, device="cpu", dtype="float32"), tiny.read_rows(rows)
    torch.testing.assert_close(reader.logits(ours, ids), reader.logits(model, ids), atol=1e-4, rtol=0)
    tensors, file = load_file(path := tmp_path / "adapter_model.safetensors"), next(iter(load_file(path)))
    for changed, message in (
        (tensors | {file.replace("lora_A.weight", "lora_magnitude_vector"): torch.ones(4)}, "only plain LoRA"),
        (tensors | {file: tensors[file][:, :5].clone()}, "for another model"),
        (tensors | {file: tensors[file] * torch.nan}, "NaN"),
        ({name: tensor for name, tensor in tensors.items() if name != file}, "incomplete"),
    ):
        save_file(changed, path)
        with pytest.raises(QuantkitError, match=message):
            quantkit.load(llama, adapter=tmp_path)
    with pytest.raises(QuantkitError, match="has no adapter_config.json"):
        quantkit.load(llama, adapter=llama)


@pytest.mark.parametrize(
    ("change", "message"), [("embed_tokens", "tables of tokens differ"), ("1.mlp.down_proj", "down_proj are not alike")]
)
def test_another_reference_is_refused(change, message, adapted, own_llama, rows, out):
    tiny.edit_tensors(
        own_llama, lambda tensors: [each.copy_(each.flip(0)) for name, each in tensors.items() if change in name]
    )
    with pytest.raises(QuantkitError, match=message):
        quantkit.adapt(adapted, out, reference=own_llama, dataset=rows)
    assert not out.exists()


def test_a_reference_of_other_shapes_is_refused(adapted, tmp_path, out):
    with pytest.raises(QuantkitError, match="only one has a model.layers.2"):
        quantkit.adapt(adapted, out, reference=tiny.save(tmp_path / "short", "llama"))


def test_the_commands(adapted, llama, rows, tmp_path, out):
    def run(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--dataset", str(rows)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "Adapter" in run("quantize", llama, "-o", tmp_path / "again", "--method", "rtn", "--adapter-rank", 2)
    assert " -> " in run("adapt", adapted, "--reference", llama, "-o", out, "--rank", 4)
    assert json.loads(run("eval", adapted, "--adapter", out, "--json"))["adapter"] == "out"
    with pytest.raises(QuantkitError, match="is not quantized"):
        quantkit.adapt(llama, tmp_path / "none", reference=llama)
