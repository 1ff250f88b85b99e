"""The pieces of a vLLM log."""

from .writing import prefixed, traceback, vllm

API, CORE = "APIServer pid=10", "EngineCore_DP0 pid=20"
TP0, TP1 = "Worker_TP0 pid=30", "Worker_TP1 pid=31"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
ILLEGAL = "CUDA error: an illegal memory access was encountered"
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4100"
NOT_STARTED = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above)."


def api(text: str) -> str:
    return prefixed(f"({API}) ", text)


def main_dies(error: str, *places: str) -> str:
    return api(traceback(error, "bin/vllm:<module>", "vllm/entrypoints/cli/main.py:main", *places))


def core_fails(error: str, *places: str) -> str:
    trace = traceback(error, "vllm/v1/engine/core.py:run_engine_core", *places)
    return vllm(CORE, "ERROR", "EngineCore failed to start.\n" + trace, "core.py:708")


def worker_fails(who: str, error: str, *places: str) -> str:
    trace = traceback(error, "vllm/v1/executor/multiproc_executor.py:worker_busy_loop", *places)
    return vllm(who, "ERROR", "WorkerProc hit an exception.\n" + trace, "multiproc_executor.py:671")


def worker_died(rank: int, code: int | None = None) -> str:
    status = "" if code is None else f" (exit code: {code})"
    text = f"Worker proc VllmWorker-{rank} died unexpectedly{status}, shutting down executor."
    return vllm(CORE, "ERROR", text, "multiproc_executor.py:230")


def stats(prompt: float, generation: float, running: int) -> str:
    text = (
        f"Engine 000: Avg prompt throughput: {prompt} tokens/s, Avg generation throughput: {generation} "
        f"tokens/s, Running: {running} reqs, Waiting: 0 reqs, GPU KV cache usage: 1.0%"
    )
    return vllm(API, "INFO", text, "loggers.py:127")


STARTING = (
    vllm(API, "INFO", "vLLM API server version 0.11.0", "api_server.py:1839")
    + vllm(API, "INFO", "non-default args: {'model': '/m', 'tensor_parallel_size': 2}", "utils.py:233")
    + vllm(CORE, "INFO", "Initializing a V1 LLM engine (v0.11.0) with config: tensor_parallel_size=2")
)
LOADING = STARTING + "".join(vllm(who, "INFO", "Starting to load model /m...") for who in (TP0, TP1))
LOADED = LOADING + "".join(vllm(who, "INFO", "Model loading took 7.1 GiB and 9 s") for who in (TP0, TP1))
ANSWER = api('INFO:     192.0.2.5:4242 - "POST /v1/completions HTTP/1.1" 200 OK')
WORK = (ANSWER * 2 + stats(90.5, 30.5, 1)) * 2
READY = api("INFO:     Application startup complete.")
SERVING = LOADED + READY + WORK
GIVES_UP = main_dies(NOT_STARTED, "vllm/v1/engine/utils.py:wait_for_engine_startup")
CLOSES = api("INFO:     Shutting down\nINFO:     Application shutdown complete.")
STOPS = vllm(API, "INFO", "Shutting down FastAPI HTTP server.", "launcher.py:99") + CLOSES
FRONTEND_DIES = (
    vllm(
        API,
        "ERROR",
        "AsyncLLM output_handler failed.\n" + traceback(DEAD, "vllm/v1/engine/async_llm.py:output_handler"),
        "async_llm.py:480",
    )
    + CLOSES
)
CANCELLED = core_fails("RuntimeError: cancelled", "vllm/shm_broadcast.py:acquire_read") + FRONTEND_DIES
THREAD = ("threading.py:_bootstrap_inner", "threading.py:run")
LATE_FUTURE = prefixed(
    f"({CORE}) ",
    "Exception in thread Thread-4 (prefetch):\n"
    + traceback("RuntimeError: cannot schedule new futures after shutdown", *THREAD, "thread.py:submit"),
)
BURIED = LOADING + core_fails("KeyError: 'layers.3.gate'", "vllm/loader.py:load_model") + LATE_FUTURE * 16
BATCH = (
    vllm(CORE, "INFO", "Initializing a V1 LLM engine (v0.14.0) with config: tensor_parallel_size=2")
    + "Processed prompts:  50%|#####     | 1/2 [00:01<00:01]\r"
    + "Processed prompts: 100%|##########| 2/2 [00:02<00:00]\n"
)
CORE_DIED = vllm("", "ERROR", "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.")
WATCHDOG = "[rank1]:[E304 10:11:12.123456789 ProcessGroupNCCL.cpp:1899] [PG ID 2 PG GUID 3 Rank 1] "
RAY_WORKER = "RayWorkerWrapper pid=77, ip=192.0.2.9"
