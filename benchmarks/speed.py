"""Speed and memory on a GPU: a random model of Llama-3-8B's shapes, 128 x 2048 tokens, int4 in groups of 128."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import torch
from launch import launch, show
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

VOCABULARY = 128256
SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def make_model(work: Path, layers: int) -> Path:
    folder = work / f"llama-{layers}"
    if not folder.exists():
        torch.manual_seed(0)
        config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, max_position_embeddings=8192, **SHAPES)
        with torch.device("cuda"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="5GB")
        tokenizer = Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>"))  # the peer wants one, even for token ids
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<unk>").save_pretrained(folder)
        torch.cuda.empty_cache()
    return folder


def make_rows(work: Path) -> Path:
    ids = torch.randint(VOCABULARY, (128, 2048), generator=torch.Generator().manual_seed(0))
    path = work / "rows.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder with 35 GB free")
    parser.add_argument("--peer-python", help="a Python that has llm-compressor; without it the peer is skipped")
    parser.add_argument("--memory", action="store_true", help="also run 4 and 32 layers under a 12 GiB cap")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows, output = make_rows(options.work), options.work / "output"
    print(torch.cuda.get_device_name(), "torch", torch.__version__)

    def run(label: str, python: str, tool: str, layers: int, *more: object) -> dict[str, float]:
        result = launch(python, tool, make_model(options.work, layers), output, rows, *more)
        shutil.rmtree(output)
        show(label, result)
        return result

    warm = ("--warm-up", make_model(options.work, 1))
    ours = run("quantkit", sys.executable, "quantkit", 32, *warm)
    if options.memory:
        few, many = (run(f"quantkit, {n} layers, 12 GiB", sys.executable, "quantkit", n, "--cap", 12) for n in (4, 32))
        print(f"Host memory at 32 layers is {many['host_gib'] / few['host_gib']:.2f} times that at 4.")
    if options.peer_python:
        peer = run("llm-compressor", options.peer_python, "llm-compressor", 32, *warm)
        print(f"quantkit is {peer['seconds'] / ours['seconds']:.1f} times as fast.")


if __name__ == "__main__":
    main()
