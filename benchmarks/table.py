"""Markdown tables of the results that accuracy.py and speed.py have collected. A job's latest result counts."""

import argparse
import json
from pathlib import Path

from job import OURS, PEERS


def show(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    results = [json.loads(line) for line in (parser.parse_args().work / "results.jsonl").read_text().splitlines()]
    scored = {(r["model"], r["scheme"], r["job"]): r for r in results if "kl" in r}
    timed = {
        (r["scheme"], r["job"]): r
        for r in results
        if (r.get("shapes"), r.get("layers"), r.get("cap")) == ("llama", 32, None)
    }

    for place, model in enumerate(dict.fromkeys(name for name, _, _ in scored)):
        mine = {(scheme, job): result for (name, scheme, job), result in scored.items() if name == model}
        schemes = list(dict.fromkeys(scheme for scheme, _ in mine))
        columns = [(scheme, text) for scheme in schemes for text in next(iter(mine.values()))["kl"]]
        header = [model, *(f"KL, {scheme}, {text}" for scheme, text in columns), f"MB, {schemes[0]}"]
        rows = []
        for job in (job for job in (*OURS, *PEERS) if any((scheme, job) in mine for scheme in schemes)):
            row = [
                job,
                *(f"{mine[each, job]['kl'][text]:.3g}" if (each, job) in mine else "" for each, text in columns),
            ]
            row.append(f"{first['bytes'] / 1e6:.1f}" if (first := mine.get((schemes[0], job))) else "")
            if place == 0:
                speed = timed.get((schemes[0], job))
                row.append(f"{'~' * ('shallow_seconds' in speed)}{speed['seconds']:.0f} s" if speed else "")
            rows.append(row)
        show(header + ["Time, 8B shapes"] * (place == 0), rows)


if __name__ == "__main__":
    main()
