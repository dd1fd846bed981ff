"""Build the calibration corpus and the evaluation text that ship in the package.

Rows are sampled from Apache-2.0 models as prompts.yaml describes; written.yaml adds what those
models do badly. Usage: python scripts/corpus/build.py CACHE_DIR
"""

import argparse
import json
import lzma
import random
import re
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

HERE = Path(__file__).parent
TARGET = HERE.parents[1] / "quantkit" / "data"
BATCH, NEW_TOKENS = 128, 448
HELD_OUT_EVERY = 10
# Sampled text may look like someone's contact details, byline or copyright notice.
CONTACT = re.compile(r"(?i)https?://|www\.|\w@\w+\.\w|\d{3}[-. )]+\d{3}[-. ]\d{4}|copyright|©|author:|@author| by:")

Row = dict[str, Any]


def grouped_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **_: Any) -> Any:
    """Decode with the heads that share a key as one query, several times faster on a CPU."""
    attend = torch.nn.functional.scaled_dot_product_attention
    batch, heads, length, width = query.shape
    if length > 1:
        out = attend(query, key, value, mask, is_causal=mask is None, scale=scaling, enable_gqa=True)
    else:
        out = attend(query.reshape(batch, key.shape[1], -1, width), key, value, mask, scale=scaling)
    return out.reshape(batch, heads, length, width).transpose(1, 2), None


AttentionInterface.register("grouped", grouped_attention)
AttentionMaskInterface.register("grouped", sdpa_mask)


def sample(job: Row, fields: dict[str, list[Any]], seed: int) -> list[Row]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16, attn_implementation="grouped")
    model.to(device)
    rows: list[Row] = []
    while len(rows) < job["rows"]:
        prompts = [
            rng.choice(job["prompts"]).format(**{name: rng.choice(pool) for name, pool in fields.items()})
            for _ in range(min(BATCH, job["rows"] - len(rows)))
        ]
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        if job.get("chat"):
            brief = [[{"role": "system", "content": "You are a helpful assistant."}, *turn] for turn in turns]
            texts = tokenizer.apply_chat_template(brief, add_generation_prompt=True, tokenize=False)
        else:
            texts = [tokenizer.eos_token + prompt for prompt in prompts]
        inputs = tokenizer(texts, return_tensors="pt", padding=True, add_special_tokens=False).to(device)
        ids = model.generate(
            **inputs,
            do_sample=True,
            temperature=job["temperature"],
            top_k=500,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=tokenizer.eos_token_id,
        )
        answers = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for prompt, turn, answer in zip(prompts, turns, answers, strict=True):
            answer = answer.rstrip("\ufffd")  # the length limit can cut a character in two
            if job.get("chat"):
                rows.append({"kind": job["kind"], "messages": [*turn, {"role": "assistant", "content": answer}]})
            else:
                rows.append({"kind": job["kind"], "text": prompt + answer})
        print(f"{job['kind']}: {len(rows)} of {job['rows']}", flush=True)
    return rows


def usable(row: Row) -> bool:
    """Drop stubs, loops (they compress too well) and what names an owner."""
    text = row["text"] if "text" in row else row["messages"][-1]["content"]
    raw = text.encode()
    return len(text) > 120 and len(lzma.compress(raw)) > 0.25 * len(raw) and not CONTACT.search(text)


def write(name: str, rows: list[Row]) -> None:
    random.Random(0).shuffle(rows)
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (TARGET / name).write_bytes(lzma.compress(lines.encode(), preset=9))
    print(f"{name}: {len(rows)} rows, {(TARGET / name).stat().st_size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="folder that keeps finished jobs between runs")
    cache = parser.parse_args().cache
    cache.mkdir(parents=True, exist_ok=True)
    spec = yaml.safe_load((HERE / "prompts.yaml").read_text(encoding="utf-8"))
    rows: list[Row] = []
    for seed, job in enumerate(spec["jobs"]):
        path = cache / f"{seed}-{job['kind']}.json"
        if not path.exists():
            path.write_text(json.dumps(sample(job, spec["fields"], seed)))
        rows += filter(usable, json.loads(path.read_text()))
    written = yaml.safe_load((HERE / "written.yaml").read_text(encoding="utf-8"))
    write("evaluation.jsonl.xz", rows[::HELD_OUT_EVERY])
    del rows[::HELD_OUT_EVERY]
    write("calibration.jsonl.xz", rows + written)


if __name__ == "__main__":
    main()
