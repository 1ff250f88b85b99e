"""Runs one rank's shard of the model: forward passes, compiling, graph capture and sampling."""

import inspect
import os
import shutil
import sysconfig
from collections.abc import Callable
from typing import Any

import torch
from transformers import StaticCache, StaticLayer

_MAX_CONTEXT = 2048
_GREEDY_BELOW = 1e-5
_WARM_UP_STEPS = 3


class Runner:
    """Prompts run eagerly. A single token always has the same shapes, so that step is compiled once."""

    def __init__(self, model: Any, device: Any) -> None:
        self.model = model
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", _MAX_CONTEXT)
        self.context_length: int = min(positions, _MAX_CONTEXT)
        self._device = device
        self._cache = StaticCache(model.config, max_cache_len=self.context_length)
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = {"cache" if renamed else "past_key_values": self._cache}
        # Other layers, such as sliding windows, count their length in Python, which a graph would freeze.
        self._is_static = all(type(layer) is StaticLayer for layer in self._cache.layers)
        self._decode: Callable[[Any], Any] = self._logits
        self._token = torch.zeros((1, 1), dtype=torch.long, device=device)
        self._graph: Any = None
        self._graph_logits: Any = None

    def reset(self) -> None:
        self._cache.reset()

    def forward(self, tokens: list[int]) -> Any:
        """Appends `tokens` to the sequence and returns the logits of the next one."""
        if len(tokens) > 1:
            logits = self._logits(torch.tensor([tokens], device=self._device))
        elif self._graph is None:
            logits = self._decode(self._token.fill_(tokens[0]))
        else:
            self._token.fill_(tokens[0])
            self._graph.replay()
            logits = self._graph_logits
        return logits.cpu()  # Waits for the GPU, so that a step that has ended has really run.

    def warm_up(self) -> None:
        self.reset()
        self.forward([0, 0])  # The first use allocates the cache, which must not happen inside a graph.
        for _ in range(_WARM_UP_STEPS):
            self.forward([0])

    def obstacle_to_compiling(self) -> str | None:
        if not self._is_static:
            return "this model's cache has no fixed shape"
        # Triton builds its launchers with a C compiler; kernels for CPUs are C++.
        variable, default, language = ("CC", "gcc", "C") if self._on_gpu else ("CXX", "g++", "C++")
        if not shutil.which(compiler := os.environ.get(variable, default)):
            return f"there is no {language} compiler ({compiler})"
        if not os.path.exists(os.path.join(sysconfig.get_config_var("INCLUDEPY"), "Python.h")):
            return "Python's headers are not installed (Python.h)"
        return None

    def compile(self) -> None:
        self._decode = torch.compile(self._logits, dynamic=False)
        self.warm_up()

    @property
    def can_capture(self) -> bool:
        config = self.model.config.get_text_config()
        # Routing to experts and rescaling positions read tensors on the host, which a capture forbids.
        has_experts = any("expert" in name for name, _ in self.model.named_modules())
        rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        return self._on_gpu and self._is_static and not has_experts and rope not in ("dynamic", "longrope")

    def capture_graph(self) -> None:
        # Libraries set up their workspaces on a stream's first use, which has to come before the capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.warm_up()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls of its own meanwhile, which the default mode would fail on.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._graph_logits = self._decode(self._token)
        self._graph = graph

    @property
    def _on_gpu(self) -> bool:
        return bool(self._device.type == "cuda")

    def _logits(self, tokens: Any) -> Any:
        output = self.model(input_ids=tokens, use_cache=True, logits_to_keep=1, **self._cache_argument)
        return output.logits[0, -1]


class Sampler:
    def __init__(self, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0) -> None:
        self._temperature = temperature
        self._top_p = top_p
        self._random = torch.Generator().manual_seed(seed)

    def choose(self, logits: Any) -> int:
        if self._temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        chances = (logits.double().nan_to_num(nan=-1e30).clamp(-1e30, 1e30) / self._temperature).softmax(0)
        if self._top_p < 1:
            ordered, tokens = chances.sort(descending=True)
            chances[tokens[1:][ordered.cumsum(0)[:-1] >= self._top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._random))
