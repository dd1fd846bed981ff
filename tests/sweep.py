"""Shrinks every text-generating model type of the installed transformers, quantizes it and judges the result.

Writes docs/models.md. Given the Pythons of both engines, it first tries their loaders on every result, and rewrites
quantkit/configs/loaders.yaml. Exits with 1 if any type gives a wrong model or a wrong verdict.
"""

import argparse
import io
import json
import re
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from pathlib import Path
from unittest.mock import patch

import reader
import shrink
import torch
import transformers
import yaml

import quantkit
from quantkit.errors import ENGINES, UnsupportedModel, gist

ROOT = Path(__file__).parent.parent
LOADERS = ROOT / "quantkit/configs/loaders.yaml"
OUTCOMES = {"loads": "yes", "raises": "no", "wrong": "no, silently"}
DEFAULT = "compressed-tensors"
FORMATS = {"gptq": {}, "awq": {}, "fp8": {}, "mxfp4": {}, "modelopt": {"scheme": "fp8-tensor"}}
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
# Failures that come of the CPU, or of a tiny model's shapes.
ONLY_HERE = re.compile("for the current device|incompatible with GPTQMarlin|divisible by|exceeds dimension")
SERVERS = ("vllm", "sglang")
OTHER_ON_A_GPU = {"vllm": (), "sglang": ("glm4_moe", "glm4v_moe")}  # there, shared experts join the routed ones
IDS = torch.randint(shrink.TEXT_IDS.start, shrink.TEXT_IDS.stop, (8, 32), generator=torch.Generator().manual_seed(0))


def judge(source, work, **settings):
    """Quantize to `work/coarse` and `work/fine`, and hold both against a reader that is not ours. Gives the report."""
    rows = work / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()))
    coarse, fine, common = work / "coarse", work / "fine", {"dataset": rows, "group_size": 32, "force": True}
    report = quantkit.quantize(source, coarse, **common, **settings)
    quantkit.quantize(source, fine, **common, **settings, bits=8)
    load = reader.load
    if not report["engines"]["transformers"]["loads"]:
        load = reader.load_decoded
        assert not _runs(reader.from_pretrained, coarse), "transformers was said not to load it, and raised no error"
    expected = reader.logits(reader.load(source), IDS)
    kl, finer = (reader.divergence(reader.logits(load(folder), IDS), expected) for folder in (coarse, fine))
    # A wrong fold or layout would not shrink with the step. The median, since a few tokens change their experts.
    assert finer.median() < kl.median() / 30, f"KL is {kl.median():.3g} at 4 bits and {finer.median():.3g} at 8"
    ours = quantkit.evaluate(coarse, source, dataset=rows)["kl"]
    assert abs(ours - kl.mean()) < 0.03 * ours + 1e-7, f"eval gives a KL of {ours:.4g} and the reader {kl.mean():.4g}"
    with suppress(Exception):  # a model with towers may also be opened as a language model alone
        alone = transformers.AutoModelForCausalLM.from_pretrained(fine, dtype=torch.float32)
        finer = reader.divergence(reader.logits(alone, IDS), expected)
    assert finer.median() < kl.median() / 30, "AutoModelForCausalLM loads it wrongly"
    return report


def _runs(load, folder):
    try:
        return reader.logits(load(folder)[0], IDS) is not None
    except Exception:
        return False


def try_type(kind, work):
    source = work / "source"
    try:
        shrink.save(source, kind)
    except Exception as error:
        return {"result": "not tested", "note": "no tiny model could be built", "detail": gist(error)}
    try:
        report = judge(source, work)
    except UnsupportedModel as error:
        assert not (work / "coarse").exists()
        return {"result": "refused", "note": re.sub(rf"^{kind} (is not supported yet: )?|\.$", "", str(error))}
    except Exception as error:
        if not _runs(lambda folder: [reader.load(folder)], source):
            return {"result": "not tested", "note": "transformers cannot run the tiny model", "detail": gist(error)}
        return {"result": "FAILS", "note": repr(error)[:300]}
    verdict = report["engines"]["transformers"]
    facts = {"experts": bool(report["tokens_per_expert"]), "transformers": verdict["loads"]}
    return {"result": "passes", **facts, "formats": in_other_formats(kind, work)}


def run_loader(python, engine, folders):
    """The engine's version, and its outcome for each folder."""
    command = [python, Path(__file__).with_name("engine_loader.py"), engine, *folders]
    version, *lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return version, {Path(result["folder"]): result for result in map(json.loads, lines)}


def in_other_formats(kind, work):
    """Results for the engines' loaders alone. Gives each format with the engines whose kernels would take it."""
    takers, sources = {}, dict.fromkeys(FORMATS, work / "source")
    with suppress(Exception):  # blocks need keys and values of 128 rows
        sources["fp8"] = shrink.save(work / "wide", kind, **WIDE_HEADS)
    for name, settings in FORMATS.items():
        with suppress(quantkit.QuantkitError):
            options = {"method": "rtn", "format": name, "dataset": work / "rows.jsonl", "force": True}
            verdicts = quantkit.quantize(sources[name], work / name, **options, **settings)["engines"]
            takers[name] = [engine for engine in SERVERS if verdicts[engine]["loads"] is not False]
    return takers


