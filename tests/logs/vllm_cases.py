"""vLLM's logs that are easy to misread."""

from .writing import BECAUSE, DURING, Case, frames, prefixed, traceback, vllm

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

CASES = [
    # The first real error, whatever follows it.
    Case("buried-by-a-thread", BURIED + GIVES_UP, "exception", error="KeyError: 'layers.3.gate'"),
    Case(
        "survivor-prints-first",
        LOADED + worker_fails(TP0, PEER_GONE) + worker_fails(TP1, OOM) + GIVES_UP,
        "gpu-oom",
        "certain",
        rank=1,
    ),
    Case(
        "survivors-nccl-error-prints-first",
        SERVING
        + worker_fails(TP0, "RuntimeError: NCCL error: unhandled system error")
        + worker_fails(TP1, OOM)
        + CANCELLED,
        "gpu-oom",
        rank=1,
    ),
    Case(
        "watchdog-relays-a-cuda-error",
        SERVING
        + f"{WATCHDOG}Process group watchdog thread terminated with exception: {ILLEGAL}\n"
        + "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
        + "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        + f"  what():  Process group watchdog thread terminated with exception: {ILLEGAL}\n"
        + worker_died(0)
        + CANCELLED,
        "cuda-illegal-access",
        "certain",
        rank=1,
    ),
    Case(
        "cublas-fails-then-the-real-fault",
        SERVING
        + worker_fails(TP1, "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        + f"{WATCHDOG}Process group watchdog thread terminated with exception: {ILLEGAL}\n"
        + CANCELLED,
        "cuda-illegal-access",
        "likely",
    ),
    Case(
        "kernel-assertion-before-a-vague-error",
        SERVING
        + "/pytorch/aten/Indexing.cu:1553: indexSelect: block: [1,0,0], thread: [3,0,0] "
        + "Assertion `srcIndex < srcSelectDimSize` failed.\n"
        + worker_fails(TP0, "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        + CANCELLED,
        "cuda-device-assert",
        "likely",
    ),
    Case(
        "timeout-after-a-workers-error",
        SERVING
        + worker_fails(TP1, "IndexError: list index out of range")
        + core_fails("TimeoutError: RPC call to execute_model timed out.")
        + FRONTEND_DIES,
        "exception",
        rank=1,
    ),
    Case(
        "timeout-raised-from-a-bare-one",
        SERVING
        + vllm(
            CORE,
            "ERROR",
            "EngineCore encountered a fatal error.\n"
            + traceback("TimeoutError", "vllm/shm_broadcast.py:acquire_read")
            + BECAUSE
            + traceback("TimeoutError: RPC call to sample_tokens timed out.", "vllm/core.py:run_engine_core"),
        )
        + FRONTEND_DIES,
        "hang",
    ),
    Case(
        "timeout-after-a-kill",
        SERVING + worker_died(1, -9) + core_fails("TimeoutError: RPC call to execute_model timed out."),
        "killed",
        "likely",
        rank=1,
    ),
    Case(
        "timeout-after-a-silent-death",
        SERVING + worker_died(1) + core_fails("TimeoutError: RPC call to execute_model timed out."),
        "unknown",
    ),
    Case("worker-segfaults", SERVING + worker_died(1, -11) + CANCELLED, "segfault", "certain", rank=1),
    Case("worker-dies-without-a-word", SERVING + worker_died(1) + CANCELLED, "unknown"),
    Case(
        "crash-in-teardown",
        LOADED + worker_fails(TP1, OOM) + "Fatal Python error: Segmentation fault\n" + worker_died(0, -11),
        "gpu-oom",
        rank=1,
    ),
    Case(
        "error-in-teardown-after-a-silent-death",
        SERVING
        + worker_died(1)
        + CANCELLED
        + prefixed(
            f"({TP0}) ",
            "Process VllmWorker-0:\n"
            + traceback("FileNotFoundError: [Errno 2] No such file: '/psm_1'", "process.py:_bootstrap"),
        ),
        "unknown",
    ),
    Case(
        "abort-with-a-reason-before-it",
        LOADING
        + "LLVM ERROR: Failed to compute parent layout for slice layout.\n"
        + "Fatal Python error: Aborted\n\nCurrent thread 0x00007f (most recent call first):\n"
        + '  File "/opt/lib/triton/compiler.py", line 286 in make_llir\n'
        + GIVES_UP,
        "exception",
        error="LLVM ERROR",
    ),
    Case(
        "orphaned-workers-miss-their-store",
        SERVING
        + "[rank1]:[W304 10:11:12.1 NCCL.cpp:1826] (maybe TCPStore server has shut down too early)\n" * 3,
        "unknown",
    ),
    # Wrappers.
    Case("only-the-wrappers", LOADING + GIVES_UP, "unknown"),
    Case(
        "wrapper-carries-the-text",
        core_fails(f"RuntimeError: Worker failed with error '{ILLEGAL}', please check above") + GIVES_UP,
        "cuda-illegal-access",
        "likely",
    ),
    Case(
        "inspection-hides-an-import-error",
        STARTING
        + vllm(
            API,
            "ERROR",
            "Error in inspecting model architecture 'X'\n"
            + traceback(
                "subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 1.",
                "vllm/registry.py:_run_in_subprocess",
            )
            + BECAUSE
            + traceback("RuntimeError: Error raised in subprocess:", "vllm/registry.py:_try_inspect")
            + traceback(
                "ImportError: /opt/lib/flash_attn_2_cuda.so: undefined symbol: _ZN3c105Error",
                "runpy.py:_run_module_as_main",
            ),
            "registry.py:424",
        )
        + main_dies(
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "  Value error, Model architectures ['X'] failed to be inspected. Please check the logs."
        ),
        "abi-mismatch",
    ),
    Case(
        "ray-relays-a-workers-error",
        STARTING
        + core_fails(
            "ray.exceptions.RayTaskError(OutOfMemoryError): ray::RayWorkerWrapper.execute_method() (pid=77)\n"
            + frames("vllm/worker_base.py:execute_method", "vllm/worker.py:load_model")
            + OOM
        )
        + GIVES_UP,
        "gpu-oom",
        "certain",
    ),
    Case(
        "ray-prints-the-worker-last",
        STARTING
        + core_fails("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.")
        + prefixed(
            f"({CORE}) ",
            vllm(
                RAY_WORKER,
                "ERROR",
                "Error executing method 'load_model'. This might cause deadlock.\n"
                + traceback(OOM + " [repeated 3x across cluster]", "vllm/worker.py:load_model"),
            ),
        )
        + GIVES_UP,
        "gpu-oom",
    ),
    Case(
        "rays-boilerplate",
        SERVING
        + core_fails(
            "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
            "Worker exit detail: There are some potential root causes. (1) The process is killed by SIGKILL "
            "by OOM killer due to high memory usage. (3) The worker is crashed due to SIGSEGV."
        )
        + FRONTEND_DIES,
        "unknown",
    ),
    Case(
        "exception-group",
        STARTING
        + api(
            "  + Exception Group Traceback (most recent call last):\n"
            + prefixed("  | ", frames("bin/vllm:<module>"))
            + "  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)\n"
            + "  +-+---------------- 1 ----------------\n"
            + prefixed("    | ", traceback("OSError: [Errno 98] Address already in use", "vllm/a.py:bind"))
            + "    +------------------------------------\n"
        ),
        "port-in-use",
    ),
    Case(
        "compiler-wrapper",
        LOADED
        + "/tmp/tmpab/main.c:5:10: fatal error: Python.h: No such file or directory\n"
        + core_fails("torch._inductor.exc.InductorError: CalledProcessError: Command '['/usr/bin/gcc']'")
        + GIVES_UP,
        "missing-build-tool",
    ),
    Case(
        "linker-finds-no-libcuda",
        LOADED
        + "/usr/bin/ld: cannot find -lcuda: No such file or directory\n"
        + core_fails("torch._inductor.exc.InductorError: CalledProcessError: Command '['/usr/bin/gcc']'")
        + GIVES_UP,
        "missing-build-tool",
    ),
    Case(
        "compiler-too-old-for-the-gpu",
        LOADED
        + core_fails(
            "RuntimeError: Ninja build failed. Ninja output:\n"
            + "[1/9] nvcc -c kernel.cu\n" * 60
            + "nvcc fatal   : Unsupported gpu architecture 'compute_120a'"
        )
        + GIVES_UP,
        "compile-failure",
    ),
    Case(
        "reason-far-down-a-build-log",
        LOADED
        + core_fails(
            "RuntimeError: Ninja build failed. Ninja output:\n"
            + "[1/99] nvcc -c kernel.cu\n" * 60
            + "FAILED: [code=137] moe.cuda.o\nKilled\nninja: build stopped: subcommand failed."
        )
        + GIVES_UP,
        "host-oom",
    ),
    Case(
        "dynamo-wraps-a-missing-kernel",
        LOADED
        + core_fails(
            "torch._dynamo.exc.InternalTorchDynamoError: AttributeError: "
            "'_OpNamespace' '_C' object has no attribute 'rms_norm'"
        )
        + GIVES_UP,
        "abi-mismatch",
    ),
    Case(
        "handled-then-another",
        STARTING
        + api(
            traceback("ModuleNotFoundError: No module named 'fast_path'", "vllm/a.py:pick")
            + DURING
            + traceback("ValueError: Unknown quantization method: q9", "bin/vllm:<module>")
        ),
        "exception|dependency-mismatch",
        "likely",
    ),
    Case(
        "handled-then-another-known-one",
        STARTING
        + api(
            traceback("PermissionError: [Errno 13] Permission denied: '/.cache'", "vllm/a.py:save")
            + DURING
            + traceback(OOM, "bin/vllm:<module>")
        ),
        "permission-denied|gpu-oom",
        "likely",
    ),
    Case(
        "offline-and-not-cached",
        STARTING
        + api(
            traceback(
                "huggingface_hub.errors.LocalEntryNotFoundError: Cannot find the requested files in the disk "
                "cache and outgoing traffic has been disabled.",
                "huggingface_hub/file_download.py:hf_hub_download",
            )
            + BECAUSE
            + traceback("OSError: We couldn't connect to 'https://example.com'", "bin/vllm:<module>")
        ),
        "model-not-found|download-network",
        "likely",
    ),
    Case(
        "no-room-for-a-semaphore",
        STARTING
        + core_fails(
            "OSError: [Errno 28] No space left on device", "multiprocessing/synchronize.py:__init__"
        ),
        "shm-too-small",
    ),
    Case(
        "compiler-rejects-an-argument",
        LOADED + "kernel.cu(12): error: argument of type float is incompatible\n" + GIVES_UP,
        "unknown",
    ),
    Case(
        "only-a-request-tells-of-the-death",
        SERVING
        + vllm(API, "ERROR", "Error in completion stream generator.\n" + traceback(DEAD, "s.py:stream")),
        "unknown",
    ),
    Case(
        "worker-fails-before-it-is-named",
        STARTING
        + vllm("Worker pid=31", "INFO", "world_size=2 rank=1 local_rank=1 distributed_init_method=tcp://h:1")
        + worker_fails("Worker pid=31", "RuntimeError: NCCL error: unhandled cuda error"),
        "nccl-error",
        rank=1,
    ),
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
