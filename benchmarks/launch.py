"""Starting job.py, and keeping its answers for table.py."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from job import OURS, PEERS


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, help="a scratch folder, which also collects the results")
    ours = [job for job, settings in OURS.items() if settings.get("method") not in ("fp8", "exl3") and job != "qqq"]
    usual = [*ours, "llm-compressor-gptq", "llm-compressor-awq", "auto-round"]
    parser.add_argument("--jobs", nargs="+", choices=[*OURS, *PEERS], default=usual)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")


def launch(options: argparse.Namespace, job: str, *arguments: object) -> dict[str, Any]:
    python = options.peer_python if job in PEERS else sys.executable
    command = [python, str(Path(__file__).with_name("job.py")), job, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"job"')))


def record(work: Path, result: dict[str, Any]) -> None:
    line = json.dumps(result)
    print(line, flush=True)
    with (work / "results.jsonl").open("a") as results:
        results.write(line + "\n")
