"""Obeys `prepare_stop` and `release`.

One rank leaving makes its peers' collectives raise, so a plain torch rank stops in two steps. First a signal
parks its main thread. When all ranks are parked, the handler raises SystemExit, and the group is destroyed
at exit. An engine with a shutdown of its own registers a plan in `plans` instead.
"""

import contextlib
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import groups
from .process import agent, in_background

_PARK_SIGNAL = signal.SIGRTMIN + 12
# A main thread that takes longer is in a call into C, and parks before it runs any more Python.
_PARK_SECONDS = 0.2
_THREADS_SECONDS = 2.0
_WAITING_FILES = ("threading.py", "selectors.py", "thread.py")


class Plan(NamedTuple):
    # Returns whether the process will exit by itself after `release`.
    prepare: Callable[[], bool]
    release: Callable[[], object]


plans: dict[str, Plan] = {}


class _Stop:
    def __init__(self) -> None:
        self.prepared = threading.Event()
        self.preparing = False
        self.parking = False
        self.parked = threading.Event()
        self.released = threading.Event()
        self.left = False
        self.had_threads = False
        self.finishing = False


_stop = _Stop()


def install() -> None:
    global _stop
    _stop = _Stop()
    agent.obey = _obey
    allow_parking()


def allow_parking() -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(_PARK_SIGNAL) == signal.SIG_DFL:
        signal.signal(_PARK_SIGNAL, _park)


def park() -> bool:
    """Holds the main thread until `leave`. Returns false where that cannot be done."""
    if signal.getsignal(_PARK_SIGNAL) is not _park:
        return False
    _stop.parking = True
    _signal_main_thread()
    _stop.parked.wait(_PARK_SECONDS)
    return True


def leave() -> None:
    if not _stop.parking:
        return
    # A collective on another thread fails as the peers leave, which is no news.
    threading.excepthook = lambda details: None
    _stop.had_threads = _has_working_threads()
    _stop.released.set()
    while threading.main_thread().is_alive() and not _stop.finishing:
        time.sleep(0.05)
    time.sleep(_THREADS_SECONDS)
    # Python waits for threads that know nothing of the stop before it runs any exit handler.
    if not _stop.finishing and any(not t.daemon and t.is_alive() for t in threading.enumerate()):
        _stop.had_threads = True
        groups.destroy_at_exit()
        flush_files()
        os._exit(0)


def has_left() -> bool:
    return _stop.left


def needs_hard_exit() -> bool:
    """A thread inside torch as the interpreter ends aborts the process, as can a collective that it left."""
    _stop.finishing = True
    return bool(_stop.left and agent.identity) and (_stop.had_threads or _has_working_threads())


def _has_working_threads() -> bool:
    frames = sys._current_frames()
    return any(
        os.path.basename(frames[thread.ident].f_code.co_filename) not in _WAITING_FILES
        for thread in threading.enumerate()
        if thread.ident in frames
        and thread is not threading.main_thread()
        and not thread.name.startswith("supervise-")
    )


def flush_files() -> None:
    """Does for the engine's open files what an ordinary exit would have done."""
    files = [each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            file.flush()


_PLAIN = Plan(lambda: agent.backend is not None and park(), leave)


def _plan() -> Plan:
    return plans.get(agent.identity.get("engine", ""), _PLAIN)


def _obey(order: dict[str, Any]) -> None:
    # Each on a thread of its own: any of them can block, and the agent's thread must go on listening.
    if order["type"] == "prepare_stop" and not _stop.preparing:
        agent.stopping = _stop.preparing = True
        in_background(_prepare)
    elif order["type"] == "release" and order.get("how") == "abort":
        agent.stopping = True
        in_background(groups.abort)
    elif order["type"] == "release" and _stop.preparing:
        in_background(_release)


def _prepare() -> None:
    exits = False
    try:
        exits = _plan().prepare()
    finally:
        agent.report("prepared", exits=exits)
        _stop.prepared.set()


def _release() -> None:
    _stop.prepared.wait()
    _plan().release()


def _signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, _PARK_SIGNAL)


def _park(number: int, frame: object) -> None:
    if not (agent.stopping and _stop.parking) or _stop.parked.is_set():
        return
    if not threading.main_thread().is_alive():
        return
    if agent.lock._is_owned():  # type: ignore[attr-defined]
        # Parking here would silence the agent.
        threading.Timer(0.01, _signal_main_thread).start()
        return
    _stop.parked.set()
    _stop.released.wait()
    _stop.left = True
    raise SystemExit(0)
