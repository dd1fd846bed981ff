"""The jobs that quantize the table of tokens and the head: solving, resuming, bad input and the commands."""

import json
import shutil
import sys

import pytest
import reader
import tiny
import torch
from requantized import HEAD, IDS, TABLE, distance, maker, requantize
from tiny import tensors

import quantkit
from quantkit import QuantkitError, cli
from quantkit.loopers import tables, work


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return maker(tmp_path_factory.mktemp("tables"))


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


def test_calibration_brings_the_head_closer_and_makes_no_logits(made, tmp_path, rows, monkeypatch):
    monkeypatch.setattr("quantkit.verification.Judge.score", lambda *_: {})  # the final check does make some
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

    monkeypatch.setattr("quantkit.loopers.snapshots.BYTES_PER_SECOND", 1e18)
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


def test_the_commands(made, out, tmp_path, capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert not stop.value.code
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    results, messages = run("requantize", "embeddings", source := made(True), "--method", "rtn", "--engine", "vllm")
    assert "Note: vLLM needs a quantized table untied" in messages and "Head " in results and "Table " in results
    assert "lm_head; 8 bits, groups of 128" in run("inspect", f"{source.name}-embeddings-int8").out
    original = source.with_name("llama-True")
    results = run("quantize", original, "-o", out, "--method", "rtn", "--embedding-scheme", "fp8", "--json").out
    assert [(table["part"], table["scheme"]) for table in json.loads(results)["tables"]] == [("both", "fp8")]
