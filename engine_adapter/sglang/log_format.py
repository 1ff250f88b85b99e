"""Describes SGLang's log: its prefixes, the lines that mark each phase, and how it reports a death."""

from ..log_format import Death, Fact, LogFormat, Marker

_RANK = r"(?!PID)[A-Z_]{2,10}\d{1,4}"
_SETTINGS = ("server_args=ServerArgs", "server_args={'model_path'")

FORMAT = LogFormat(
    engine="sglang",
    distinct_prefixes=(
        r"\[(?P<origin>(?:\d{4}-)?\d\d-\d\d \d\d:\d\d:\d\d)(?:\.\d{1,6})?"
        rf"(?: (?P<name>{_RANK}(?: {_RANK}){{0,6}}))?(?: PID ?(?P<pid>\d{{1,9}}))?\](?: |$)",
    ),
    prefixes=(r"\[(?P<name>[DPT]P\d{1,4}(?: [A-Z_]{2,10}\d{1,4}){0,6})\] ",),  # With the time cut out.
    markers=(
        Marker("Receive: obj=", "prompt"),
        Marker("Finish: obj=", "prompt"),
        Marker(".reqs=[Req(", "prompt"),
        *(Marker(text, "started") for text in _SETTINGS),
        Marker("Capturing batches", "phase", "graph_capture"),
        Marker("Init parallel begin", "phase", "distributed_init"),
        Marker("Init torch distributed begin", "phase", "distributed_init"),
        Marker("Load weight begin", "phase", "load"),
        Marker("Load weight end", "phase", "profile"),
        Marker(" graph begin", "phase", "graph_capture", pattern="^Capture "),
        Marker(" graph end", "phase", "warmup", pattern="^Capture "),
        Marker("The server is fired up", "ready"),
        Marker("Decode batch", "generated"),
        Marker("Received output for rid=", "generated"),  # For a request that had been given up.
        Marker("SIGTERM received", "stop_requested"),
        # Only the ranks' lines have names, and only if there are several.
        *(
            Marker(f"{name} hit an exception", "fatal_next", pattern=rf"(?P<name>[A-Za-z]{{0,30}}{name}) hit")
            for name in ("Scheduler", "Manager", "Router", "DataParallelController")
        ),
        Marker("TpModelWorkerClient hit an exception", "fatal_next"),
        Marker("Rust server hit a fatal error", "fatal_line"),
        Marker("transfer failed for request", "error_line"),
        Marker("Ignore import error", "recovered"),
        Marker("Pyspy failed", "recovered"),
        Marker("self.soft=True", "recovered"),
        Marker("Received sigquit from a child", "gave_up"),
        Marker("SIGQUIT received", "gave_up"),
    ),
    deaths=(
        Death("scheduler is dead", r"Rank (?P<rank>\d{1,5}) scheduler is dead", name="Scheduler"),
        Death("Exit code:", r"^Exit code: (?P<code>-?\d{1,3})"),
        Death(
            "scheduler died during initialization",
            r"Rank (?P<rank>\d{1,5}) scheduler died during initialization \(exit code: (?P<code>-?\d{1,3})",
            name="Scheduler",
        ),
        Death(
            "crashed with exit code",
            r"Subprocess (?P<name>\w{1,40}) \(pid=(?P<pid>\d{1,9})\) "
            r"crashed with exit code (?P<code>-?\d{1,3})",
        ),
        Death(
            "Child process unexpectedly failed",
            r"failed with (?:an exit code |exitcode=)(?P<status>\d{1,5})\. pid=(?P<pid>\d{1,9})",
        ),
    ),
    roles={"TP": "worker", "DP": "worker", "PP": "worker", "ATTN": "worker", "Scheduler": "worker"},
    own_frames="/sglang/",
    source_folders=("/sglang/srt/",),
    fatal_frames=("in run_scheduler_process", "in run_detokenizer_process"),
    harmless_frames=(
        "/srt/entrypoints/openai/serving_",
        "in generate_request",
        "in _wait_one_response",
        "/function_call/",
    ),
    frame_phases={
        "graph_capture": ("cuda_graph_runner.py",),
        "profile": ("in init_memory_pool", "in alloc_memory_pool"),
        "distributed_init": ("in init_torch_distributed", "in init_parallel_runtime"),
        "config": ("in prepare_server_args", "in resolve_once", "in check_server_args"),
        "serving": ("in event_loop_", "in generate_request"),
    },
    start_frames=("in _launch_subprocesses",),
    aftermath_frames=("sigquit_handler",),
    failed_health_check="Server couldn't get a response from detokenizer",
    signs_of_life=("Prefill batch",),
    facts=(
        Fact("Load weight end", "weights_gib", r"mem usage=([\d.]{1,9}) GB"),
        Fact("KV Cache is allocated", "kv_cache"),
        Fact("Ignore import error", "skipped_import", r"loading [\w.]{1,120}[:.] (.{1,120})"),
        # A script's engine says this as the script exits, and has no other line for its end.
        Fact("kill_process_tree called", "shut_down", "include_parent=False"),
        *(Fact(text, "server") for text in _SETTINGS),
    ),
    settings=_SETTINGS,
    tensor_parallel=r"\btp_size(?:=|': )(\d{1,4})",
)
