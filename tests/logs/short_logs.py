"""Writes the few lines in which SGLang, an older vLLM or Python tell of a failure."""

from .writing import explain, traceback, vllm

CLOCK = "[2026-03-04 10:11:12] "
CORE = "vllm/v1/engine/core.py:run_engine_core"
OPERATOR = "torch/_ops.py:__call__"
SCHEDULER = (
    "sglang/srt/managers/scheduler.py:run_scheduler_process",
    "sglang/srt/managers/scheduler.py:event_loop_normal",
)
SGLANG_UP = f"{CLOCK}The server is fired up and ready to roll!\n"
UNANSWERED = (
    f"{CLOCK}Health check failed. Server couldn't get a response from detokenizer for last 20 seconds.\n"
)
PREFILL = f"{CLOCK}Prefill batch, #new-seq: 1\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 5 ON a CANCELLED AT 2026-03-04T18:11:12 DUE TO TIME LIMIT ***\n"
UNEVEN_LOAD = "ValueError: TP rank 0 could finish the model loading, but there are other ranks that did not."


def scheduler_fails(error, *places, serving=True):
    stack = SCHEDULER if serving else SCHEDULER[:1]
    return f"{CLOCK}Scheduler hit an exception: {traceback(error, *stack, *places)}"


def core_fails(error, *places):
    return vllm("", "ERROR", "EngineCore failed to start.\n" + traceback(error, "vllm/a.py:f", *places))


def remedy(error, *places, before=""):
    return explain(before + vllm("EngineCore pid=7", "ERROR", traceback(error, CORE, *places))).remedy


def script_fails(error, *places):
    return traceback(error, "job/run.py:<module>", "job/run.py:main", *places)


def crash(words, *places):
    stack = (place.split(":") for place in places)
    lines = (f'  File "/opt/lib/{path}", line 7 in {function}\n' for path, function in stack)
    return (
        f"Fatal Python error: {words}\n\nCurrent thread 0x00007f (most recent call first):\n{''.join(lines)}"
    )
