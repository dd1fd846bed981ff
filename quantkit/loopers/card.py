"""The section that a result's model card gets, after the source's own text. It holds no path and no time."""

import html
import re
from collections import Counter
from typing import Any

from quantkit.errors import ENGINES, grid_in_words, rows_in_words
from quantkit.recipe import as_yaml

CARD = "README.md"
_BEGIN, _END = "<!-- quantkit: begin -->", "<!-- quantkit: end -->"
_EARLIER = re.compile(rf"^{_BEGIN}\r?$.*^{_END}\r?$\n?".encode(), re.DOTALL | re.MULTILINE)


def with_section(card: bytes, report: dict[str, Any]) -> bytes:
    """The section of an earlier run describes another checkpoint, so it goes."""
    kept, facts = _EARLIER.sub(b"", card), [f"- {label}: {_text(value)}" for label, value in _facts(report) if value]
    parts = [_BEGIN, "## Quantization", "\n".join(facts)]
    if settings := report.get("recipe") or report.get("options"):
        parts += ["The settings:", _code("yaml", as_yaml({k: v for k, v in settings.items() if v is not None}))]
    parts += ["To use it from its folder:", _code(*_loading(report)), _END]
    gap = b"" if not kept or kept.endswith(b"\n\n") else b"\n\n"
    return kept + gap + "\n\n".join(parts).encode(errors="replace") + b"\n"


def _facts(report: dict[str, Any]) -> list[tuple[str, str | None]]:
    data, check, bits = report.get("data"), report["check"], report.get("bits_per_weight")
    grids = [f"{each['linears']} Linears at {grid_in_words(each)}" for each in report.get("schemes", ())]
    grids += [f"{each['name']} at {grid_in_words(each)}" for each in report.get("tables", ())]
    engines = [ENGINES[name] for name, verdict in report.get("engines", {}).items() if verdict["loads"]]
    methods = Counter(row["method"] for row in report.get("modules", ()) if "method" in row)
    kl = f"{check['kl']:.2g} nats from {check['reference']}, on {rows_in_words(check)}" if "kl" in check else None
    return [
        ("Made", f"by quantkit {report['versions']['quantkit']} from {report['model']}, whose licence applies"),
        ("Format", report.get("format") or report.get("recipe", {}).get("format")),
        ("Methods", ", ".join(f"{count} Linears by {method}" for method, count in methods.items())),
        ("Quantized", "; ".join(grids) if report.get("format") != "dense" else None),
        ("Size", f"{report['output_bytes'] / 1e6:,.1f} MB" + (f", {bits:.2f} bits a quantized weight" if bits else "")),
        ("Calibration", data and f"{data['tokens']:,} tokens ({data['dataset']})"),
        ("KL", kl),
        ("Expected to load in", ", ".join(engines)),
    ]


def _loading(report: dict[str, Any]) -> tuple[str, str]:
    if report.get("file"):
        return "sh", "llama-cli -m ./*.gguf"
    if "reference" in report:
        return "python", 'import quantkit\n\nmodel = quantkit.load(QUANTIZED_MODEL, adapter=".")'
    verdict = report["engines"].get("transformers", {"loads": report.get("format") == "dense"})
    if verdict["loads"] and report.get("loader") and not report.get("adapter"):
        return "python", f'import transformers\n\nmodel = transformers.{report["loader"]}.from_pretrained(".")'
    return "python", 'import quantkit\n\nmodel = quantkit.load(".")'


def _text(words: str) -> str:
    """Names come from users, and must not become markup, links or further lines."""
    escaped = html.escape(" ".join(words.split()), quote=False)
    return re.sub(r"[\\`*_\[\]|~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", escaped)


def _code(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"
