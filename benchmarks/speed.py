"""Speed and memory on a GPU: a random model of Llama-3-8B's shapes, 128 x 2048 tokens, int4 in groups of 128."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from launch import add_common_arguments, launch, record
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
    add_common_arguments(parser)
    parser.add_argument("--extrapolate", nargs="*", default=[], help="jobs to time on 1 and 3 layers instead of 32")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that torch may take")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows, output, single = make_rows(options.work), options.work / "output", make_model(options.work, 1)

    for job in options.jobs:
        short = job in options.extrapolate
        more = ["--warm-up", single, *["--shallow", single] * short, *["--cap", options.cap] * bool(options.cap)]
        result = launch(options, job, make_model(options.work, 3 if short else options.layers), output, rows, *more)
        shutil.rmtree(output)
        if short:
            result["seconds"] += (result["seconds"] - result["shallow_seconds"]) / 2 * (options.layers - 3)
        facts = {"layers": options.layers, "cap": options.cap, "device": torch.cuda.get_device_name()}
        record(options.work, result | facts)


if __name__ == "__main__":
    main()
