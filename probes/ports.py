"""Who listens on a TCP port, read from /proc without connecting to it."""

import contextlib
import os
from pathlib import Path

_LISTEN = "0A"


def is_listening(port: int) -> bool:
    return bool(_listeners(port))


def port_holder(port: int) -> tuple[int, str] | None:
    """The pid and name of a listener; None if there is none, or it is another user's or container's."""
    if sockets := _listeners(port):
        for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
            with contextlib.suppress(OSError):
                if _holds(pid, sockets):
                    return pid, Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def _listeners(port: int) -> set[str]:
    sockets = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as rows:
            for row in map(str.split, rows):
                if len(row) > 9 and row[3] == _LISTEN and row[1].endswith(f":{port:04X}"):
                    sockets.add(f"socket:[{row[9]}]")
    return sockets


def _holds(pid: int, sockets: set[str]) -> bool:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") in sockets:
                return True
    return False
