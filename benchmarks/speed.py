"""Speed and memory on a GPU: a random model of a real one's shapes, 128 x 2048 tokens, integers in groups of 128."""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from launch import add_common_arguments, launch, record
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 128256
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3_moe": {
        "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
    "deepseek_v3": {"first_k_dense_replace": 0},  # the defaults are the real model's
}  # fmt: skip
FEW_EXPERTS = {"qwen3_moe": {"num_experts": 8}, "deepseek_v3": {"n_routed_experts": 16}}


def make_model(work: Path, kind: str, layers: int, **changes: Any) -> Path:
    folder = work / f"{kind}-{layers}{'-small' * bool(changes)}"
    if not folder.exists():
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": layers, "max_position_embeddings": 8192}
        config = AutoConfig.for_model(kind, **sizes | SHAPES[kind] | changes)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="5GB")
        words = ["<unk>", "w", "1", *(f"w{number}" for number in range(1, config.vocab_size - 2))]
        # The peers and GGUF want one, even for token ids.
        tokenizer = Tokenizer(
            models.BPE({word: place for place, word in enumerate(words)}, [("w", "1")], unk_token="<unk>")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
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
    parser.add_argument("--shapes", choices=SHAPES, default="llama")
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--extrapolate", nargs="*", default=[], help="jobs to time on 1 and --short layers instead")
    parser.add_argument("--short", type=int, default=3)
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that torch may take")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows, output = make_rows(options.work), options.work / "output"
    model = partial(make_model, options.work, options.shapes)

    for job in options.jobs:
        short = job in options.extrapolate
        more = ["--scheme", options.scheme, "--warm-up", model(1, **FEW_EXPERTS.get(options.shapes, {}))]
        more += [*(["--shallow", model(1)] if short else []), *["--cap", options.cap] * bool(options.cap)]
        result = launch(options, job, model(options.short if short else options.layers), output, rows, *more)
        shutil.rmtree(output)
        if short:
            result["layer_seconds"] = (result["seconds"] - result["shallow_seconds"]) / (options.short - 1)
            result["seconds"] += result["layer_seconds"] * (options.layers - options.short)
        facts = {"scheme": options.scheme, "shapes": options.shapes, "layers": options.layers, "cap": options.cap}
        record(options.work, result | facts | {"device": torch.cuda.get_device_name()})


if __name__ == "__main__":
    main()
