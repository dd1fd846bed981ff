"""`eval --tasks`, with task files that need no network."""

import json
import socket

import pytest
import reader
import tiny
import torch
import yaml

import quantkit
from quantkit.evaluation import passes

pytest.importorskip("lm_eval")

QUESTIONS = [{"question": f"{n} plus one is", "choices": ["ab", "xy", "77", "Q!"], "label": n % 4} for n in range(12)]


@pytest.fixture
def task(tmp_path):
    def write(name="sums", **changes):
        (data := tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
        config = {
            "task": name, "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
            "doc_to_text": "{{question}}", "doc_to_choice": "choices", "doc_to_target": "label",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }  # fmt: skip
        (path := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config | changes))
        return path

    return write


def log_likelihood(model, tokenizer, question, answer):
    ids = torch.tensor([tokenizer(f"{question} {answer}")["input_ids"]])
    return float(
        reader.logits(model, ids)[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-len(answer) - 1 :].sum()
    )


def test_scores_are_those_of_a_plain_forward_and_need_no_network(task, rows, tmp_path, out, monkeypatch, capsys):
    source = tiny.save(tmp_path / "source", "llama", torch.float32, tokenizer=True)
    quantkit.quantize(source, out, method="rtn", bits=2)
    surprise = task(
        "surprise", output_type="loglikelihood", doc_to_choice=None, doc_to_target=" {{choices[label]}}",
        metric_list=[{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    )  # fmt: skip
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: looked_up.append(host) or [])
    capsys.readouterr()
    result = quantkit.evaluate(out, source, dataset=rows, samples=1, tasks=f"{task()},{surprise}", task_limit=10)
    assert not looked_up and not capsys.readouterr().out

    tokenizer, labels = tiny.save_tokenizer(tmp_path / "tokenizer"), torch.tensor([n % 4 for n in range(10)])
    for folder, scores in ((out, result["tasks"]), (source, result["reference"]["tasks"])):
        model = reader.load(folder)
        logs = torch.tensor(
            [[log_likelihood(model, tokenizer, row["question"], each) for each in row["choices"]] for row in QUESTIONS]
        )[:10]
        assert scores["sums"]["acc"] == pytest.approx(float((logs.argmax(1) == labels).float().mean()))
        assert scores["sums"]["acc_stderr"] > 0
        assert scores["surprise"]["perplexity"] == pytest.approx(
            float((-logs[range(10), labels].mean()).exp()), rel=0.02
        )


def test_every_model_gets_the_same_examples(task, llama, own_llama, rows):
    metrics = [{"metric": "brier_score", "aggregation": "brier_score", "higher_is_better": False}]
    options = {"dataset": rows, "samples": 1, "tasks": [task(metric_list=metrics)], "task_limit": 3}
    first, second = quantkit.compare([llama, own_llama], **options, task_shots=2)["models"]
    assert first["tasks"] == second["tasks"] != quantkit.evaluate(llama, **options)["tasks"]


@pytest.mark.parametrize(("labels", "message"), [
    ('"0" "1"', "label '0'"), ("0.0 1.0", "label 0.0"), ("0 null", "label None"), ("0 -1", "label -1"),
    ("1 4", "Question 2 of sums has the label 4"), ("0 one", "cannot be loaded.*JSON parse error"),
])  # fmt: skip
def test_a_label_that_names_no_choice_is_refused(task, llama, tmp_path, labels, message):
    path = task().rename(tmp_path / "SUMS.YAML")
    row = '{"question": "a", "choices": ["a", "b", "c", "d"], "label": LABEL}\n'
    (tmp_path / "sums.jsonl").write_text("".join(row.replace("LABEL", label) for label in labels.split()))
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.evaluate(llama, tasks=path)


def test_a_bad_task_is_refused_before_the_first_layer(task, llama, monkeypatch):
    monkeypatch.setattr(passes, "advance", lambda *_: pytest.fail("a layer ran"))
    mistakes = {
        "no task file": "absent.yaml",
        "is empty": " , ",
        "cannot be loaded.*riddle": task("typo", doc_to_text="{{riddle}}"),
        "runs code": task("unsafe", unsafe_code=True),
    }
    for message, tasks in mistakes.items():
        with pytest.raises(quantkit.QuantkitError, match=message):
            quantkit.evaluate(llama, tasks=tasks)
    with pytest.raises(quantkit.QuantkitError, match="Add --tasks"):
        quantkit.evaluate(llama, task_limit=3)
    monkeypatch.setattr("quantkit.evaluation.tasks.total_memory", lambda _: 1000)
    with pytest.raises(quantkit.QuantkitError, match="has too little"):
        quantkit.evaluate(llama, tasks=task())
