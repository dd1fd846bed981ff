import io
import json
import shutil
import subprocess
import sys

import pytest
import tiny

from quantkit import cli
from quantkit.cli import display
from quantkit.configs import CONFIGS
from quantkit.recipe import build_recipe


@pytest.fixture
def run(capsys, monkeypatch):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantkit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return command


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "quantkit", "quantize", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers"}


def test_a_run_needs_no_triton(llama, rows, out):
    script = "import sys; sys.modules['triton'] = None; from quantkit.cli import main; main()"
    command = [sys.executable, "-c", script, "quantize", llama, "-o", out, "--dataset", rows, "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["kernels"] == "torch"


def test_quantize_eval_and_inspect(run, llama, tmp_path, monkeypatch):
    (here := tmp_path / "[red]it's :smile:").mkdir()
    monkeypatch.chdir(here)
    code, results, messages = run("quantize", llama, "--samples", 4, "--asymmetric")
    out = here / "llama-w4a16-gptq"
    assert code == 0 and f"from_pretrained({str(out)!r})" in results
    assert "1,024 tokens" in messages and "Layer 4/4" in messages

    code, results, _ = run("eval", out, "--reference", llama, "--samples", 2, "--json")
    assert code == 0 and json.loads(results)["kl"] > 0
    assert "Top-1 agreement" in run("eval", out, "--reference", llama, "--samples", 2)[1]
    assert json.loads(run("inspect", out, "--json")[1])["quantization"]["symmetric"] is False
    assert "balanced into self_attn.v_proj" in run("inspect", llama)[1]


def test_eval_gives_a_table_of_plain_names(run, llama, rows, tmp_path):
    folders = [shutil.copytree(llama, tmp_path / name) for name in ("[red]a :smile:", "b\x1b[2J")]
    code, results, _ = run("eval", *folders, "--reference", llama, "--dataset", rows)
    heading, original, first, second, data = results.splitlines()
    assert code == 0 and heading.split()[:3] == ["Model", "Size", "Bits/weight"] and "KL 99%" in heading
    assert original.startswith("llama (reference)") and "512 tokens" in data
    assert first.startswith("[red]a :smile: ") and second.startswith(r"b\x1b[2J ")
    assert first.endswith("100.00%") and len(first) == len(second) == len(heading)
    assert len(json.loads(run("eval", *folders, "--dataset", rows, "--json")[1])["models"]) == 2


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("matplotlib", "plot", ["eval", "absent/", "--plot", "a.png"]),
        ("lm_eval", "tasks", ["eval", "absent/", "--tasks", "piqa"]),
        ("uvicorn", "serve", ["serve", "absent/"]),
    ],
)
def test_a_missing_extra_is_named_before_any_work(run, monkeypatch, module, extra, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, messages = run(*arguments)
    assert code == 1 and messages.endswith(f"pip install '.[{extra}]'\n") and messages.count("\n") == 1


def test_generate_streams_plain_text_and_says_how_fast(run, own_llama, monkeypatch):
    (own_llama / "generation_config.json").write_text('{"suppress_tokens": [2]}')
    options = ["--max-tokens", 200, "--temperature", 5, "--seed", 0]
    code, results, messages = run("generate", own_llama, "Hi", *options)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    exact = json.loads(run("generate", own_llama, "-", *options, "--json")[1])["text"]
    assert code == 0 and "tokens per second" in messages
    assert results == display.plain(exact) + "\n" != exact + "\n"


def test_serve_takes_its_key_from_the_environment(run, monkeypatch):
    pytest.importorskip("fastapi")
    assert "needs a key" in run("serve", "absent/", "--host", "0.0.0.0")[2]
    monkeypatch.setenv("QUANTKIT_API_KEY", "two words")
    messages = run("serve", "absent/")[2]
    assert "without spaces" in messages and "two words" not in messages


def test_a_mistake_gets_one_line(run, llama, out):
    code, results, messages = run("quantize", llama, "-o", out, "--group-size", 48)
    assert (code, results) == (1, "") and messages.startswith("Error: The group size 48") and messages.count("\n") == 1


def test_options_take_precedence_over_a_recipe(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfscheme: w3a16\r\ngroup_size: channel\r\n")
    assert (build_recipe(path, {}).bits, build_recipe(path, {"bits": 5, "group_size": None}).group_size) == (3, -1)
    assert build_recipe(path, {"bits": 5}).bits == 5


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIGS / "recipes").glob("*.yaml")))
def test_named_recipes(name):
    assert name.startswith(build_recipe(name, {}).label)


@pytest.mark.parametrize(
    "options",
    [
        "--method exl3 --bits 2 --head-bits 2",
        "--method paroquant",
        "--format gguf",
        "--format qqq --group-size -1",
        "--scheme nf4 --adapter-rank 2",
        "--scheme nvfp4 --kv-cache fp8 --format modelopt",
        "--target-bits 6 --embedding-scheme fp8",
    ],
)
def test_every_kind_of_result_is_shown(run, tmp_path, out, options):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128, "num_key_value_heads": 4, "vocab_size": 288}
    tiny.save_tokenizer(source := tiny.save(tmp_path / "source", "llama", **sizes), words=True)
    command = ["quantize", str(source), "-o", str(out), "--effort", "fast", "--samples", "4", "--seq-len", "64"]
    status, printed, _ = run(*command, *options.split())
    assert status == 0 and "tensors read back; KL" in printed
    assert "Quantized" in run("inspect", out)[1]
