"""`supervise explain` on the log of a busy server that fails at the end."""

import functools
import itertools
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.logs import vllm_log as v
from tests.logs.writing import traceback, vllm

from .figures import Figures, compare
from .job import OWN_BIN, now


def _busy_server() -> Iterator[str]:
    chance = random.Random(0)
    for number in itertools.count():
        client = f"192.0.2.{chance.randrange(255)}:{chance.randrange(60000)}"
        yield v.api(f'INFO:     {client} - "POST /v1/chat/completions HTTP/1.1" 200 OK')
        yield vllm(v.API, "INFO", f"Added request chatcmpl-{chance.getrandbits(128):x}.")
        if number % 20 == 0:
            yield v.stats(chance.randrange(999) + 0.5, chance.randrange(999) + 0.5, chance.randrange(30))
        if number % 500 == 0:
            error = traceback(f"ValueError: {number} tokens are too many", *["vllm/serving.py:check"] * 8)
            yield vllm(v.API, "ERROR", f"Error in preprocessing prompt inputs\n{error}")


def _write_log(path: Path, megabytes: int) -> Path:
    with path.open("w") as log:
        written, records = log.write(v.SERVING), _busy_server()
        while written < megabytes * 1e6:
            written += log.write(next(records))
        log.write(v.worker_fails(v.TP1, v.OOM) + v.CANCELLED)
    return path


def _explain(path: Path) -> Figures:
    began = now()
    child = subprocess.Popen([OWN_BIN / "supervise", "explain", path], stdout=subprocess.PIPE)
    peak = "0"
    # Not ru_maxrss, which starts from this process's own size.
    while found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
        peak = found[1]
        time.sleep(0.01)
    if not child.stdout or b"[gpu-oom]" not in child.stdout.read():
        raise RuntimeError("explain missed the failure")
    child.wait()
    return {"Seconds": now() - began, "Peak memory, MiB": int(peak) / 1024}


def explain(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        logs = {f"{size} MB": _write_log(Path(folder, f"{size}.log"), size) for size in (100, 1000)}
        compare(
            "explain on a log",
            rounds,
            {name: functools.partial(_explain, path) for name, path in logs.items()},
        )
