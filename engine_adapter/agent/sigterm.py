"""Reports a SIGTERM that the engine handles. Its shutdown would otherwise seem to start with someone else."""

import functools
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from .process import agent, safely

_real_signal, _real_getsignal = signal.signal, signal.getsignal


class _Reporting:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> object:
        if not agent.stopping:
            safely(agent.report, "terminating")
        return self.handler(number, frame)


def _as_given(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Reporting) else handler


@functools.wraps(_real_signal)
def _signal(signalnum: Any, handler: Any) -> Any:
    reported = signalnum == signal.SIGTERM and callable(handler)
    return _as_given(_real_signal(signalnum, _Reporting(handler) if reported else handler))


@functools.wraps(_real_getsignal)
def _getsignal(signalnum: Any) -> Any:
    return _as_given(_real_getsignal(signalnum))


def install() -> None:
    signal.signal, signal.getsignal = _signal, _getsignal
