"""quantkit inspect"""

from rich.tree import Tree

import quantkit
from quantkit.cli import display, options
from quantkit.cli.requantize import table_facts


def command(
    model: options.Model, trust_remote_code: options.TrustRemoteCode = False, json: options.Json = False
) -> None:
    """Show a model's size, bits per weight, module tree, and which engines load it."""
    result = quantkit.inspect(model, trust_remote_code=trust_remote_code)
    if json:
        display.print_json(result)
        return
    size = f"{display.size(result['bytes'])} in {result['shards']} shard{'s' * (result['shards'] != 1)}"
    facts = [
        ("Model", f"{result['model']} ({result['model_type']})"),
        ("Size", f"{size}, {result['weights']:,} weights at {result['bits_per_weight_overall']:.2f} bits"),
    ]
    if quantized := result["quantization"]:
        real = f"{quantized['bits_per_weight']:.2f} bits for each quantized weight"
        facts += [("Quantized", f"{quantized['format']}, {display.grids(quantized['schemes'])}; {real}")]
        facts += table_facts(quantized["tables"])
        facts += [("Cache", quantized["kv_cache"])] * bool(quantized["kv_cache"])
    elif result["engines"]:
        facts.append(("Engines", "for what `quantize` would write by default:"))
    facts += display.engines(result["engines"])
    if result["unsupported"]:
        facts.append(("Note", result["unsupported"]))
    display.print_facts(display.results, facts)
    for kind in result["tree"]:
        tree = Tree(f"Layers {_spans(kind['layers'])}")
        for number, group in enumerate(kind["groups"], 1):
            absorber = group["absorber"]
            balance = f"balanced into {absorber['module']} ({absorber['kind']})" if absorber else "no absorber"
            branch = tree.add(f"Input {number}: {balance}")
            for name, (rows, columns) in group["linears"].items():
                experts = f"{group['experts']} experts of " * bool(group["experts"])
                branch.add(
                    f"{name}  {experts}{rows} x {columns}" + ", adds to the residual stream" * (name in kind["writers"])
                )
        for name, reason in kind["dense"].items():
            tree.add(f"{name} stays as it is: {reason}")
        display.results.print(tree, soft_wrap=False)


def _spans(indices: list[int]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
