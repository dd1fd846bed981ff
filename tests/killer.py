"""Runs jobs in forked processes, and kills each at a seeded moment. Forking spares each run the imports.

A moment is some microseconds after the nth time that the job opens, makes, renames or removes a path of its output.
"""

import json
import os
import random
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

import tiny
import torch

import quantkit
from quantkit.loopers import snapshots
from quantkit.loopers.work import work_folder

EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "shutil.copyfile", "shutil.rmtree"}


def forked(job, output, moment=None, delay=0):
    """Gives how the process ended, and the paths that it had touched."""
    log = output.parent.with_suffix(".log")
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), log.read_text().splitlines()
    seen, file = [], log.open("w", buffering=1)

    def audit(event, arguments):
        if event in EVENTS and str(arguments[0]).startswith(str(output)):
            seen.append(file.write(f"{event} {arguments[0]}\n"))
            if len(seen) == moment:
                die = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
                die.start() if delay else die.run()

    sys.addaudithook(audit)
    try:
        job()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if moment:  # the timer may still be on its way
        threading.Event().wait(5)
    os._exit(0)


def main(folder, command, source, settings, count, publishing):
    output, old, rng = Path(folder, "run", "out"), Path(folder, "old"), random.Random(command + settings)
    work, settings = work_folder(output), json.loads(settings) | {"device": "cpu", "force": publishing}

    def job():
        getattr(quantkit, command)(source, output, **settings)

    def reset():
        shutil.rmtree(output.parent, ignore_errors=True)
        shutil.copytree(old, output) if publishing else output.parent.mkdir()

    torch.set_num_threads(1)
    snapshots.BYTES_PER_SECOND = 1e18
    if publishing:
        quantkit.quantize(source, old, method="rtn", bits=8, device="cpu")
        (old / "notes.txt").write_text("mine")
    reset()
    job()
    whole = tiny.contents(output)
    reset()
    touched = forked(job, output)[1]
    first = next(place for place, line in enumerate(touched) if "index.json" in line) if publishing else 0
    last = len(touched) - 5  # threads make the count vary a little
    for part in range(count):  # one moment in each stretch of the run
        reset()
        moment = 1 + first + int((part + rng.random()) * (last - first) / count)
        status, seen = forked(job, output, moment, rng.choice([0, 0, rng.random() / 200]))
        assert status == -signal.SIGKILL, (status, seen[-1])
        if output.exists():
            assert tiny.contents(output) in (whole, publishing and tiny.contents(old)), seen[-1]
        if any(work.glob("*")) or tiny.contents(output) != whole:
            job()
        assert tiny.contents(output) == whole and not any(work.glob("*")), seen[-1]
        print("resumed after", seen[-1], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:5], int(sys.argv[5]), sys.argv[6] == "True")