def try_engine(python, engine, work, results):
    """A failure counts only if the engine loads the unquantized model: its code may want keys that a tiny one lacks."""
    version, found = run_loader(python, engine, [work / kind / "coarse" for kind in results])
    failed = [folder.with_name("source") for folder, result in found.items() if result["outcome"] != "loads"]
    found |= run_loader(python, engine, failed)[1]

    def outcome(kind, name):
        ours, source = (found.get(work / kind / each, {"outcome": None}) for each in (name, "source"))
        if ours["outcome"] == "wrong" and ours["detail"] == source.get("detail"):
            return "loads"
        if ONLY_HERE.search(ours.get("detail", "")):
            return None
        builds = source["outcome"] == "loads" or found.get(work / kind / "coarse", {}).get("outcome") == "loads"
        counts = kind not in OTHER_ON_A_GPU[engine] and (builds or ours["outcome"] in ("loads", "lacks"))
        return ours["outcome"] if counts else None

    built = [kind for kind in results if outcome(kind, "coarse") not in (None, "lacks")]
    others = [
        work / kind / name for kind in built for name, takers in results[kind]["formats"].items() if engine in takers
    ]
    found |= run_loader(python, engine, others)[1]
    (work / f"{engine}.json").write_text(json.dumps(list(found.values()), indent=1))
    outcomes = {"version": version, "lacks": [kind for kind in results if outcome(kind, "coarse") == "lacks"]}
    for format, name in {DEFAULT: "coarse", **{name: name for name in FORMATS}}.items():
        outcomes[format] = {key: [kind for kind in built if outcome(kind, name) == key] for key in OUTCOMES}
    return outcomes


def record(outcomes):
    """Replaces the outcomes of these engines, and keeps those of the others."""
    heading = (
        "# What each engine's loader does with our result. tests/sweep.py and tests/sweep_exllama.py write this.\n"
    )
    every = yaml.safe_load(LOADERS.read_bytes()) | outcomes
    LOADERS.write_text(heading + yaml.safe_dump(every, sort_keys=False, default_flow_style=None, width=100))


def word(loader, kind):
    """For the default format, and then the others in which the loader does something else."""
    if kind in loader["lacks"]:
        return "lacks the model"
    words = {name: text for name in (DEFAULT, *FORMATS) for key, text in OUTCOMES.items() if kind in loader[name][key]}
    usual = words.get(DEFAULT, "")
    others = (
        {text: [name for name in words if words[name] == text] for text in words.values() if text != usual}
    ).items()
    return "; ".join([usual, *(f"{', '.join(names)}: {text}" for text, names in others)])


def write_table(results):
    loaders, counts = yaml.safe_load(LOADERS.read_bytes()), Counter(result["result"] for result in results.values())
    path, mark = ROOT / "docs/models.md", "<!-- tests/sweep.py writes the rest. -->\n"
    lines = [
        f"With transformers {transformers.__version__}, {counts['passes']} of {len(results)} types pass, "
        f"{counts['refused']} are refused and {counts['not tested']} could not be tested.\n",
        f"| Type | Experts | transformers | {' | '.join(ENGINES[n] + ' ' + loaders[n]['version'] for n in SERVERS)} |",
        "|---|---|---|---|---|",
    ]
    for kind, result in results.items():
        if result["result"] == "passes":
            found = (word(loaders[name], kind) for name in SERVERS)
            cells = ["yes" * result["experts"], "yes" if result["transformers"] else "no", *found]
            lines.append(f"| {kind} | {' | '.join(cells)} |")
    lines += ["", "| Type | Result | Reason |", "|---|---|---|"]
    others = {kind: result for kind, result in results.items() if result["result"] != "passes"}
    lines += [f"| {kind} | {result['result']} | {result['note']} |" for kind, result in others.items()]
    path.write_text(path.read_text().partition(mark)[0] + mark + "\n" + "\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder of about 8 GB. Types that it holds are not run again")
    for engine in SERVERS:
        parser.add_argument(f"--{engine}-python")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    untried = {engine: {"version": "", "lacks": ()} for engine in SERVERS}
    for kind in sorted(shrink.CLASSES):
        if not (saved := options.work / kind / "result.json").exists():
            shutil.rmtree(saved.parent, ignore_errors=True)
            saved.parent.mkdir(parents=True)
            # The engines are to see results without safeguards.
            with patch("quantkit.engines.servers.loader_results", lambda: untried), redirect_stderr(io.StringIO()):
                saved.write_text(json.dumps(try_type(kind, saved.parent)))
            print(kind, saved.read_text(), flush=True)
        results[kind] = json.loads(saved.read_text())
    if all(pythons := {engine: getattr(options, f"{engine}_python") for engine in SERVERS}.values()):
        passed = {kind: result for kind, result in results.items() if result["result"] == "passes"}
        with ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(try_engine, python, name, options.work, passed)
                for name, python in zip(SERVERS, pythons, strict=True)
            ]
        outcomes = {name: job.result() for name, job in zip(SERVERS, jobs, strict=True)}
        record(outcomes)
    write_table(results)
    sys.exit(any(result["result"] == "FAILS" for result in results.values()))


if __name__ == "__main__":
    main()
