import json
import subprocess
import sys

import pytest

from quantkit import cli
from quantkit.recipe import CONFIGS, build_recipe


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
