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


def _io_counters(pid: int) -> tuple[int, int, int]:
    """Bytes read by any means, bytes written to disks, and bytes written anywhere, pipes too."""
    words = (read_proc(f"/proc/{pid}/io") or b"").split()
    io = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    return io.get(b"rchar:", 0) + io.get(b"read_bytes:", 0), io.get(b"write_bytes:", 0), io.get(b"wchar:", 0)


def _file_positions(pid: int) -> tuple[int, int]:
    """How far it is in its logs, and in its other files. Read from /proc, which no dead mount can block."""
    positions: dict[str, int] = {}
    logs = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError, IndexError):
                path = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                if path.startswith("/"):
                    positions[path] = int((read_proc(f"/proc/{pid}/fdinfo/{descriptor}") or b"").split()[1])
                    if descriptor == "2" or path.endswith((".log", ".out", ".err")):
                        logs.add(path)
    logged = sum(positions[path] for path in logs)
    return logged, sum(positions.values()) - logged


class ActivityMeter:
    """Follows one process. The first look is only a baseline, but for a compiler, whose start is progress."""

    def __init__(self, stat: Stat, now: float) -> None:
        self._fresh_compiler = stat.name in COMPILERS
        self._peak = stat.resident_bytes
        self._cpu = now, stat.cpu_seconds
        self._computing = False
        self._rebase(stat, now, *_io_counters(stat.pid))

    def _rebase(self, stat: Stat, now: float, read: int, written: int, sent: int) -> None:
        self._since, self._faults, self._read = now, stat.faults, read
        logged, self._position = _file_positions(stat.pid) if written or sent else (0, 0)
        self._written, self._written_in_all, self._sent = written - logged, written, sent

    def _wrote(self, pid: int, written: int, sent: int) -> bool:
        if max(written - self._written_in_all, sent - self._sent) < WRITTEN_BYTES:
            return False
        logged, position = _file_positions(pid)
        # The kernel counts no write to a file in memory, as in /dev/shm; only its position shows that.
        return max(written - logged - self._written, position - self._position) >= WRITTEN_BYTES

    def look(self, stat: Stat, now: float) -> Activity:
        read, written, sent = _io_counters(stat.pid)
        minor, major = (new - old for new, old in zip(stat.faults, self._faults, strict=True))
        grown = stat.resident_bytes - self._peak >= GROWN_BYTES
        wrote = self._wrote(stat.pid, written, sent)
        moved = minor >= MINOR_FAULTS or major >= MAJOR_FAULTS or read - self._read >= READ_BYTES or wrote
        if grown:
            self._peak = stat.resident_bytes
        if moved or grown or now - self._since > WINDOW:
            self._rebase(stat, now, read, written, sent)

        then, cpu = self._cpu
        if now - then >= 0.4:
            self._computing = (stat.cpu_seconds - cpu) / (now - then) >= COMPUTING_SHARE
            self._cpu = now, stat.cpu_seconds
        compiling = self._fresh_compiler or (self._computing and stat.name in COMPILERS)
        self._fresh_compiler = False
        return Activity(progress=moved or grown or compiling, computing=self._computing)
