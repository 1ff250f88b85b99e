"""The Python stacks of another process: from py-spy, else from its agent's faulthandler. Blocking."""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from .waited_file import waited_file

__all__ = [
    "ProcessStacks",
    "StackFrame",
    "ThreadStack",
    "parse_faulthandler",
    "running_py_spies",
    "take_stacks",
    "waited_file",
]

_PY_SPY_TRIES = 4
_FRAMES_WITH_CODE = 8
_MAX_DUMP_BYTES = 4 * 1024 * 1024
_MAX_CODE_CHARACTERS = 200
_POLL_SECONDS = 0.05

_THREAD_HEADER = re.compile(
    r"(?:(?P<kind>Current thread|Thread) (?P<id>0x[0-9a-f]+)(?: \[(?P<name>.*)\])?|Stack)"
    r" \(most recent call first\):"
)
_FRAME_LINE = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d{1,9}|\?\?\?) in (?P<function>.*)')
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")

_py_spies: set[int] = set()


@dataclass
class StackFrame:
    function: str
    file: str
    line: int  # 0 if unknown
    code: str | None = None


@dataclass
class ThreadStack:
    name: str
    is_main: bool = False
    frames: list[StackFrame] = field(default_factory=list)  # innermost first


@dataclass
class ProcessStacks:
    pid: int
    state: str | None = None  # the letter in /proc/PID/stat
    threads: list[ThreadStack] = field(default_factory=list)
    waited_file: str | None = None
    source: Literal["py-spy", "faulthandler"] | None = None
    problem: str | None = None  # why there are no threads

    @property
    def main_thread(self) -> ThreadStack | None:
        return next((thread for thread in self.threads if thread.is_main), None)


class _NoStacks(Exception):
    pass


def take_stacks(
    pid: int,
    *,
    dump_file: str | None = None,
    send_dump_signal: Callable[[], bool] | None = None,
    timeout: float = 3.0,
) -> ProcessStacks:
    """Takes about `timeout` seconds at most, never stops the process, and reports failure in `problem`."""
    deadline = time.monotonic() + timeout
    stacks = ProcessStacks(pid, _state(pid))
    if stacks.state in (None, "Z", "X"):
        stacks.problem = "the process has ended"
        return stacks

    def find_waited_file() -> None:
        stacks.waited_file = waited_file(pid)

    # What hangs the process, a dead file server for one, can hang a read of its memory or its source.
    file_search = _start(find_waited_file)
    can_dump = dump_file and send_dump_signal and stacks.state not in ("T", "t")
    try:
        stacks.threads = _from_py_spy(pid, deadline - (timeout / 3 if can_dump else 0))
        stacks.source = "py-spy"
    except _NoStacks as problem:
        stacks.problem = str(problem)
    if not stacks.threads and can_dump and dump_file and send_dump_signal:
        try:
            stacks.threads = _from_dump(dump_file, send_dump_signal, deadline)
            stacks.source, stacks.problem = "faulthandler", None
        except _NoStacks as problem:
            stacks.problem = f"{stacks.problem}; {problem}"
    for reader in (_start(lambda: _add_code(stacks)), file_search):
        reader.join(max(deadline - time.monotonic(), 2 * _POLL_SECONDS))
    return stacks


def running_py_spies() -> set[int]:
    """Children of this process that `take_stacks` is waiting for: they are no part of an engine."""
    return set(_py_spies)


def parse_faulthandler(text: str) -> list[ThreadStack]:
    """The threads of the last dump in `text`, the current one first. Other lines are skipped."""
    threads: dict[str, ThreadStack] = {}
    current = thread = None
    complete = True
    for line in text.splitlines():
        if header := _THREAD_HEADER.fullmatch(line):
            identity = header["id"] or "current"
            if identity in threads:
                threads, current, complete = {}, None, True
            thread = threads[identity] = ThreadStack(header["name"] or identity)
            if header["kind"] != "Thread":
                current = thread
        elif thread and (frame := _FRAME_LINE.fullmatch(line)):
            number = 0 if frame["line"] == "???" else int(frame["line"])
            thread.frames.append(StackFrame(_unescape(frame["function"]), _unescape(frame["file"]), number))
        elif line == "...":
            complete = False
    # The newest thread is printed first, so the main one is last, unless the list was cut short.
    if thread and complete and "current" not in threads:
        thread.is_main = True
    return sorted(threads.values(), key=lambda each: each is not current)


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="stack-reader", daemon=True)
    thread.start()
    return thread


def _state(pid: int) -> str | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0].decode()
    except (OSError, IndexError):
        return None


def _from_py_spy(pid: int, deadline: float) -> list[ThreadStack]:
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), *os.get_exec_path()]
    program = shutil.which("py-spy", path=os.pathsep.join(folders))
    if program is None:
        raise _NoStacks("py-spy is not installed")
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
    raise _NoStacks(f"py-spy: {problem}")


def _run(argv: list[str], deadline: float) -> tuple[str, str]:
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        raise _NoStacks(f"py-spy did not start: {error.strerror}") from None
    _py_spies.add(child.pid)

    def reap() -> None:
        child.communicate()
        _py_spies.discard(child.pid)

    try:
        output, errors = child.communicate(timeout=max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        child.kill()
        _start(reap).join(2 * _POLL_SECONDS)  # In disk wait it outlives even SIGKILL.
        raise _NoStacks("py-spy did not finish in time") from None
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
        )
        for thread in listed
    ]
    if threads and not any(thread.is_main for thread in threads):
        # Before Python 3.11 the kernel's ids are not known, and after a fork they are the parent's.
        next((thread for thread in threads if thread.name == "MainThread"), threads[-1]).is_main = True
    return threads if any(thread.frames for thread in threads) else []


def _from_dump(path: str, send_signal: Callable[[], bool], deadline: float) -> list[ThreadStack]:
    dump = b""
    try:
        with open(path, "rb") as file:
            file.seek(0, os.SEEK_END)
            if not send_signal():
                raise _NoStacks("the agent could not be asked for a dump")
            # A dump has no end mark: it is over when the file stops growing.
            while True:
                time.sleep(_POLL_SECONDS)
                more = file.read(_MAX_DUMP_BYTES - len(dump))
                dump += more
                if (dump.endswith(b"\n") and not more) or time.monotonic() >= deadline:
                    break
    except OSError as error:
        raise _NoStacks(f"the agent's dump could not be read: {error.strerror}") from None
    if threads := parse_faulthandler(dump.decode(errors="replace")):
        return threads
    raise _NoStacks("the agent wrote no dump in time")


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
