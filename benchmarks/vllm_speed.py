"""A real vLLM at TP=2: bare, under supervisord, and under supervise."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.harness import request
from tests.real_vllm.engine import Vllm

from .figures import Figures, compare
from .job import VLLM_VENV, Health, Job, job, now, until

MODEL = "distilbert/distilgpt2"
TOKENS = 100


def kill_titled(run: Job, title: str, number: int = 9) -> float:
    [victim] = run.find(lambda process: process.cmdline()[0].startswith(f"VLLM::{title}"))
    run.note_shared_memory()
    killed = now()
    victim.send_signal(number)
    return killed


def _engine() -> Vllm:
    """As it comes: its children are spawned, and there is no plug-in."""
    vllm = Vllm(None, VLLM_VENV, Path(), MODEL)
    for name in ("PYTHONPATH", "TEST_FORK", "VLLM_ENABLE_V1_MULTIPROCESSING"):
        del vllm.env[name]
    return vllm


def _first_token(vllm: Vllm) -> float:
    return until(lambda: vllm.complete(tokens=1) == 200, pause=0.2)


def _pace(vllm: Vllm) -> Figures:
    def seconds(streams: int) -> float:
        began = now()
        with ThreadPoolExecutor(streams) as pool:
            if set(pool.map(lambda _: vllm.complete(tokens=TOKENS), range(streams))) != {200}:
                raise RuntimeError("a request failed")
        return now() - began

    seconds(4)  # Each new batch shape is compiled once.
    return {
        "Tokens a second, 4 streams": 4 * TOKENS / seconds(4),
        "Time per token, 1 stream, ms": seconds(1) / TOKENS * 1000,
    }


def _bare() -> Figures:
    vllm = _engine()
    with job() as run:
        run.start(vllm.command("-tp", 2), vllm.env)
        figures = {"Ready, s": _first_token(vllm) - run.began} | _pace(vllm)
        health, killed = Health(vllm.port), kill_titled(run, "Worker_TP1")
        return figures | {
            "Killed until not 200, s": until(lambda: not health.is_200(), pause=0.002) - killed,
            "Killed until reported and all gone, s": run.all_gone() - killed,
        }


def _under_supervisord() -> Figures:
    vllm = _engine()
    with job() as run:
        run.start(run.supervisord(vllm.command("-tp", 2)), vllm.env)
        _first_token(vllm)
        killed = kill_titled(run, "Worker_TP1")
        until(lambda: run.printed("exited: ", killed))
        return {"Killed until it serves again, s": _first_token(vllm) - killed}


def _supervised() -> Figures:
    vllm = _engine()
    with job() as run:
        run.start([*run.supervise(), *vllm.command("-tp", 2)], vllm.env)
        figures = {"Ready, s": until(run.health.is_200, pause=0.2) - run.began} | _pace(vllm)
        killed = kill_titled(run, "Worker_TP1")
        figures["Killed until not 200, s"] = until(lambda: not run.health.is_200(), pause=0.002) - killed
        # The verdict is printed once all is gone.
        reported = until(lambda: run.printed("^FAILED", killed), pause=0.002)
        figures["Killed until reported and all gone, s"] = reported - killed
        figures["Killed until it serves again, s"] = until(run.health.is_200, pause=0.2) - killed
        return figures | _recovery(json.loads(request(run.port, "/status")[1]), now() - reported)


def _recovery(status: dict[str, Any], since_verdict: float) -> Figures:
    """Along the path that start-up waits on: the server, then the core, then the workers side by side."""
    path = [p for p in status["processes"] if p["rank"] in (None, 0)]
    spent = {"back-off and checks": since_verdict - status["seconds"]}
    for phase in ("import", "config", "load", "compile"):
        spent[phase] = sum(span["seconds"] for p in path for span in p["phases"] if span["name"] == phase)
    spent["the rest"] = since_verdict - sum(spent.values())
    return {f"Recovery: {name}, s": seconds for name, seconds in spent.items()}


def compare_launchers(rounds: int) -> None:
    with job() as run:  # The first start downloads and compiles, for all who follow.
        vllm = _engine()
        run.start([*run.supervise(), *vllm.command("-tp", 2)], vllm.env)
        until(run.health.is_200)
        _pace(vllm)
    compare(
        "vLLM at TP=2", rounds, {"supervise": _supervised, "bare": _bare, "supervisord": _under_supervisord}
    )
