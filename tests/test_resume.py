import json
import shutil

import pytest
import tiny
from tiny import crash

import quantkit
from quantkit.loopers import layer, output, work


def stop_in_layer_2(job):
    crash(layer.Layer, "report", 3, job)


@pytest.mark.parametrize("snapshots", [1e-9, 1e18], ids=["replay", "snapshot"])
@pytest.mark.parametrize(
    "settings",
    [
        {"symmetric": False, "bits": 3, "effort": "fast"},
        {"max_memory": 1e-6},
        {"method": "rtn"},
        {"method": "awq"},
        {"effort": "best", "max_memory": 1e-6},
        {"rules": [{"layers": 0, "skip": True}, {"match": "mlp", "bits": 8, "method": "rtn"}]},
    ],
)
def test_finished_layers_are_not_solved_again(llama, rows, out, monkeypatch, snapshots, settings):
    monkeypatch.setattr("quantkit.loopers.snapshots.BYTES_PER_SECOND", snapshots)
    quantkit.quantize(llama, whole := out.with_name("whole"), dataset=rows, **settings)
    stop_in_layer_2(lambda: quantkit.quantize(llama, out, dataset=rows, **settings))
    solved, keep = set(), layer.Layer._keep
    monkeypatch.setattr(layer.Layer, "_keep", lambda self, *args: solved.add(self.index) or keep(self, *args))
    # With more memory now, the run must still split its rows as before.
    quantkit.quantize(llama, out, dataset=rows, **settings | {"max_memory": None})
    assert solved == {2, 3}
    assert tiny.contents(out) == tiny.contents(whole)


@pytest.mark.parametrize(
    ("owner", "name", "call", "after"),
    [
        (work, "write_tensors", 4, True),
        (work, "write_record", 1, False),
        (work, "write_record", 5, False),
        (output, "write_json", 3, True),
        (work.Work, "remove", 1, False),
    ],
)
def test_a_crash_while_writing_or_publishing(llama, rows, out, unbroken, owner, name, call, after):
    crash(owner, name, call, lambda: quantkit.quantize(llama, out, dataset=rows), after)
    assert not out.exists() or tiny.contents(out) == unbroken
    quantkit.quantize(llama, out, dataset=rows)
    assert tiny.contents(out) == unbroken
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("damaged", ["model/model-00002-*", "step-0.safetensors", "step-1.json", "rank-0/hidden-2/0.*"])
def test_damaged_work_is_redone(llama, rows, out, unbroken, damaged, monkeypatch):
    monkeypatch.setattr("quantkit.loopers.snapshots.BYTES_PER_SECOND", 1e18)
    stop_in_layer_2(lambda: quantkit.quantize(llama, out, dataset=rows))
    (path,) = work.work_folder(out).glob(damaged)
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    quantkit.quantize(llama, out, dataset=rows)
    assert tiny.contents(out) == unbroken


def test_best_keeps_its_backward_pass_unless_it_is_unfinished_or_damaged(llama, rows, out, monkeypatch):
    def job(folder=out):
        quantkit.quantize(llama, folder, dataset=rows, effort="best")

    job(whole := out.with_name("whole"))
    crash(work.Work, "save_sensitivity", 3, job)
    stop_in_layer_2(job)
    measured, save = [], work.Work.save_sensitivity
    monkeypatch.setattr(work.Work, "save_sensitivity", lambda *args: measured.append(args[1]) or save(*args))
    crash(layer.Layer, "report", 1, job)
    assert not measured
    (work.work_folder(out) / "sensitivity-2.safetensors").write_bytes(b"damaged")
    job()
    assert measured == [3, 2] and tiny.contents(out) == tiny.contents(whole)


def test_deleted_shards_are_redone(llama, rows, out, unbroken):
    stop_in_layer_2(lambda: quantkit.quantize(llama, out, dataset=rows))
    shutil.rmtree(work.work_folder(out) / "model")
    quantkit.quantize(llama, out, dataset=rows)
    assert tiny.contents(out) == unbroken


def test_a_changed_job_is_refused_by_name(own_llama, rows, out, tmp_path):
    tiny.edit_tensors(own_llama, lambda _: None)
    stop_in_layer_2(lambda: quantkit.quantize(own_llama, out, dataset=rows))
    before = tiny.contents(work.work_folder(out))

    def refused(difference, **settings):
        with pytest.raises(quantkit.QuantkitError, match=difference):
            quantkit.quantize(own_llama, out, **{"dataset": rows} | settings)

    refused("bits was 4 and is now 8", bits=8)
    refused("rows was 8 and is now 4", samples=4)
    refused("calibration data has changed", dataset=tiny.write_rows(tmp_path / "other.jsonl", [64] * 8, seed=1))
    tiny.edit_tensors(own_llama, lambda tensors: tensors["model.layers.3.mlp.up_proj.weight"][77, 5].add_(1))
    refused("source's model.safetensors has changed")
    tiny.edit_config(own_llama, rms_norm_eps=1e-3)
    refused("source's config.json has changed")
    assert tiny.contents(work.work_folder(out)) == before
    assert quantkit.quantize(own_llama, out, dataset=rows, force=True)["resumed_layers"] == 0


def test_a_moved_source_is_the_same_job(llama, own_llama, rows, out):
    stop_in_layer_2(lambda: quantkit.quantize(llama, out, dataset=rows))
    assert quantkit.quantize(own_llama, out, dataset=rows)["resumed_layers"] == 2


def test_the_old_result_stays_until_its_replacement_is_complete(llama, rows, out, unbroken):
    quantkit.quantize(llama, out, dataset=rows)
    stop_in_layer_2(lambda: quantkit.quantize(llama, out, dataset=rows, bits=8, force=True))
    assert tiny.contents(out) == unbroken
    assert quantkit.quantize(llama, out, dataset=rows, bits=8, force=True)["resumed_layers"] == 2
    assert json.loads((out / output.REPORT).read_text())["recipe"]["bits"] == 8
