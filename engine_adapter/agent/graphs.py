"""Frees CUDA graphs before a communicator goes: NCCL's destroy and abort wait for each graph that uses it."""

import contextlib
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
    # Taken one at a time, since other threads may be capturing or freeing too.
    with contextlib.suppress(KeyError):
        while True:
            safely(_reset, *_captured.popitem())


def free_if_stopping(call: Call) -> None:
    """For a call after which a stopping engine replays no graph."""
    if agent.stopping:
        free()


def _reset(graph: Any, device: int) -> None:
    # On a new thread, CUDA would else make a context on GPU 0.
    with sys.modules["torch.cuda"].device(device):
        graph.reset()
