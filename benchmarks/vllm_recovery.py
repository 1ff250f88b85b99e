"""A worker of a real vLLM is killed: bare, under supervisord, and under supervise."""

import json
from typing import Any

from tests.harness import request

from .figures import Figures, compare
from .job import Health, job, now, until
from .vllm_engine import POLL, first_token, kill_titled, stock_vllm, warm_caches


def _bare() -> Figures:
    vllm = stock_vllm()
    with job() as run:
        run.start(vllm.command("-tp", 2), vllm.env)
        figures = {"Ready, s": first_token(vllm) - run.began}
        health, killed = Health(vllm.port), kill_titled(run, "Worker_TP1")
        return figures | {
            "Killed until not 200, s": until(lambda: not health.is_200(), pause=0.002) - killed,
            "Killed until reported and all gone, s": run.all_gone() - killed,
        }


def _under_supervisord() -> Figures:
    vllm = stock_vllm()
    with job() as run:
        run.start(run.supervisord(vllm.command("-tp", 2)), vllm.env)
        first_token(vllm)
        killed = kill_titled(run, "Worker_TP1")
        until(lambda: run.printed("exited: ", killed))
        return {"Killed until it serves again, s": first_token(vllm) - killed}


def _supervised() -> Figures:
    vllm = stock_vllm()
    with job() as run:
        run.start([*run.supervise(), *vllm.command("-tp", 2)], vllm.env)
        figures = {"Ready, s": until(run.health.is_200, pause=POLL) - run.began}
        killed = kill_titled(run, "Worker_TP1")
        figures["Killed until not 200, s"] = until(lambda: not run.health.is_200(), pause=0.002) - killed
        # The verdict is printed once all is gone.
        reported = until(lambda: run.printed("^FAILED", killed), pause=0.002)
        figures["Killed until reported and all gone, s"] = reported - killed
        figures["Killed until it serves again, s"] = until(run.health.is_200, pause=POLL) - killed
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
    warm_caches()
    compare(
        "vLLM at TP=2", rounds, {"supervise": _supervised, "bare": _bare, "supervisord": _under_supervisord}
    )
