"""Progress and messages on stderr, results on stdout. Names and paths are never read as markup."""

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median_low
from typing import Any

import rich.progress
from rich.cells import cell_len
from rich.console import Console
from typer import Exit

from quantkit.errors import ENGINES, duration, grid_in_words, rows_in_words
from quantkit.progress import Progress

_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
messages = Console(stderr=True, **_PLAIN)
results = Console(**_PLAIN)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """With the characters that would steer a terminal spelled out, but for line breaks and tabs."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str, style: str | None = None) -> None:
    messages.print(plain(message), style=style)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_piece(text: str) -> None:
    """Part of a line, at once, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def print_facts(console: Console, facts: Iterable[tuple[str, str]]) -> None:
    facts = list(facts)
    width = max(len(label) for label, _ in facts)
    for label, value in facts:
        console.print(plain(f"{label:<{width}}  {value}"))


def print_report(
    report: dict[str, Any], as_json: bool, facts: Callable[[dict[str, Any]], list[tuple[str, str]]] = lambda _: []
) -> None:
    """Of a command that has written a folder."""
    if as_json:
        print_json(report)
        return
    check = report["check"]
    checked = f"{check['tensors']:,} tensors read back"
    if "kl" in check:
        checked += f"; KL {check['kl']:.3g} on {rows_in_words(check)}"
    wrote = f"{report['output']} in {duration(report['seconds'])}"
    print_facts(results, [("Wrote", wrote), ("Checked", checked), *facts(report)])


def print_table(columns: dict[str, list[str]]) -> None:
    """Names on the left, then figures. Empty columns are left out, and a narrow terminal cuts nothing short."""
    table = [[plain(cell) for cell in (heading, *cells)] for heading, cells in columns.items() if any(cells)]
    widths = [max(map(cell_len, column)) for column in table]
    for number, (name, *figures) in enumerate(zip(*table, strict=True)):
        gap, *gaps = (" " * (width - cell_len(cell)) for width, cell in zip(widths, (name, *figures), strict=True))
        line = "  ".join([name + gap, *map(str.__add__, gaps, figures)])
        results.print(line.rstrip(), style=None if number else "bold")


def size(count: float) -> str:
    unit, scale = next((unit, scale) for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= scale)
    return f"{count / (scale or 1e3):.1f} {unit}"


def grids(schemes: list[dict[str, Any]]) -> str:
    if len(schemes) == 1:
        return grid_in_words(schemes[0])
    if len(schemes) > 4:
        counts = Counter[int]()
        for scheme in schemes:
            counts[scheme["bits"]] += scheme["linears"]
        return "Linears by bits: " + ", ".join(f"{count} at {bits}" for bits, count in sorted(counts.items()))
    return "; ".join(f"{grid_in_words(scheme)} ({scheme['linears']} Linears)" for scheme in schemes)


def engines(verdicts: dict[str, dict[str, Any]]) -> list[tuple[str, str]]:
    facts = []
    for name, verdict in verdicts.items():
        words = {True: "loads it", False: "will not load it", None: "not tried with this architecture"}[
            verdict["loads"]
        ]
        if sizes := verdict["tensor_parallel"]:
            words += f"; tensor parallel {', '.join(map(str, sizes))}"
        facts.append((ENGINES[name], words + (f" ({verdict['reason']})" if verdict["reason"] else "")))
    return facts


def data(sample: dict[str, Any]) -> str:
    rows = f"{sample['rows']:,} rows of up to {sample['seq_len']:,} tokens"
    return f"{sample['dataset']}: {rows}, {sample['tokens']:,} tokens in all (BOS: {sample['bos']})"


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Interrupted. Run the same command to go on from the last finished layer.")
        raise Exit(130) from None


class Bar(Progress):
    """A progress bar with the time left, on terminals."""

    def __init__(self) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[left]}"),
            console=messages,
            transient=True,
            disable=not messages.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", left="")
        self._title, self._total = "", 0
        self._times: list[float] = []

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def time_left(self, done: int) -> str:
        # The median, because the first step also compiles kernels.
        steps = [later - earlier for earlier, later in pairwise(self._times[-20:])]
        return f"{duration(median_low(steps) * (self._total - done))} left" if steps and done < self._total else ""

    def stage(self, title: str, done: int, total: int) -> None:
        if title != self._title:
            self._title, self._total, self._times = title, total, []
        self._times.append(time.monotonic())
        self._bar.start()  # not sooner: a download draws bars of its own
        self._bar.update(self._task, description=plain(title), completed=done, total=total, left=self.time_left(done))

    def announce(self, facts: Iterable[tuple[str, str]], notes: list[str]) -> None:
        print_facts(messages, facts)
        for note in notes:
            self.note(note)

    def note(self, message: str) -> None:
        say(f"Note: {message}", "yellow")
