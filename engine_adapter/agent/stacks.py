"""Lets the supervisor see this process's stacks: at a crash, on a signal, and through ptrace."""

import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .. import protocol
from .hook import Function
from .process import agent

STACK_SIGNAL = signal.SIGRTMIN + 11
_PR_SET_PTRACER = 0x59616D61

_crash_handler_is_ours = False


def install() -> int:
    """Returns the signal that dumps the stacks."""
    global _crash_handler_is_ours
    faulthandler.register(STACK_SIGNAL, _open(protocol.stacks_file(agent.folder, os.getpid())))
    # faulthandler has one destination for crashes. If the user chose one, it stays.
    if not faulthandler.is_enabled():
        faulthandler.enable(_open(protocol.crash_file(agent.folder, os.getpid())))
        _crash_handler_is_ours = True
    return STACK_SIGNAL


def allow_tracing() -> None:
    """Under Yama, py-spy is this process's sibling and needs leave. Elsewhere the call fails, harmlessly."""
    tracer = os.environ.get(protocol.TRACER_VARIABLE, "")
    if tracer.isdecimal():
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (int(tracer), 0, 0, 0)))


def main_thread_stack() -> Iterator[CodeType]:
    """Innermost first."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame.f_code
        frame = frame.f_back


def _open(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _after_fork() -> None:
    """A child's crash must not be written into its parent's file."""
    global _crash_handler_is_ours
    faulthandler.unregister(STACK_SIGNAL)
    if _crash_handler_is_ours:
        _crash_handler_is_ours = False
        faulthandler.disable()


def _noting_takeover(enable: Function) -> Function:
    @functools.wraps(enable)
    def enable_for_engine(*args: Any, **kwargs: Any) -> Any:
        global _crash_handler_is_ours
        _crash_handler_is_ours = False
        return enable(*args, **kwargs)

    return enable_for_engine


faulthandler.enable = _noting_takeover(faulthandler.enable)
os.register_at_fork(after_in_child=_after_fork)
