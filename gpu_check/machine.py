"""Finds what this machine has, and records the GPU driver's raw readings while the cases run."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_probes.gpus.launch import child_command, child_environment, possible_vendors

_ASK_TORCH = """
import json, torch
names = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
free, total = torch.cuda.mem_get_info(0) if names else (1, 1)
amd, idle = bool(torch.version.hip), free > 0.85 * total
print(json.dumps({"torch": torch.__version__, "gpus": names, "amd": amd, "idle": idle}))
"""


@dataclass(frozen=True)
class Machine:
    torch: str
    gpus: list[str]
    amd: bool
    # Nothing else holds much of the first GPU's memory.
    idle: bool
    vllm: str | None

    def shares_a_gpu(self, ranks: int) -> bool:
        return len(self.gpus) == 1 < ranks

    @classmethod
    def find(cls, vllm: str | None) -> "Machine":
        """Asks in a child, so that this process never holds a GPU."""
        asked = subprocess.run(
            [sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, timeout=120
        )
        if asked.returncode:
            raise SystemExit(
                f"{sys.executable} cannot use torch; set PYTHON to one that can.\n{asked.stderr}"
            )
        return cls(**json.loads(asked.stdout.splitlines()[-1]), vllm=vllm)


class Readings:
    """Writes each message of the driver's child process to a file, with the time and the case."""

    def __init__(self, path: Path) -> None:
        self.case = ""
        self.latest: dict[str, dict[str, Any]] = {}
        self.listed_pids: set[int] = set()
        self._request = 0
        command = child_command(possible_vendors(os.environ))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._child = subprocess.Popen(command, env=child_environment(os.environ), **pipes)
        self._thread = threading.Thread(target=self._record, args=(path,), daemon=True)
        self._thread.start()

    def _record(self, path: Path) -> None:
        with path.open("w", buffering=1) as file:
            for line in self._child.stdout:
                if line.startswith(b'{"type"'):
                    message = json.loads(line)
                    print(json.dumps({"time": time.time(), "case": self.case, **message}), file=file)
                    if message["type"] == "Reading":
                        self.latest[message["uuid"]] = message
                        self.listed_pids |= {process["pid"] for process in message["processes"] or ()}

    def wait_for_more(self) -> None:
        """Returns once every GPU has been read afresh, or the driver has had its time."""
        self._request += 1
        with contextlib.suppress(OSError):  # With no driver, the child has ended.
            os.write(self._child.stdin.fileno(), b"%d\n" % self._request)
        deadline = time.monotonic() + 10
        while self._thread.is_alive() and time.monotonic() < deadline:
            if min((each["request"] for each in self.latest.copy().values()), default=0) == self._request:
                return
            time.sleep(0.05)

    def free(self) -> dict[str, int]:
        return {uuid: each["free"] for uuid, each in self.latest.copy().items() if each["free"] is not None}

    def close(self) -> None:
        self._child.kill()
        self._thread.join(2)
