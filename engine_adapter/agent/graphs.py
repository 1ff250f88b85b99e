"""Frees CUDA graphs before a communicator goes: NCCL's destroy and abort wait for each graph that uses it."""

import sys
import weakref
from typing import Any

from .hook import Call
from .process import agent, safely

# Each with its device.
_captured: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def note(graph: Any) -> None:
    if agent.backend == "nccl":
        _captured[graph] = sys.modules["torch.cuda"].current_device()


def free() -> None:
    for graph in list(_captured):
        # Whichever thread takes it frees it, since two must not.
        if (device := _captured.pop(graph, None)) is not None:
            safely(_reset, graph, device)


def free_if_stopping(call: Call) -> None:
    """An engine that runs on may destroy a group, and still need its graphs."""
    if agent.stopping:
        free()


def _reset(graph: Any, device: int) -> None:
    # On a new thread, CUDA would else make a context on GPU 0.
    with sys.modules["torch.cuda"].device(device):
        graph.reset()
