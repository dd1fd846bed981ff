"""Quantizing the table of tokens and the head: what is stored, and what other readers make of it."""

import json
import shutil
from contextlib import suppress
from itertools import product

import pytest
import reader
import shrink
import sweep
import tiny
import torch
from requantized import HEAD, IDS, STOPS, TABLE, config_of, distance, grids, loads, maker, our_logits, requantize
from tiny import tensors

import quantkit
from quantkit import QuantkitError


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return maker(tmp_path_factory.mktemp("tables"))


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


@pytest.mark.parametrize("engine", sweep.SERVERS)
def test_the_engines_own_loader(engine, request, tmp_path):
    if not (python := request.config.getoption(f"{engine}_python")):
        pytest.skip(f"needs --{engine}-python")
    expected = {}
    grids = [{"embedding_bits": bits} for bits in (3, 4, 8)] + [{"embedding_scheme": "fp8"}]
    for tied, vocabulary in ((True, 512), (False, 512), (False, 544)):
        source = tiny.save(tmp_path / f"{tied}-{vocabulary}", "llama", tie_word_embeddings=tied, vocab_size=vocabulary)
        formats, parts = ("compressed-tensors", "gptq"), ("input", "output", "both")
        for format, part, grid, chosen in product(formats, parts, grids, (None, engine)[: 1 + tied]):
            with suppress(QuantkitError):
                out, settings = tmp_path / str(len(expected)), {"format": format, "embedding_part": part, **grid}
                report = quantkit.quantize(source, out, method="rtn", engine=chosen, sync=False, **settings)
                expected[out] = loads(report)[engine]
    assert sum(map(bool, expected.values())) > 10
    for out, result in sweep.run_loader(python, engine, list(expected))[1].items():
        assert result["outcome"] == ("loads" if expected[out] else "raises"), (config_of(out), result)
