"""Reads a process's stacks from outside, with py-spy."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time

from .frames import NoStacks, StackFrame, ThreadStack

_PY_SPY_TRIES = 4
_REAP_SECONDS = 0.1
_py_spies: set[int] = set()


def running_py_spies() -> set[int]:
    """Children of this process that `take_stacks` is waiting for: they are no part of an engine."""
    return set(_py_spies)


def from_py_spy(pid: int, deadline: float) -> list[ThreadStack]:
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), *os.get_exec_path()]
    program = shutil.which("py-spy", path=os.pathsep.join(folders))
    if program is None:
        raise NoStacks("py-spy is not installed")
    problem = ""
    # It reads while the process runs, so a read can be torn. Pausing it would hang on a process in disk wait.
    for _ in range(_PY_SPY_TRIES):
        output, errors = _run([program, "dump", "--nonblocking", "--json", "--pid", str(pid)], deadline)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if threads := _parse_py_spy(output, pid):
                return threads
        problem = errors.strip().partition("\n")[0].removeprefix("Error: ")[:200] or "no stack was read"
        if "permission denied" in errors.lower():
            problem = "no permission to trace the process"
            break
    raise NoStacks(f"py-spy: {problem}")


def _run(argv: list[str], deadline: float) -> tuple[str, str]:
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        raise NoStacks(f"py-spy did not start: {error.strerror}") from None
    _py_spies.add(child.pid)

    def reap() -> None:
        child.communicate()
        _py_spies.discard(child.pid)

    try:
        output, errors = child.communicate(timeout=max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        child.kill()
        reaper = threading.Thread(target=reap, daemon=True)
        reaper.start()
        reaper.join(_REAP_SECONDS)  # In disk wait it outlives even SIGKILL.
        raise NoStacks("py-spy did not finish in time") from None
    _py_spies.discard(child.pid)
    return output.decode(errors="replace"), errors.decode(errors="replace")


def _parse_py_spy(output: str, pid: int) -> list[ThreadStack]:
    listed = json.loads(output)
    threads = [
        ThreadStack(
            thread["thread_name"] or hex(thread["thread_id"]),
            thread["os_thread_id"] == pid,
            [
                # py-spy adds the class from Python 3.11 on. faulthandler and tracebacks never do.
                StackFrame(frame["name"].rpartition(".")[2], frame["filename"], frame["line"])
                for frame in thread["frames"]
            ],
            thread["thread_id"],
            thread["owns_gil"],
        )
        for thread in listed
    ]
    if threads and not any(thread.is_main for thread in threads):
        # Before Python 3.11 the kernel's ids are not known, and after a fork they are the parent's.
        next((thread for thread in threads if thread.name == "MainThread"), threads[-1]).is_main = True
    return threads if any(thread.frames for thread in threads) else []
