"""Tells a process that is getting somewhere from one that waits or spins, by its kernel counters."""

import contextlib
import os
from dataclasses import dataclass

from .processes import Stat, read_proc

# A counter must grow by its threshold within one window. That leaves out heartbeats, polling and the like.
WINDOW = 10.0
MINOR_FAULTS = 1024
MAJOR_FAULTS = 8
READ_BYTES = 256 * 1024
WRITTEN_BYTES = 32 * 1024
GROWN_BYTES = 1024 * 1024
COMPUTING_SHARE = 0.1
COMPILERS = frozenset(
    {"cc1", "cc1plus", "gcc", "g++", "c++", "cc", "clang", "clang++", "as", "ninja", "make", "cmake"}
    | {"ld", "ld.gold", "ld.lld", "collect2", "lto1"}
    | {"nvcc", "cicc", "ptxas", "cudafe++", "fatbinary", "nvlink", "hipcc"}
)


@dataclass(frozen=True)
class Activity:
    progress: bool
    computing: bool


def _io_counters(pid: int) -> tuple[int, int]:
    """Bytes read by any means, and bytes written to files; writes to pipes and sockets do not count."""
    words = (read_proc(f"/proc/{pid}/io") or b"").split()
    io = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    return io.get(b"rchar:", 0) + io.get(b"read_bytes:", 0), io.get(b"write_bytes:", 0)


def _logged_bytes(pid: int) -> int:
    """How far it has written in its log files. Only /proc is read, so a dead mount cannot block this."""
    positions: dict[str, int] = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError, IndexError):
                path = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                if path.startswith("/") and (descriptor == "2" or path.endswith((".log", ".out", ".err"))):
                    positions[path] = int((read_proc(f"/proc/{pid}/fdinfo/{descriptor}") or b"").split()[1])
    return sum(positions.values())


class ActivityMeter:
    """Follows one process. The first look is only a baseline, but for a compiler, whose start is progress."""

    def __init__(self, stat: Stat, now: float) -> None:
        self._fresh_compiler = stat.name in COMPILERS
        self._peak = stat.resident_bytes
        self._cpu = now, stat.cpu_seconds
        self._computing = False
        self._rebase(stat, now, *_io_counters(stat.pid))

    def _rebase(self, stat: Stat, now: float, read: int, written: int) -> None:
        self._since, self._faults, self._read = now, stat.faults, read
        self._written = written - (_logged_bytes(stat.pid) if written else 0)
        self._written_in_all = written

    def look(self, stat: Stat, now: float) -> Activity:
        read, written = _io_counters(stat.pid)
        minor, major = (new - old for new, old in zip(stat.faults, self._faults, strict=True))
        grown = stat.resident_bytes - self._peak >= GROWN_BYTES
        wrote = (
            written - self._written_in_all >= WRITTEN_BYTES
            and written - _logged_bytes(stat.pid) - self._written >= WRITTEN_BYTES
        )
        moved = minor >= MINOR_FAULTS or major >= MAJOR_FAULTS or read - self._read >= READ_BYTES or wrote
        if grown:
            self._peak = stat.resident_bytes
        if moved or grown or now - self._since > WINDOW:
            self._rebase(stat, now, read, written)

        then, cpu = self._cpu
        if now - then >= 0.4:
            self._computing = (stat.cpu_seconds - cpu) / (now - then) >= COMPUTING_SHARE
            self._cpu = now, stat.cpu_seconds
        compiling = self._fresh_compiler or (self._computing and stat.name in COMPILERS)
        self._fresh_compiler = False
        return Activity(progress=moved or grown or compiling, computing=self._computing)
