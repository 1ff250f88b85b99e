"""Xid and out-of-memory lines from the kernel's log, from now on, where it can be read."""

import contextlib
import os
import re
from dataclasses import dataclass

_PCI = r"(?P<domain>[0-9a-f]{4,8}):(?P<bus>[0-9a-f]{2}):(?P<device>[0-9a-f]{2})"
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_PCI}(?:\.\d)?(?: GPU-I:(?P<instance>\d+))?[^)]*\): "
    r"(?P<xid>\d+),? ?(?P<text>.*)",
    re.IGNORECASE,
)
_OFF_THE_BUS = re.compile(rf"NVRM: .*?{_PCI}.*fallen off the bus", re.IGNORECASE)
_OOM_KILL = re.compile(
    r"(?:[\w ()]*ut of memory[\w ()]*: )?Killed process (\d+) \((.*?)\)(?:,? (?:total-vm|UID)|$)"
)
_RECORD = re.compile(rb"(\d+),[^;]*;(.*)")
_XID_OFF_THE_BUS = 79
_KERNEL_PRIORITIES = 8
_RECORD_SIZE = 8192
_RECORDS_PER_READ = 4096
_HOST_PID_NAMESPACE = "pid:[4026531836]"


@dataclass(frozen=True)
class XidLine:
    pci: tuple[int, int, int]
    xid: int
    text: str
    instance: int | None = None


@dataclass(frozen=True)
class OomKillLine:
    """`pid` is the host's."""

    pid: int
    name: str


def parse_record(record: bytes) -> XidLine | OomKillLine | None:
    fields = _RECORD.match(record)
    # A higher priority number has a facility in it: a program wrote that line, not the kernel.
    if not fields or int(fields[1]) >= _KERNEL_PRIORITIES:
        return None
    text = fields[2].decode(errors="replace").replace("\\x0a", " ")
    if match := _XID.match(text):
        instance = int(match["instance"]) if match["instance"] else None
        return XidLine(_pci(match), int(match["xid"]), match["text"], instance)
    if match := _OFF_THE_BUS.match(text):
        return XidLine(_pci(match), _XID_OFF_THE_BUS, "GPU has fallen off the bus.")
    if match := _OOM_KILL.match(text):
        return OomKillLine(int(match[1]), match[2])
    return None


def _pci(match: re.Match[str]) -> tuple[int, int, int]:
    return int(match["domain"], 16), int(match["bus"], 16), int(match["device"], 16)


def sees_host_pids() -> bool:
    """Whether a PID from the kernel or the GPU driver means the same process to us."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
    except OSError:
        return False


class KernelLog:
    """Never blocks. `descriptor` gives one record for each read, as /dev/kmsg does."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.ended = False

    @classmethod
    def open(cls) -> "KernelLog | None":
        try:
            descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            return None
        try:
            os.lseek(descriptor, 0, os.SEEK_END)
        except OSError:  # Some containers put a console there.
            os.close(descriptor)
            return None
        return cls(descriptor)

    def read(self) -> list[XidLine | OomKillLine]:
        lines = []
        for _ in range(_RECORDS_PER_READ):
            try:
                record = os.read(self.descriptor, _RECORD_SIZE)
            except BlockingIOError:
                break
            except BrokenPipeError:  # Records were overwritten; the next read gives the oldest that is left.
                continue
            except OSError:
                record = b""
            if not record:
                self.ended = True
                break
            if line := parse_record(record):
                lines.append(line)
        return lines

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.descriptor)
