"""The kernel's count of OOM kills in a process's memory cgroup, v1 or v2."""

import os

from .processes import read_proc

ROOT = "/sys/fs/cgroup"


def oom_counter_file(pid: int) -> str | None:
    groups = [line.split(":", 2) for line in (read_proc(f"/proc/{pid}/cgroup") or b"").decode().splitlines()]
    # A hybrid host lists a v2 group too, though memory is on v1.
    v1 = [path for _, controllers, path in groups if "memory" in controllers.split(",")]
    v2 = [path for _, controllers, path in groups if not controllers]
    if not v1 and not v2:
        return None
    mount, name = (f"{ROOT}/memory", "memory.oom_control") if v1 else (ROOT, "memory.events")
    parts = [part for part in (v1 or v2)[0].split("/") if part]
    # In a container only the last part of the path may be mounted; v2 may not account at the leaf.
    for depth in range(len(parts), -1, -1):
        candidate = os.path.join(mount, *parts[:depth], name)
        if oom_kills(candidate) is not None:
            return candidate
    return "/proc/vmstat"


def oom_kills(counter_file: str) -> int | None:
    for line in (read_proc(counter_file) or b"").splitlines():
        if line.startswith(b"oom_kill "):
            return int(line.split()[1])
    return None
