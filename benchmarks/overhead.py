"""The agent's cost in a step, and the time that the quick commands take."""

import functools
import subprocess
import sys

from tests.harness import STAND_IN

from .figures import Figures, compare
from .job import OWN_BIN, job, now, until

# With one rank, a step of vLLM's passes all three of the wrappers that are on its path.
STEPS = """
import timeit, types
import engine_adapter
from engine_adapter.vllm import hooks_core, hooks_worker

def call(worker=None, work=None):
    pass

def vllm_step(core, execute, sample, work=types.SimpleNamespace(total_num_scheduled_tokens=1)):
    return lambda: (core(None), execute(None, work), sample(None, work))

def sdk_step():
    with engine_adapter.step():
        pass

def microseconds(step):
    return min(timeit.repeat(step, number=100_000, repeat=5)) * 10

wrappers = hooks_core.counting_steps, hooks_worker.counted_step, hooks_worker.finishing_step
hooked, plain = vllm_step(*(wrap(call) for wrap in wrappers)), vllm_step(call, call, call)
print("cost", microseconds(hooked) - microseconds(plain), microseconds(sdk_step) - microseconds(call))
"""


def step(rounds: int) -> None:
    def measure() -> Figures:
        with job() as run:
            run.start([*run.supervise("--tp", 1), sys.executable, "-c", STEPS])
            run.all_gone()
            until(lambda: run.printed("^cost"), timeout=5)
            [(_, vllm, sdk)] = (line.split() for _, line in run.lines if line.startswith("cost"))
            return {"vLLM's hooks, µs": float(vllm), "The SDK's step(), µs": float(sdk)}

    compare("The agent's cost in one step", rounds, {"supervise": measure})


def commands(rounds: int) -> None:
    def timed(*arguments: str) -> Figures:
        began = now()
        subprocess.run([OWN_BIN / "supervise", *arguments], check=True, capture_output=True)
        return {"Seconds": now() - began}

    with job() as run:
        run.start([*run.supervise("--tp", 8), *STAND_IN], {"STAND_IN_PAUSE": "600"})
        until(run.health.is_200)
        status = functools.partial(timed, "status", "--state-dir", str(run.folder / "state"))
        timers = {name: functools.partial(timed, name) for name in ("--help", "doctor")}
        compare("Commands", 5 * rounds, {"status": status, **timers, "run, until the launch": _launch})


def _launch() -> Figures:
    with job() as run:
        run.start([*run.supervise(), "echo", "launched"])
        run.all_gone()
        until(lambda: run.printed("^launched"), timeout=5)
        return {"Seconds": (run.printed("^launched") or 0.0) - run.began}
