"""Quantizing the table of tokens and the head: what is stored, and what other readers make of it."""

import json
import shutil

import pytest
import reader
import shrink
import tiny
import torch
from tiny import tensors

import quantkit
from quantkit import QuantkitError
from quantkit.loopers import calibrated, tables, work

TABLE, HEAD = "model.embed_tokens", "lm_head"
STOPS = {"transformers": "transformers_weights", "vllm": "head_dtype", "sglang": "use_ngram_embedding"}
IDS = torch.arange(8, 136).view(2, -1)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A quantized Llama, in float32 so that readers agree exactly. Its original lies beside it."""
    folder = tmp_path_factory.mktemp("tables")

    def make(tied, format="compressed-tensors", **settings):
        if not (source := folder / f"llama-{tied}").exists():
            tiny.save(source, "llama", torch.float32, tie_word_embeddings=tied)
        if not (result := folder / f"{format}-{tied}").exists():
            quantkit.quantize(source, result, method="rtn", format=format, sync=False, **settings)
        return result

    return make


def requantize(source, out, **settings):
    """Checks what holds for every result: its other tensors, its size, its verdicts and their safeguards."""
    before = tiny.contents(source)
    report = quantkit.requantize_embeddings(source, out, **{"method": "rtn", "sync": False} | settings)
    old, new = tensors(source), tensors(out)
    ends = {"input": ["embed_tokens"], "output": [HEAD]}.get(settings.get("part"), ["embed_tokens", HEAD])
    for name in old:
        if name.endswith("bias") or name.split(".")[-2] not in ends and name != f"{HEAD}.weight_scale":
            assert old[name].dtype == new[name].dtype and bytes_of(old[name]) == bytes_of(new[name]), name
    assert tiny.contents(source) == before
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in new.values())
    assert loads(report) == loads(quantkit.inspect(out))
    assert all(STOPS[engine] not in config_of(out) for engine in STOPS if loads(report)[engine])
    return report


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def loads(report):
    return {engine: verdict["loads"] for engine, verdict in report["engines"].items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def grids(folder):
    return {table["part"]: table["scheme"] for table in quantkit.inspect(folder)["quantization"]["tables"]}


def our_logits(folder):
    quantkit.convert(folder, dense := folder.with_name("dense"), format="dense", force=True, sync=False)
    return tiny.their_logits(dense, IDS)


def distance(first, second):
    return float((first - second).norm() / second.norm())


@pytest.mark.parametrize(("settings", "most"), [({}, 0.02), ({"scheme": "fp8"}, 0.08)])
def test_a_tied_table_is_stored_once_and_transformers_loads_it(made, out, rows, settings, most):
    report = requantize(source := made(True), out, method="gptq", dataset=rows, **settings)
    assert [name for name in tensors(out) if HEAD in name] == [f"{HEAD}.weight_scale"]
    assert config_of(out)["tie_word_embeddings"] and report["output_bytes"] < 0.6 * report["source_bytes"]
    assert loads(report) == {"transformers": True, "vllm": False, "sglang": False}
    assert {STOPS["vllm"], STOPS["sglang"]} <= config_of(out).keys()
    theirs = tiny.their_logits(out, IDS)
    torch.testing.assert_close(our_logits(out), theirs)
    assert 0 < distance(theirs, tiny.their_logits(source, IDS)) < most
    tiny.agree(out, source, rows)


@pytest.mark.parametrize(("bits", "tied"), [(2, True), (3, False), (4, True), (5, False), (6, True), (7, False)])
def test_packed_tables_decode_in_the_formats_own_library(made, out, bits, tied):
    report = requantize(source := made(tied), out, bits=bits, group_size=32)
    assert any(name.startswith(HEAD) for name in tensors(out)) != tied
    assert loads(report)["transformers"] is False and STOPS["transformers"] in config_of(out)
    model = reader.load_decoded(out)
    torch.testing.assert_close(our_logits(out), reader.logits(model, IDS))
    assert (
        distance(model.lm_head.weight.data, tiny.decoded(source)[f"{TABLE if tied else HEAD}.weight"]) < 1.6 / 2**bits
    )


@pytest.mark.parametrize("part", ["input", "output"])
def test_one_part_of_a_tied_table_unties_it(made, out, part):
    report = requantize(source := made(True), out, part=part, engine="transformers")
    assert config_of(out)["tie_word_embeddings"] is False and "unties" in report["notes"][0]
    dense = HEAD if part == "input" else TABLE
    assert torch.equal(tensors(out)[f"{dense}.weight"], tensors(source)[f"{TABLE}.weight"])
    assert grids(out) == {part: "w8a16"}
    torch.testing.assert_close(our_logits(out), tiny.their_logits(out, IDS))


def test_an_engine_gets_the_layout_that_it_needs_or_a_refusal(made, out, tmp_path):
    requantize(made(True), tied := tmp_path / "tied")
    report = requantize(tied, out, engine="vllm")
    size = sum(tensor.nbytes for name, tensor in tensors(out).items() if HEAD in name)
    assert (
        f"vLLM needs a quantized table untied, so the head is stored apart from the table, in {size / 1e6:.1f} MB."
        in report["notes"]
    )
    assert loads(report)["vllm"] and grids(out) == {"input": "w8a16", "output": "w8a16"}
    torch.testing.assert_close(reader.logits(reader.load_decoded(out), IDS), tiny.their_logits(tied, IDS))
    for engine, settings, fix in [
        ("sglang", {}, "use --part output"),
        ("vllm", {"bits": 3}, "2, 4 or 8 bits"),
        ("transformers", {"bits": 4}, "8 bits or FP8"),
    ]:
        with pytest.raises(QuantkitError, match=fix):
            requantize(made(True), tmp_path / "refused", engine=engine, **settings)
    assert not list(tmp_path.glob("refused*"))


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_config_with_a_stored_head(made, out, tmp_path, same):
    source = shutil.copytree(made(True), tmp_path / "source")
    tiny.edit_tensors(source, lambda all: all.update({f"{HEAD}.weight": all[f"{TABLE}.weight"].roll(1 - same, 0)}))
    report = requantize(source, out, engine="transformers")
    assert report["tied"] == config_of(out)["tie_word_embeddings"] == same
    assert distance(tiny.their_logits(out, IDS), tiny.their_logits(source, IDS)) < 0.02


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
@pytest.mark.parametrize(("part", "other"), [("input", "output"), ("output", "input")])
def test_a_table_that_is_quantized_already(made, out, tmp_path, format, part, other):
    requantize(made(True, format), first := tmp_path / "first")
    requantize(first, out, part=part, bits=4)
    assert grids(out) == {part: "w4a16", other: "w8a16"}
    kept = tiny.decoded(out)[f"{HEAD if part == 'input' else TABLE}.weight"]
    assert torch.equal(kept, tiny.decoded(first)[f"{TABLE}.weight"])
    if format == "compressed-tensors":
        torch.testing.assert_close(our_logits(out), reader.logits(reader.load_decoded(out), IDS))


@pytest.mark.parametrize(("format", "scheme"), [("gptq", None), ("awq", None), ("fp8", None), ("modelopt", "fp8")])
def test_a_format_that_has_no_form_for_the_table(made, out, tmp_path, format, scheme):
    report = requantize(source := made(True, format, scheme=scheme), out)
    declared = config_of(out)["quantization_config"]
    assert declared["quant_method"] == "quantkit" and declared["layers"] == config_of(source)["quantization_config"]
    assert set(STOPS.values()) <= config_of(out).keys() and not list(out.glob("*quant*_config.json"))
    assert report["output_bytes"] < report["source_bytes"] and "only quantkit reads" in report["notes"][0]
    theirs = reader.take_decoded(tensors(out), TABLE, declared["tables"][TABLE])
    assert distance(theirs, tensors(source)[f"{TABLE}.weight"]) < 0.01
    assert torch.equal(theirs, tiny.decoded(out)[f"{TABLE}.weight"])
    with pytest.raises(QuantkitError, match="--format compressed-tensors" if format != "fp8" else "whole blocks"):
        requantize(source, tmp_path / "refused", engine="vllm")
    assert loads(quantkit.convert(out, moved := tmp_path / "moved", format="compressed-tensors"))["transformers"]
    torch.testing.assert_close(our_logits(moved), our_logits(out))
    assert distance(tiny.their_logits(moved, IDS), our_logits(out)) < 0.1  # it rounds FP8's activations too
    with pytest.raises(QuantkitError, match="cannot hold"):
        quantkit.convert(moved, tmp_path / "refused", format="gptq")


def test_gptq_has_forms_for_untied_ones(made, out, tmp_path):
    source = made(False, "gptq")
    assert loads(requantize(source, out, part="output")) == {"transformers": False, "vllm": True, "sglang": True}
    declared = config_of(out)["quantization_config"]
    assert declared["lm_head"] and declared == json.loads((out / "quantize_config.json").read_text())
    quantkit.convert(out, moved := tmp_path / "moved", format="compressed-tensors")
    torch.testing.assert_close(tiny.their_logits(moved, IDS), our_logits(out))
    requantize(out, both := tmp_path / "both", part="input", group_size=32)
    assert tensors(both)[f"{TABLE}.scales"].shape == (tiny.VOCABULARY // 32, 128)
    assert 0 < distance(our_logits(both), our_logits(out)) < 0.02


def test_another_tools_config_changes_only_where_it_must(made, out, tmp_path):
    source = shutil.copytree(made(False), tmp_path / "source")
    theirs = config_of(source)["quantization_config"] | {
        "version": "0.1",
        "ignore": ["re:.*(lm_head|norm)", "re:lm_.*"],
    }
    del theirs["config_groups"]["group_0"]["format"]
    tiny.edit_config(source, quantization_config=theirs, head_dtype="vllm-would-load-this-model-wrongly")
    report = quantkit.requantize_embeddings(source, out, method="rtn", scheme="fp8", part="output")
    ours = config_of(out).pop("quantization_config")
    assert config_of(out) == config_of(source) | {"quantization_config": ours} and loads(report)["vllm"] is False
    assert ours["version"] == "0.1" and ours["ignore"] == [r"re:(?!(.*\.)?lm_head$)(?:.*(lm_head|norm))"]
    assert ours["config_groups"]["group_0"] == theirs["config_groups"]["group_0"] | {"format": theirs["format"]}
    torch.testing.assert_close(tiny.their_logits(out, IDS), our_logits(out))


@pytest.mark.parametrize(
    ("kind", "part"), [("qwen2_5_vl", "both"), ("qwen3_moe", "both"), ("gemma3", "output"), ("phi", "output")]
)
def test_towers_experts_and_a_head_with_a_bias(kind, part, tmp_path, out):
    quantkit.quantize(shrink.save(tmp_path / kind, kind), source := tmp_path / "source", method="rtn", sync=False)
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()))
    requantize(source, out, method="gptq", dataset=rows, part=part, engine="transformers")
    assert 0 < distance(tiny.their_logits(out, IDS), tiny.their_logits(source, IDS)) < 0.05


def test_an_odd_vocabulary_with_a_row_of_zeros_in_pieces(tmp_path, out, rows, monkeypatch):
    source = tiny.save(tmp_path / "source", "llama", vocab_size=517, tie_word_embeddings=True)
    tiny.edit_tensors(source, lambda all: all[f"{TABLE}.weight"][515].zero_())
    quantkit.quantize(source, out, method="rtn", sync=False)
    requantize(out, whole := tmp_path / "whole", method="gptq", dataset=rows, bits=3)
    monkeypatch.setattr(tables, "WEIGHTS_AT_ONCE", {"cpu": 128 * 100, "cuda": 128 * 100})
    requantize(out, pieces := tmp_path / "pieces", method="gptq", dataset=rows, bits=3)
    table = reader.load_decoded(pieces).lm_head.weight.data
    assert table.shape == (517, 128) and table.isfinite().all() and not table[515].any()
    assert distance(table, tiny.decoded(whole)[f"{TABLE}.weight"]) < 0.05


def test_calibration_brings_the_head_closer_and_makes_no_logits(made, tmp_path, rows):
    source, errors, ids = shutil.copytree(made(False), tmp_path / "source"), [], tiny.read_rows(rows)
    tiny.edit_tensors(source, lambda all: all["model.norm.weight"][:8].mul_(20))
    widths = set()
    for method in ("gptq", "rtn"):
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_: widths.add(getattr(module, "out_features", 0))
        ):
            requantize(source, tmp_path / method, method=method, dataset=rows, part="output", bits=4)
        errors.append(distance(tiny.their_logits(tmp_path / method, ids), tiny.their_logits(source, ids)))
    assert errors[0] < 0.8 * errors[1] and 128 in widths and tiny.VOCABULARY not in widths


@pytest.mark.parametrize("settings", [{"embedding_bits": 8}, {"embedding_part": "output", "embeddings": {"bits": 4}}])
def test_quantize_does_it_in_one_run_and_resumes(made, out, rows, tmp_path, settings):
    source, common = made(True).with_name("llama-True"), {"dataset": rows, "effort": "fast", "sync": False}
    report = quantkit.quantize(source, whole := tmp_path / "whole", **common, **settings)
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in tensors(whole).values())
    assert [table["method"] for table in report["tables"]] == ["gptq"] and HEAD not in report["unquantized"]
    tiny.agree(whole, source, rows)

    def again():
        quantkit.quantize(source, out, recipe=whole / "quantkit-recipe.yaml", dataset=rows, sync=False)

    tiny.crash(tables, "quantize_rows", 1, again)
    again()
    assert tiny.contents(out) == tiny.contents(whole)
    quantkit.quantize(whole, tmp_path / "afresh", method="rtn", bits=8)
    assert distance(tiny.their_logits(tmp_path / "afresh", IDS), tiny.their_logits(whole, IDS)) < 0.05


def test_it_resumes_from_the_last_snapshot(made, out, rows, tmp_path, monkeypatch):
    def job(folder=out, **settings):
        quantkit.requantize_embeddings(made(False), folder, dataset=rows, **settings)

    monkeypatch.setattr(calibrated, "SNAPSHOT_BYTES_PER_SECOND", 1e18)
    job(whole := tmp_path / "whole")
    tiny.crash(tables, "advance", 2, job)
    with pytest.raises(QuantkitError, match="bits was 8 and is now 4"):
        job(bits=4)
    ran, advance = [], tables.advance
    monkeypatch.setattr(tables, "advance", lambda *args: ran.append(args[1]) or advance(*args))
    tiny.crash(tables, "quantize_rows", 2, job)
    solved, solve = [], tables.quantize_rows
    monkeypatch.setattr(tables, "quantize_rows", lambda *args: solved.append(args[2] is not None) or solve(*args))
    job()
    assert ran == [1] and solved == [True]
    assert tiny.contents(out) == tiny.contents(whole) and not work.work_folder(out).exists()


def test_bad_input(made, out, tmp_path):
    for settings, message in [
        ({"bits": 9}, "bits cannot be 9"),
        ({"part": "head"}, "'input', 'output' or 'both'"),
        ({"scheme": "nvfp4"}, "Use fp8"),
        ({"scheme": "fp8", "bits": 4}, "contradicts"),
        ({"scheme": "fp8", "group_size": 32}, "Leave out the group size"),
        ({"group_size": 48}, "group size of 128 or 64 or 32"),
        ({"method": "gptq"}, "no tokenizer"),
    ]:
        with pytest.raises(QuantkitError, match=message):
            requantize(made(True), out, **settings)
    with pytest.raises(QuantkitError, match="not quantized.*--embedding-bits"):
        requantize(original := made(True).with_name("llama-True"), out)
    with pytest.raises(QuantkitError, match="Embeddings: There is no setting 'bit'"):
        quantkit.quantize(original, out, embedding_bit=8)
    source = shutil.copytree(made(True), tmp_path / "source")
    tiny.edit_tensors(source, lambda all: all[f"{TABLE}.weight"][300, 0].fill_(torch.nan))
    with pytest.raises(QuantkitError, match=f"{TABLE}.weight holds NaN"):
        requantize(source, out)
    assert not out.exists()
