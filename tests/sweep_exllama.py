"""Gives ExLlamaV3's loader a tiny result of each architecture that it shares with transformers.

Rewrites its part of quantkit/configs/loaders.yaml. The codes are random, since only names, shapes and types count.
"""

import argparse
import io
import json
import re
import subprocess
import warnings
from contextlib import redirect_stderr, suppress
from pathlib import Path
from unittest.mock import patch

import shrink
import sweep
import tiny
import torch
import transformers
import yaml

import quantkit
from quantkit import rings
from quantkit.engines import unguarded
from quantkit.model.checkpoint import open_checkpoint

SETTINGS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def run_loader(python, folders):
    """Its version and architectures, and its outcome for each folder."""
    command = [python, Path(__file__).with_name("exllama_loader.py"), *folders]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    release, *results = map(json.loads, lines)
    return release, {Path(result["folder"]): result for result in results}


def random_search(tiles, bits, codebook):
    return rings.states(rings.pack(torch.randint(1 << bits, tiles.shape, dtype=torch.uint8), bits))


def quantize(source, out, **settings):
    rows = tiny.write_rows(out.with_name("rows.jsonl"), [64])
    with patch("quantkit.kernels.trellis.search", random_search), redirect_stderr(io.StringIO()):
        return quantkit.quantize(source, out, method="exl3", effort="fast", dataset=rows, force=True, **settings)


def unguard(folder):
    """Without the safeguard that an earlier sweep led to."""
    tiny.edit_config(folder, architectures=unguarded(open_checkpoint(folder)).config["architectures"])


def save(folder, kind, **changes):
    """A tiny model, with the config keys and the files that ExLlamaV3 needs of it."""
    settings = SETTINGS["types"].get(kind, {})
    shrink.save(folder, kind, torch.bfloat16, **settings.get("model", {}) | changes)
    config = json.loads((folder / "config.json").read_text())
    lifted = config["text_config"] if settings.get("flat") else {}
    tiny.edit_config(folder, **lifted | shrink._merge(config, settings.get("config", {})))
    if "vision_config" in config:
        images = SETTINGS["images"] | settings.get("images", {})
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    return folder


def in_layer(names):
    return sorted({re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in names})


def save_sources(architectures, work):
    """Gives the name of each model: its architecture, and then the type of its language model if that is unusual."""
    for name in sorted({*architectures} & {*shrink.CLASSES.values()}):
        kind = getattr(transformers, name).config_class.model_type
        with suppress(Exception):  # no tiny model can be built
            yield save(work / name / "source", kind).parent.name
        if inner := SETTINGS["inside"].get(name):
            text = shrink._shrink(transformers.CONFIG_MAPPING[inner]().to_dict())
            yield save(work / f"{name} {inner}" / "source", kind, text_config=text).parent.name


def try_architectures(python, work):
    """A failure counts only if it loads the unquantized model: it may want keys or names that a tiny one lacks."""

    def run(names, leaf):
        for name in names:
            unguard(work / name / leaf)
        found = run_loader(python, [work / name / leaf for name in names])[1]
        return {folder.parent.name: result for folder, result in found.items()}

    release = run_loader(python, [])[0]
    sources, tables, unusual = run([*save_sources(release["architectures"], work)], "source"), {}, {}
    for name, source in sources.items():
        if "table" in source and f"{source['table']}.weight" not in tiny.tensors(work / name / "source"):
            tables[name] = source["table"]
        elif "quantizes" in source:
            try:
                quantize(work / name / "source", out := work / name / "exl3", rules=[{"bits": 4}])  # kv_b_proj too
            except quantkit.QuantkitError as error:
                print(name, "is refused:", error)
                continue
            coded = {key.removesuffix(".trellis") for key in tiny.tensors(out) if key.endswith(".trellis")}
            unusual[name] = in_layer(coded - {*source["quantizes"]})
    results = run(unusual, "exl3")
    dense = {name: keys for name, keys in unusual.items() if keys and results[name]["outcome"] != "loads"}
    for name, keys in dense.items():
        quantize(work / name / "source", work / name / "exl3", rules=[{"match": key, "skip": True} for key in keys])
    results |= run(dense, "exl3")
    (work / "exllamav3.json").write_text(json.dumps([*sources.values(), *results.values()], indent=1))
    found, ignored = dict.fromkeys([*release["architectures"], *sources], "untried"), {}
    for name, result in results.items():
        if "loads" in (result["outcome"], sources[name]["outcome"]):
            found[name] = result["outcome"]
            ignored[name] = in_layer(key for key in result.get("unread", ()) if key.endswith("correction_bias"))
    return {
        "version": release["version"],
        **{key: [name for name in found if found[name] == key] for key in (*sweep.OUTCOMES, "untried")},
        "dense": {name: keys for name, keys in dense.items() if found[name] == "loads"},
        "ignores": {name: keys for name, keys in ignored.items() if keys},
        "table": tables,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--exllamav3-python", required=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sweep.record({"exllamav3": try_architectures(options.exllamav3_python, options.work)})


if __name__ == "__main__":
    main()
