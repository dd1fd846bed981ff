"""Token-by-token decoding of one sequence. On a GPU the step is a CUDA graph, since launching it takes longer than it."""

import inspect
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, StaticLayer

SHORTEST_CACHE, GROWTH = 512, 4  # every step attends to the whole of a fixed cache, so it starts short
_STATES = ("past_key_values", "cache_params", "state")  # the names under which models hand back their cache
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class Decoder:
    """Runs one generation at a time. With `compile`, the step on a GPU is also fused by `torch.compile`."""

    def __init__(self, model: Any, compile: bool = False) -> None:
        self._model, self._graphs = model, dict[int, _Graph]()
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        self._step = torch.compile(self._forward, dynamic=False) if compile else self._forward
        self.uses_graphs = model.device.type == "cuda" and _has_fixed_step(model)

    def _forward(self, ids: Tensor, **state: Any) -> Any:
        return self._model(input_ids=ids, use_cache=True, **self._options, **state)

    @torch.no_grad()
    def tokens(
        self, prompt: list[int], limit: int, choose: Callable[[Tensor, Tensor], Tensor]
    ) -> Generator[int, None, None]:
        """Up to `limit` tokens after `prompt`. `choose` picks each from the ids so far and float32 logits `[1, V]`."""
        ids, graph, state = torch.tensor([prompt], device=self._model.device), None, dict[str, Any]()
        for length in range(len(prompt), len(prompt) + limit):
            if graph and length <= graph.size:
                logits = graph.step(ids[:, -1:])
            elif graph := self._graph(length):
                graph.cache.reset()
                logits = self._forward(ids, past_key_values=graph.cache).logits
            else:
                output = self._forward(ids[:, -1:] if state else ids, **state)
                logits, state = output.logits, {name: output[name] for name in _STATES if name in output}
            token = choose(ids, logits[:, -1].to(torch.float32, copy=True))
            ids = torch.cat([ids, token[:, None]], 1)
            yield int(token)

    def _graph(self, length: int) -> "_Graph | None":
        size = SHORTEST_CACHE
        while size <= length:
            size *= GROWTH
        if self.uses_graphs and size not in self._graphs:
            graph = _Graph(self._model, size)
            self.uses_graphs = graph.record(self._forward, self._step)
            if self.uses_graphs:
                self._graphs[size] = graph
        return self._graphs.get(size)


def _has_fixed_step(model: Any) -> bool:
    """Whether it keeps only keys and values between steps, and declares a forward that does not branch on data."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return model._can_compile_fullgraph and not model._is_stateful and _PLAIN_LAYERS.issuperset(kinds)


def fixed_cache(model: Any, size: int) -> Cache:
    """Windows are left to the mask: a layer that slides counts its tokens in Python, which a graph would not repeat."""
    return Cache(layers=[StaticLayer(size) for _ in range(model.config.get_text_config().num_hidden_layers)])


class _Graph:
    def __init__(self, model: Any, size: int) -> None:
        self.size, self.cache = size, fixed_cache(model, size)
        self._token, self._graph = torch.zeros(1, 1, dtype=torch.int64, device=model.device), torch.cuda.CUDAGraph()

    def record(self, forward: Callable[..., Any], step: Callable[..., Any]) -> bool:
        """False if the step waits for the device, as a graph cannot."""
        with torch.cuda.device(self._token.device):
            forward(self._token, past_key_values=self.cache)  # allocates it
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward(self._token, past_key_values=self.cache)
            except RuntimeError:
                return False
            finally:
                torch.cuda.set_sync_debug_mode("default")
            step(self._token, past_key_values=self.cache)
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._logits = step(self._token, past_key_values=self.cache).logits
        return True

    def step(self, token: Tensor) -> Tensor:
        self._token.copy_(token)
        self._graph.replay()
        return self._logits
