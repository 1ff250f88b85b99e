"""vLLM's logs with errors that were survived, stops and restarts."""

from .vllm_log import (
    ANSWER,
    API,
    BATCH,
    CANCELLED,
    CORE,
    CORE_DIED,
    GIVES_UP,
    LOADED,
    LOADING,
    NOT_STARTED,
    OOM,
    SERVING,
    STARTING,
    STOPS,
    THREAD,
    TP0,
    TP1,
    WORK,
    core_fails,
    main_dies,
    stats,
    worker_died,
    worker_fails,
)
from .writing import Case, prefixed, traceback, vllm

CASES = [
    # Errors that were got over.
    Case(
        "optional-import-fails-then-a-silent-death",
        vllm("", "ERROR", "Failed to import Triton kernels. Error: No module named 'triton_kernels'")
        + LOADING
        + vllm(TP0, "ERROR", "Cannot use FA version 2 is not supported due to x.so: undefined symbol: _ZN3")
        + GIVES_UP,
        "unknown",
    ),
    Case(
        "caught-traceback-then-the-failure",
        STARTING
        + traceback("ImportError: /opt/lib/deep_ep.so: undefined symbol: _ZN3", "plugin/probe.py:available")
        + core_fails("ValueError: No available memory for the cache blocks.")
        + GIVES_UP,
        "kv-cache-too-small",
        "certain",
    ),
    Case(
        "warning-with-a-traceback-then-the-failure",
        LOADED
        + vllm(TP0, "WARNING", "Autotuning skipped.\n" + traceback(OOM, "flashinfer/autotuner.py:choose"))
        + worker_fails(TP0, "AssertionError: block size must be 16")
        + GIVES_UP,
        "exception",
        error="block size",
    ),
    Case(
        "telemetry-thread-then-a-silent-death",
        LOADED
        + "Exception in thread Thread-2 (_report_usage_worker):\n"
        + traceback(
            "PermissionError: [Errno 13] Permission denied: '/.config'",
            *THREAD,
            "vllm/usage/usage_lib.py:_report_usage_worker",
        )
        + GIVES_UP,
        "unknown",
    ),
    Case(
        "hub-retry-then-a-silent-death",
        STARTING
        + vllm(
            API,
            "ERROR",
            "Error retrieving file list: HTTPSConnectionPool(host='huggingface.co', port=443): "
            "Max retries exceeded with url: /api/models/m",
        )
        + GIVES_UP,
        "download-network|unknown",
        "likely|unknown",
    ),
    Case(
        "rejected-request",
        SERVING
        + vllm(
            API,
            "ERROR",
            "Error in preprocessing prompt inputs\n"
            + traceback("ValueError: This model's maximum context length is 4096", "vllm/s.py:_validate"),
        ),
        "no-failure",
    ),
    Case(
        "request-fails-to-fetch-an-image",
        SERVING
        + vllm(
            API,
            "ERROR",
            "Exception caught. Request id: 7\n"
            + traceback("httpx.ConnectError: no route", "vllm/multimodal/media.py:fetch_image"),
        ),
        "no-failure",
    ),
    Case(
        "bad-adapter-is-refused",
        SERVING
        + worker_fails(TP0, "ValueError: LoRA rank 64 is greater than 16", "vllm/worker.py:add_lora")
        + vllm(
            CORE,
            "ERROR",
            "Invocation of add_lora method failed\n"
            + traceback("RuntimeError: Worker failed with error 'LoRA rank 64'", "vllm/core.py:add_lora"),
        )
        + WORK,
        "no-failure",
    ),
    Case(
        "prompt-quotes-errors",
        SERVING
        + vllm(API, "INFO", f"Received request c-1: prompt: 'Fix: {OOM} Segmentation fault', params: x")
        + WORK,
        "no-failure",
    ),
    Case(
        "rejection-quotes-an-error",
        SERVING
        + vllm(API, "ERROR", "Error with model error=ErrorInfo(message='Segmentation fault does not exist')"),
        "no-failure",
    ),
    Case(
        "old-error-is-not-the-cause-of-a-later-death",
        SERVING
        + "socket.accept() out of system resource\n"
        + traceback("OSError: [Errno 24] Too many open files", "asyncio/selector_events.py:_accept")
        + WORK
        + worker_died(0)
        + CANCELLED,
        "unknown",
    ),
    Case(
        "script-prints-an-answer-about-errors",
        BATCH + f"Generated text: 'A Segmentation fault or {OOM} means that'\n" + CORE_DIED,
        "no-failure",
    ),
    Case("embedding-server", SERVING + (ANSWER + stats(900.5, 0.0, 3)) * 4, "no-failure"),
    Case("requests-stand-still", SERVING + (ANSWER + stats(0.0, 0.0, 3)) * 4, "hang", "likely"),
    # Stops.
    Case("batch-finishes", BATCH + CORE_DIED, "no-failure"),
    Case("batch-finishes-with-workers", BATCH + worker_died(0) + CORE_DIED, "no-failure"),
    Case(
        "script-fails-after-its-batch",
        BATCH + traceback("KeyError: 'answer'", "score.py:<module>") + CORE_DIED,
        "exception",
        error="KeyError",
    ),
    Case(
        "batch-dies-half-way",
        BATCH + "Processed prompts:  10%|#         | 1/10 [00:01<00:09]\n" + CORE_DIED,
        "unknown",
    ),
    Case("stop-with-noise", SERVING + STOPS + worker_died(0) + CANCELLED, "no-failure"),
    Case(
        "ctrl-c-while-serving",
        SERVING
        + "^C"
        + prefixed(
            f"({TP0}) ", "Process VllmWorker-0:\n" + traceback("KeyboardInterrupt", "process.py:_bootstrap")
        )
        + worker_died(0)
        + STOPS,
        "no-failure",
    ),
    Case(
        "probe-stops-a-start",
        LOADED
        + worker_died(1)
        + core_fails("RuntimeError: cancelled")
        + main_dies("KeyboardInterrupt: terminated", "vllm/api_server.py:signal_handler"),
        "stopped-externally",
        "likely",
    ),
    Case(
        "ctrl-c-after-an-error",
        LOADED + worker_fails(TP1, OOM) + main_dies("KeyboardInterrupt"),
        "gpu-oom",
        rank=1,
    ),
    # Several runs.
    Case(
        "a-late-front-end-begins-no-run",
        LOADED
        + worker_fails(TP1, OOM)
        + vllm("ApiServer_1 pid=11", "INFO", "vLLM API server version 0.11.0")
        + GIVES_UP,
        "gpu-oom",
        rank=1,
    ),
    Case(
        "the-last-failure-counts",
        (LOADED + worker_fails(TP1, OOM) + GIVES_UP)
        + (STARTING + main_dies("OSError: [Errno 98] Address already in use")),
        "port-in-use",
        "certain",
    ),
    Case("failed-and-came-back", SERVING + worker_fails(TP1, OOM) + CANCELLED + SERVING, "gpu-oom", rank=1),
    Case(
        "older-cause-is-not-borrowed",
        LOADED + worker_fails(TP1, OOM) + GIVES_UP + LOADING + GIVES_UP,
        "unknown",
    ),
    Case(
        "restarts-before-any-banner",
        traceback("ImportError: libcudart.so.12: cannot open shared object file", "bin/vllm:<module>")
        + traceback("ImportError: /opt/lib/_C.so: undefined symbol: _ZN3", "bin/vllm:<module>"),
        "abi-mismatch",
    ),
    Case(
        "bad-option-in-the-next-run",
        LOADED + worker_fails(TP1, OOM) + GIVES_UP + "vllm: error: unrecognized arguments: --max-len 9\n",
        "bad-cli-args",
    ),
    Case(
        "bad-option-then-another-failure",
        "vllm: error: unrecognized arguments: --max-len 9\n"
        + traceback("ImportError: /opt/lib/_C.so: undefined symbol: _ZN3", "bin/vllm:<module>"),
        "abi-mismatch",
    ),
    Case(
        "stopped-then-broken-by-an-upgrade",
        SERVING
        + STOPS
        + traceback("ImportError: /opt/lib/_C.so: undefined symbol: _ZN3", "bin/vllm:<module>"),
        "abi-mismatch",
    ),
    # What surrounds the engine.
    Case(
        "kernel-kills-a-worker",
        LOADING
        + "[ 9911.123456] Memory cgroup out of memory: Killed process 31 (VLLM::Worker_TP) total-vm:9kB\n"
        + GIVES_UP,
        "host-oom",
    ),
    Case("container-is-killed", LOADING + "vllm-1 exited with code 137\n", "killed", "likely"),
    Case(
        "slurm-ends-the-job",
        LOADING
        + "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2026-03-04T10:11:12 DUE TO TIME LIMIT ***\n"
        + worker_died(0)
        + GIVES_UP,
        "stopped-externally",
    ),
    Case(
        "notebook",
        "ValueError                                Traceback (most recent call last)\n"
        "Cell In[2], line 1\n----> 1 llm = LLM(model=name)\n\n"
        "File /opt/lib/vllm/worker.py:12, in check(blocks)\n"
        '     11     if "CUDA out of memory" in text:\n---> 12         raise ValueError(\n\n'
        "ValueError: No available memory for the cache blocks.\n",
        "kv-cache-too-small",
    ),
    Case(
        "errors-without-frames",
        "ValueError: To serve at least one request with the model's max seq len (8192), more is needed\n"
        + NOT_STARTED,
        "kv-cache-too-small",
    ),
]
