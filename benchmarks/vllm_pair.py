"""A supervised vLLM and a bare one, side by side.

A shared machine's speed wanders by tens of percent from one start to the next, which hides a cost of one or
two. So both are launched at the same moment, and then take short turns at generating.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.real_vllm.engine import Vllm

from .figures import Figures, compare
from .job import job, until
from .vllm_engine import POLL, first_token, generate, stock_vllm, warm_caches

TOKENS = 20
STREAMS = 4
# Neither is first more often, so a steady drift counts for both alike.
TURNS = (0, 1, 1, 0, 1, 0, 0, 1)
# An idle vLLM's workers spin for a second before they sleep.
REST = 1.2


def _both(measure: str, supervised: float, bare: float) -> Figures:
    return {
        f"{measure}: supervised": supervised,
        f"{measure}: bare": bare,
        f"{measure}: supervised over bare": supervised / bare,
    }


def _pace(engines: tuple[Vllm, Vllm]) -> Figures:
    for vllm in engines:
        generate(vllm, STREAMS, tokens=4)  # Each new batch shape is compiled once.
    together, alone = [0.0, 0.0], [0.0, 0.0]
    for turn in TURNS:
        time.sleep(REST)
        together[turn] += generate(engines[turn], STREAMS, TOKENS)
        alone[turn] += generate(engines[turn], 1, TOKENS)
    tokens = TOKENS * TURNS.count(0)
    rates = _both(f"Tokens a second, {STREAMS} streams", *(STREAMS * tokens / took for took in together))
    return rates | _both("Time per token, 1 stream, ms", *(took / tokens * 1000 for took in alone))


def _round() -> Figures:
    engines = stock_vllm(), stock_vllm()
    with job() as supervised, job() as bare, ThreadPoolExecutor() as pool:
        supervised.start([*supervised.supervise(), *engines[0].command("-tp", 2)], engines[0].env)
        bare.start(engines[1].command("-tp", 2), engines[1].env)
        bare_ready = pool.submit(first_token, engines[1])
        ready = until(supervised.health.is_200, pause=POLL) - supervised.began
        # Side by side, this slows both engines alike, so it is also given by itself.
        own = sum(psutil.Process(supervised.process.pid).cpu_times()[:2])
        figures = _both("Ready, s", ready, bare_ready.result() - bare.began)
        return figures | {"The supervisor's CPU until ready, s": own} | _pace(engines)


def side_by_side(rounds: int) -> None:
    warm_caches()
    compare("vLLM at TP=2, supervised beside bare", 2 * rounds, {"both": _round})
