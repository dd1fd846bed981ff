"""Starting job.py and reading its answer."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def launch(python: str, *arguments: object) -> dict[str, Any]:
    command = [python, str(Path(__file__).with_name("job.py")), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def show(label: str, result: dict[str, Any]) -> None:
    figures = (f"{key} {value:.4g}" for key, value in result.items() if isinstance(value, float))
    print(f"{label:<34} {'  '.join(figures)}", flush=True)
