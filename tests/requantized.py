"""What the tests of quantized tables and heads share."""

import json

import tiny
import torch
from tiny import tensors

import quantkit

TABLE, HEAD = "model.embed_tokens", "lm_head"
STOPS = {"transformers": "transformers_weights", "vllm": "head_dtype", "sglang": "use_ngram_embedding"}
IDS = torch.arange(8, 136).view(2, -1)


def maker(folder):
    """Gives a quantized Llama, in float32 so that readers agree exactly. Its original lies beside it."""

    def make(tied, format="compressed-tensors", **settings):
        if not (source := folder / f"llama-{tied}").exists():
            tiny.save(source, "llama", torch.float32, tie_word_embeddings=tied)
        if not (result := folder / f"{format}-{tied}").exists():
            quantkit.quantize(source, result, method="rtn", format=format, sync=False, **settings)
        return result

    return make


def requantize(source, out, **settings):
    """Checks what holds for every result: its other tensors, its size, its verdicts and their safeguards."""
    before = tiny.contents(source)
    report = quantkit.requantize_embeddings(source, out, **{"method": "rtn", "sync": False} | settings)
    old, new = tensors(source), tensors(out)
    ends = {"input": ["embed_tokens"], "output": [HEAD]}.get(settings.get("part"), ["embed_tokens", HEAD])
    for name in old:
        if name.endswith("bias") or name.split(".")[-2] not in ends and name != f"{HEAD}.weight_scale":
            assert old[name].dtype == new[name].dtype and bytes_of(old[name]) == bytes_of(new[name]), name
    assert tiny.contents(source) == before
    assert report["output_bytes"] == sum(tensor.nbytes for tensor in new.values())
    assert loads(report) == loads(quantkit.inspect(out))
    assert all(STOPS[engine] not in config_of(out) for engine in STOPS if loads(report)[engine])
    return report


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def loads(report):
    return {engine: verdict["loads"] for engine, verdict in report["engines"].items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def grids(folder):
    return {table["part"]: table["scheme"] for table in quantkit.inspect(folder)["quantization"]["tables"]}


def our_logits(folder):
    quantkit.convert(folder, dense := folder.with_name("dense"), format="dense", force=True, sync=False)
    return tiny.their_logits(dense, IDS)


def distance(first, second):
    return float((first - second).norm() / second.norm())
