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
    scored = {(r["model"], r["bits"], r["job"]): r for r in results if "kl" in r}
    timed = {r["job"]: r for r in results if (r.get("shapes"), r.get("layers"), r.get("cap")) == ("llama", 32, None)}

    for place, model in enumerate(dict.fromkeys(name for name, _, _ in scored)):
        mine = {(bits, job): result for (name, bits, job), result in scored.items() if name == model}
        widths = sorted({bits for bits, _ in mine}, reverse=True)
        columns = [(bits, text) for bits in widths for text in next(iter(mine.values()))["kl"]]
        header = [model, *(f"KL, {bits} bits, {text}" for bits, text in columns), f"MB at {widths[0]} bits"]
        rows = []
        for job in (job for job in (*OURS, *PEERS) if (widths[0], job) in mine):
            row = [
                job,
                *(f"{mine[bits, job]['kl'][text]:.3f}" if (bits, job) in mine else "" for bits, text in columns),
            ]
            row.append(f"{mine[widths[0], job]['bytes'] / 1e6:.1f}")
            if place == 0:
                speed = timed.get(job)
                row.append(f"{'~' * ('shallow_seconds' in speed)}{speed['seconds']:.0f} s" if speed else "")
            rows.append(row)
        show(header + ["Time, 8B shapes"] * (place == 0), rows)


if __name__ == "__main__":
    main()
