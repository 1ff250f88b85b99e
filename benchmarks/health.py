"""Health answers while the engine floods its output."""

import contextlib
import select
import socket
import statistics
import sys
from collections import deque

from .figures import Figures, compare
from .job import job, now, until

SECONDS = 10
REQUESTS_PER_SECOND = 1000
CLIENTS = 20
LINES_PER_SECOND = 50_000
REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
FLOOD = f"""
import os, time
while not os.path.exists("go"):
    time.sleep(0.01)
began = time.monotonic()
for n in range({SECONDS * LINES_PER_SECOND}):
    os.write(1, b"(APIServer pid=1) INFO 12-25 03:12:09 [async_llm.py:270] Added request cmpl-%032x.\\n" % n)
    if n % 100 == 0:
        time.sleep(max(began + n / {LINES_PER_SECOND} - time.monotonic(), 0))
open("took", "w").write(str(time.monotonic() - began))
while not os.path.exists("leave"):
    time.sleep(0.01)
"""


def _ask(port: int) -> list[float]:
    """Each answer's delay in ms, from when its request was due: one slow answer hides none behind it."""
    waits: list[float] = []
    due_by_client: dict[socket.socket, float] = {}
    sent, total = 0, SECONDS * REQUESTS_PER_SECOND
    with contextlib.ExitStack() as stack:
        # Bare sockets: http.client would take as long as the server, on the same two cores.
        idle = deque(
            stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(CLIENTS)
        )
        began = now()
        while len(waits) < total:
            due = began + sent / REQUESTS_PER_SECOND
            can_send = bool(idle) and sent < total
            if can_send and due <= now():
                idle[0].sendall(REQUEST)
                due_by_client[idle.popleft()], sent = due, sent + 1
                continue
            for client in select.select(due_by_client, [], [], max(due - now(), 0) if can_send else None)[0]:
                if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                    raise RuntimeError("health was not 200")
                waits.append((now() - due_by_client.pop(client)) * 1000)
                idle.append(client)
    return waits


def _round() -> Figures:
    with job() as run, (run.folder / "stdout").open("w+b") as stdout:
        run.start(
            [*run.supervise("--ready-when", "started"), sys.executable, "-c", FLOOD], stdout=stdout.fileno()
        )
        until(run.health.is_200)
        (run.folder / "go").touch()
        waits = _ask(run.port)
        (run.folder / "leave").touch()
        run.all_gone()
        stdout.seek(0)
        lines = SECONDS * LINES_PER_SECOND
        return {
            "Latency p50, ms": statistics.median(waits),
            "Latency p99, ms": statistics.quantiles(waits, n=100)[98],
            "Lines a second": lines / float((run.folder / "took").read_text()),
            "Lines lost": lines - sum(line.startswith(b"(APIServer pid=1) INFO") for line in stdout),
        }


def latency(rounds: int) -> None:
    compare(
        f"{REQUESTS_PER_SECOND} health requests a second under a flood", 3 * rounds, {"supervise": _round}
    )
