"""Defines a process's stacks, whichever way they were read."""

from dataclasses import dataclass, field
from typing import Literal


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
    ident: int | None = None  # as `threading.get_ident` gives it
    holds_gil: bool = False  # only py-spy tells


@dataclass
class ProcessStacks:
    pid: int
    state: str | None = None  # the letter in /proc/PID/stat
    threads: list[ThreadStack] = field(default_factory=list)
    waited_file: str | None = None
    source: Literal["py-spy", "faulthandler"] | None = None
    problem: str | None = None  # why there are no threads
    wanted: int | None = None  # the `ident` of the thread that matters, if it is not the main one

    @property
    def main_thread(self) -> ThreadStack | None:
        return next((thread for thread in self.threads if thread.is_main), None)

    @property
    def wanted_thread(self) -> ThreadStack | None:
        return next((t for t in self.threads if self.wanted and t.ident == self.wanted), self.main_thread)


class NoStacks(Exception):
    pass
