"""Takes a process's stacks: from py-spy, else from its agent's faulthandler."""

import itertools
import os
import threading
import time
from collections.abc import Callable

from ..processes import read_stat
from .dumps import from_dump
from .frames import NoStacks, ProcessStacks
from .py_spy import from_py_spy
from .waited_file import waited_file

_FRAMES_WITH_CODE = 8
_LEAST_WAIT_SECONDS = 0.1
_MAX_CODE_CHARACTERS = 200


def take_stacks(
    pid: int,
    *,
    dump_file: str | None = None,
    send_dump_signal: Callable[[], bool] | None = None,
    timeout: float = 3.0,
) -> ProcessStacks:
    """Takes about `timeout` seconds at most, never stops the process, and reports failure in `problem`."""
    deadline = time.monotonic() + timeout
    stacks = ProcessStacks(pid, stat.state if (stat := read_stat(pid)) else None)
    if stacks.state in (None, "Z", "X"):
        stacks.problem = "the process has ended"
        return stacks

    def find_waited_file() -> None:
        stacks.waited_file = waited_file(pid)

    # What hangs the process, a dead file server for one, can hang a read of its memory or its source.
    file_search = _in_background(find_waited_file)
    can_dump = dump_file and send_dump_signal and stacks.state not in ("T", "t")
    try:
        stacks.threads = from_py_spy(pid, deadline - (timeout / 3 if can_dump else 0))
        stacks.source = "py-spy"
    except NoStacks as problem:
        stacks.problem = str(problem)
    if not stacks.threads and can_dump and dump_file and send_dump_signal:
        try:
            stacks.threads = from_dump(dump_file, send_dump_signal, deadline)
            stacks.source, stacks.problem = "faulthandler", None
        except NoStacks as problem:
            stacks.problem = f"{stacks.problem}; {problem}"
    for reader in (_in_background(lambda: _add_code(stacks)), file_search):
        reader.join(max(deadline - time.monotonic(), _LEAST_WAIT_SECONDS))
    return stacks


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="stack-reader", daemon=True)
    thread.start()
    return thread


def _add_code(stacks: ProcessStacks) -> None:
    for thread in sorted(stacks.threads, key=lambda each: not each.is_main):
        for frame in thread.frames[: _FRAMES_WITH_CODE if thread.is_main else 1]:
            frame.code = _source_line(os.path.join(f"/proc/{stacks.pid}/cwd", frame.file), frame.line)


def _source_line(path: str, number: int) -> str | None:
    try:
        if number < 1 or not os.path.isfile(path):
            return None
        with open(path, encoding="utf-8", errors="replace") as file:
            return next(itertools.islice(file, number - 1, None), "").strip()[:_MAX_CODE_CHARACTERS] or None
    except (OSError, ValueError):
        return None
