import os
import shutil

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

import tiny  # noqa: E402

import quantkit  # noqa: E402


def pytest_addoption(parser):
    for engine in ("vllm", "sglang", "exllamav3"):
        parser.addoption(f"--{engine}-python", help=f"a Python that has {engine}, to try its weight loader")
    parser.addoption("--llama-cpp", help="the folder of llama.cpp's programs, if they are not on PATH")
    parser.addoption(
        "--peer-python", help="a Python that has other quantizers, to read their files and be read by them"
    )


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Four layers in several shards, with a tokenizer. Tests that change it work on `own_llama`."""
    return tiny.save(tmp_path_factory.mktemp("models") / "llama", "llama", num_hidden_layers=4, tokenizer=True)


@pytest.fixture
def own_llama(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "llama")


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", [64] * 8)


@pytest.fixture(scope="session")
def unbroken(llama, rows, tmp_path_factory):
    """The files of the default job."""
    quantkit.quantize(llama, folder := tmp_path_factory.mktemp("unbroken") / "out", dataset=rows)
    return tiny.contents(folder)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
