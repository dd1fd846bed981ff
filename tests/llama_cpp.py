"""llama.cpp's programs as readers of a GGUF file."""

import json
import subprocess
from pathlib import Path

import numpy as np
import torch

CONTEXT = 64


class LlamaCpp:
    def __init__(self, programs):
        self.programs = Path(programs)

    def run(self, program, *arguments):
        command = [self.programs / f"llama-{program}", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    def tokens(self, file, text):
        (prompt := file.parent.parent / "prompt.txt").write_bytes(text.encode())
        return json.loads(self.run("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable"))

    def log_probabilities(self, file, text):
        """Rows of tokens, and what it predicts after each token in their second halves, but for the last."""
        (prompt := file.parent.parent / "prompt.txt").write_text(text)
        saved = prompt.with_suffix(".logits")
        self.run(
            "perplexity", "-m", file, "-f", prompt, "-c", CONTEXT, "--chunks", 2, "-t", 1, "--kl-divergence-base", saved
        )
        raw = saved.read_bytes()
        _, size, rows = np.frombuffer(raw, np.int32, 3, 8)
        ids = np.frombuffer(raw, np.int32, rows * CONTEXT, 20).reshape(rows, CONTEXT)
        steps = np.frombuffer(raw, np.uint16, offset=20 + ids.nbytes).reshape(rows, CONTEXT // 2 - 1, -1)
        scale, least = np.split(steps[..., :4].copy().view(np.float32), 2, -1)
        return torch.tensor(ids).long(), torch.tensor(least + scale * steps[..., 4 : 4 + size])
