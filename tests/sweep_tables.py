"""Gives each engine a quantized head and table of every model type that it loads, and writes configs/tables.yaml."""

import argparse
import io
import json
import warnings
from contextlib import redirect_stderr, suppress
from pathlib import Path
from unittest.mock import patch

import reader
import shrink
import sweep
import torch
import yaml

import quantkit
from quantkit.errors import gist

RESULTS = sweep.LOADERS.with_name("tables.yaml")
# For each engine, the settings that make each case.
CASES = {
    "transformers": {
        "compressed-tensors head": {"embedding_part": "output"},
        "compressed-tensors table": {"embedding_part": "input"},
        "compressed-tensors tied table": {"embedding_part": "both"},
    },
    "vllm": {
        "compressed-tensors head": {"embedding_part": "output"},
        "compressed-tensors table": {"embedding_part": "both"},
        "gptq head": {"embedding_part": "output"},
    },
    "sglang": {"compressed-tensors head": {"embedding_part": "output"}, "gptq head": {"embedding_part": "output"}},
}


def make(kind, engine, case, work):
    """The result, without the safeguards that an earlier sweep led to. None if it is refused for other reasons."""
    tied = {"tie_word_embeddings": True} if "tied" in case else {}
    source, folder = work / kind / f"source{'-tied' * bool(tied)}", work / kind / f"{engine} {case}".replace(" ", "-")
    try:
        source.exists() or shrink.save(source, kind, **tied)
    except Exception:
        return None
    with (
        suppress(quantkit.QuantkitError),
        patch("quantkit.engines.tables.table_results", lambda: dict.fromkeys(CASES, {})),
    ):
        with patch("quantkit.engines.guarded", unguarded):
            settings = {"method": "rtn", "format": case.split()[0], "engine": engine, **CASES[engine][case]}
            report = quantkit.quantize(source, folder, force=True, sync=False, **settings)
        return folder if report["engines"][engine]["loads"] is not False else None
    return None


def unguarded(config, *_):
    return config


def in_transformers(folder):
    """Its logits are held against those of the weights that quantkit reads."""
    quantkit.convert(folder, dense := folder.with_name("dense"), format="dense", force=True, sync=False)
    expected = reader.logits(reader.load(dense), sweep.IDS[:2])
    try:
        model = reader.from_pretrained(folder)[0]  # it calls the factor of Gemma's table missing, and makes it anew
        distance = reader.divergence(reader.logits(model, sweep.IDS[:2]), expected).median()
    except Exception as error:
        return {"outcome": "raises", "detail": gist(error)}
    return {"outcome": "loads" if distance < 1e-7 else "wrong", "detail": f"KL {distance:.3g}"}


def try_case(engine, python, case, work):
    """Each folder's outcome."""
    loaders = yaml.safe_load(sweep.LOADERS.read_bytes())
    tried = {kind for name in sweep.SERVERS for kinds in loaders[name][sweep.DEFAULT].values() for kind in kinds}
    kinds = loaders[engine][case.split()[0]]["loads"] if python else sorted(tried)
    folders = [folder for kind in kinds if (folder := make(kind, engine, case, work))]
    found = sweep.run_loader(python, engine, folders)[1] if python else {f: in_transformers(f) for f in folders}
    return {str(folder): result for folder, result in found.items()}


def try_engine(engine, python, work):
    """Weights that the engine leaves unfilled in the unquantized model too do not count."""
    outcomes = {}
    for case in CASES[engine]:
        if not (saved := work / f"{engine} {case}.json").exists():
            saved.write_text(json.dumps(try_case(engine, python, case, work), indent=1))
        found = {Path(folder).parent.name: result for folder, result in json.loads(saved.read_text()).items()}
        found = {kind: result for kind, result in found.items() if not sweep.ONLY_HERE.search(result["detail"])}
        unfilled = [work / kind / "source" for kind in found if found[kind]["detail"].startswith("not filled")]
        sources = sweep.run_loader(python, engine, unfilled)[1] if unfilled else {}
        same = {path.parent.name for path in sources if sources[path]["detail"] == found[path.parent.name]["detail"]}
        loads = [kind for kind in found if found[kind]["outcome"] == "loads" or kind in same]
        outcomes[case] = {"fails": [kind for kind in found if kind not in loads]} | ({"loads": loads} if python else {})
        print(engine, case, f"{len(loads)} of {len(found)} load", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder. Cases that it holds are not run again")
    parser.add_argument("engine", choices=CASES)
    parser.add_argument("--python", help="for vllm and sglang, a Python that has the engine")
    options = parser.parse_args()
    if bool(options.python) == (options.engine == "transformers"):
        parser.error("vllm and sglang need --python, and transformers takes none")
    warnings.simplefilter("ignore")
    with redirect_stderr(io.StringIO()), torch.no_grad():
        outcomes = try_engine(options.engine, options.python, options.work)
    results = yaml.safe_load(RESULTS.read_bytes()) | {options.engine: outcomes}
    heading = "# What each engine's loader does with a quantized head or table. tests/sweep_tables.py writes this.\n"
    RESULTS.write_text(heading + yaml.safe_dump(results, sort_keys=False, default_flow_style=None, width=100))


if __name__ == "__main__":
    main()
