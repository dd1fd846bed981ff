"""Decoding one sequence. On a GPU the step is a CUDA graph, since Python launches its kernels slower than they run."""

import inspect
import warnings
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, StaticLayer

from quantkit.model import compat
from quantkit.runtime.attention import one_token_attention
from quantkit.runtime.joining import Joint, join, joined, watching

SHORTEST_CACHE, GROWTH = 512, 4  # a fixed cache takes its whole memory at once, so it starts short
Forward = Callable[[Tensor, Any], tuple[Tensor, Any]]  # from ids and a cache to the last logits and the cache


class Decoder:
    """Runs one generation at a time. With `compile`, the step on a GPU is also fused by `torch.compile`."""

    def __init__(self, model: Any, compile: bool = False) -> None:
        self._model, self._device, self._graphs = getattr(model, "thinker", model), model.device, dict[int, _Graph]()
        taken = inspect.signature(self._model.forward).parameters
        self._cache_name = max(("past_key_values", "cache", "cache_params", "state"), key=taken.__contains__)
        self._options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in taken else {}
        self._step: Forward = torch.compile(self._forward, dynamic=False) if compile else self._forward
        self._layers, self._joints = 0, list[Joint]()
        if _has_graphs(self._device):
            self._study()

    @property
    def uses_graphs(self) -> bool:
        return self._layers > 0

    def _forward(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        options = self._options | {self._cache_name: cache}
        if cache is not None and compat.forgets_position(self._model.config):
            options["position_ids"] = torch.full_like(ids, cache.get_seq_length())
        output = self._model(input_ids=ids, use_cache=True, **options)
        return output.logits[:, -1], output.get(self._cache_name)

    @torch.no_grad()
    def _study(self) -> None:
        """Run a token, to see whether the cache suits a graph and which Linears share an input."""
        with watching(self._model) as calls:
            cache = self._forward(torch.zeros(1, 1, dtype=torch.int64, device=self._device), None)[1]
        if compat.has_fixed_step(self._model, cache):
            self._layers, self._joints = len(cache.layers), join(calls)

    @torch.no_grad()
    def tokens(
        self, prompt: list[int], limit: int, choose: Callable[[Tensor, Tensor], Tensor]
    ) -> Generator[int, None, None]:
        """Up to `limit` tokens after `prompt`. `choose` picks each from the ids so far and float32 logits `[1, V]`."""
        ids, graph, cache = torch.tensor([prompt], device=self._device), None, None
        for length in range(len(prompt), len(prompt) + limit):
            if graph and length <= graph.size:
                logits = graph.logits
            elif graph := self._graph(length):
                graph.cache.reset()
                logits = self._forward(ids, graph.cache)[0]
            else:
                logits, cache = self._forward(ids if cache is None else ids[:, -1:], cache)
            token = choose(ids, logits.to(torch.float32, copy=True))
            ids = torch.cat([ids, token[:, None]], 1)
            yield graph.step(token) if graph and length < graph.size else int(token)

    def _graph(self, length: int) -> "_Graph | None":
        size = SHORTEST_CACHE
        while size <= length:
            size *= GROWTH
        if self.uses_graphs and size not in self._graphs:
            graph = _Graph(self._layers, size, self._device)
            with joined(self._joints), one_token_attention(self._device):
                if graph.record(self._forward, self._step):
                    self._graphs[size] = graph
                else:
                    self._layers = 0
        return self._graphs.get(size)


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class _Graph:
    def __init__(self, layers: int, size: int, device: torch.device) -> None:
        # Windows are left to the mask: a layer that slides counts its tokens in Python, which a graph would not repeat.
        self.size, self.cache = size, Cache(layers=[StaticLayer(size) for _ in range(layers)])
        self._token = torch.zeros(1, 1, dtype=torch.int64, device=device)

    def record(self, forward: Forward, step: Forward) -> bool:
        """False if the step waits for the device, as a graph cannot."""
        with torch.cuda.device(self._token.device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|TensorFloat32")
            forward(self._token, self.cache)  # allocates it
            before = torch.cuda.get_sync_debug_mode()
            try:
                torch.cuda.set_sync_debug_mode("error")
                forward(self._token, self.cache)
            except RuntimeError:
                return False
            finally:
                torch.cuda.set_sync_debug_mode(before)
            step(self._token, self.cache)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.logits = step(self._token, self.cache)[0]
        return True

    def step(self, token: Tensor) -> int:
        """Start on the `logits` that follow `token`. Gives its number, which the caller can use in the meantime."""
        number = self._token.copy_(token).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(token.device).record_event()
        self._graph.replay()
        copied.synchronize()
        return int(number)
