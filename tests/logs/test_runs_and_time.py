"""Where one run ends and the next begins, how a log ends, and what else a log tells a verdict."""

import io

import pytest

from engine_supervisor.core import events as e
from engine_supervisor.core.documents.verdict import Request
from engine_supervisor.logs.explain import read_log
from tests.core.blame.test_both_ways import printed
from tests.core.story import SERVER, Story

from . import vllm_log as v
from .short_logs import PREFILL, TIME_LIMIT
from .writing import CATALOGUE, explain, frames, prefixed, traceback, vllm

TIMEOUT = "TimeoutError: RPC call to execute_model timed out."
SGLANG_LOADS = "[2026-03-04 10:11:12 TP1 PID29384] Load weight begin. avail mem=9 GB\n"
SGLANG_FAILS = "[2026-03-04 10:11:12 TP1 PID29384] Scheduler hit an exception: " + traceback(
    v.OOM, "sglang/scheduler.py:run_scheduler_process"
)
TORCHRUN = ("bin/torchrun:<module>", "torch/distributed/launcher/api.py:launch_agent")
OFFLINE = "".join(
    vllm("", "INFO", text)
    for text in ("Initializing a V1 LLM engine (v0.20.0)", "init engine (profile, create kv cache) took 9 s")
)


def waits_until(clock):
    waiting = vllm(v.API, "DEBUG", "Waiting for 1 local, 0 remote core engine proc(s) to start.")
    return waiting.replace("10:11:12", clock)


def summary(code):
    died = (
        f"E0304 10:11:12.000001 5 api.py:869] failed (exitcode: {code}) local_rank: 2 (pid: 88) of binary\n"
    )
    root = (
        "Root Cause (first observed failure):\n[0]:\n  host      : node-b\n  rank      : 10 (local_rank: 2)\n"
    )
    error = f"torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n{root}"
    return died + traceback(f"{error}  exitcode  : {code} (pid: 88)", *TORCHRUN)


def test_a_crash_dumps_version_line_is_no_new_start():
    crash = f"{v.WATCHDOG}Process group watchdog thread terminated with exception: {v.ILLEGAL}\n"
    dump = vllm(v.CORE, "ERROR", "V1 LLM engine (v0.9.1) with config: model='/m'", "dump_input.py:71")
    assert explain(v.SERVING + crash + dump + v.core_fails(TIMEOUT)).cause == "cuda-illegal-access"


@pytest.mark.parametrize("between", ["", SGLANG_LOADS])
def test_an_earlier_trys_bad_flag_does_not_beat_the_last_run(between):
    verdict = explain("serve.py: error: unrecognized arguments: --x\n" + between + SGLANG_FAILS)
    assert (verdict.cause, verdict.culprit.rank, verdict.culprit.pid) == ("gpu-oom", 1, 29384)


def test_a_long_wait_in_start_up_is_a_stall_in_its_phase():
    verdict = explain(v.LOADING + waits_until("10:20:00") + waits_until("10:41:12"))
    assert (verdict.cause, verdict.confidence, verdict.phase) == ("stall", "likely", "load")
    assert "30m00s" in verdict.summary


@pytest.mark.parametrize(
    "stop",
    [
        TIME_LIMIT,
        TIME_LIMIT + vllm(v.TP1, "INFO", "Parent process exited, terminating worker"),
        traceback("KeyboardInterrupt", "a.py:<module>", "vllm/v1/engine/utils.py:wait_for_engine_startup"),
    ],
    ids=["slurm", "slurm-and-teardown", "ctrl-c"],
)
def test_a_stop_does_not_hide_the_stall_before_it(stop):
    verdict = explain(v.LOADING + waits_until("10:41:12") + stop)
    assert (verdict.cause, verdict.confidence, verdict.phase) == ("stall", "likely", "load")
    assert "30m00s" in verdict.summary
    assert explain(v.LOADING + waits_until("10:12:12") + stop).cause == "stopped-externally"


def test_an_engine_that_was_only_quiet_until_its_stop_may_have_been_idle():
    stop = v.STOPS + vllm(v.TP1, "INFO", "Parent process exited, terminating worker")
    assert explain(v.LOADED + stop.replace("10:11:12", "19:11:12")).cause == "stopped-externally"


def test_the_stop_of_an_earlier_start_hides_nothing_of_the_last():
    assert explain(v.LOADING + TIME_LIMIT + v.LOADING + waits_until("10:41:12")).cause == "stall"


def test_more_time_is_not_promised_to_mend_a_start_that_never_ended():
    assert "it was stuck" in explain(v.LOADING + TIME_LIMIT).remedy
    for worked in (v.SERVING, OFFLINE, SGLANG_LOADS + PREFILL, ""):
        assert explain(worked + TIME_LIMIT).remedy.endswith("ask for more with sbatch --time.")


@pytest.mark.parametrize(
    "ending",
    [
        waits_until("10:15:00"),
        "Loading safetensors checkpoint shards:  50% Completed | 1/2\n" + waits_until("10:41:12"),
        "2026-03-04 18:11:13 still waiting for the server\n",
    ],
    ids=["short", "with-progress", "another-time-zone"],
)
def test_other_waits_are_not(ending):
    verdict = explain(v.LOADING + ending)
    assert (verdict.cause, verdict.phase) == ("unknown", "load")


def test_a_script_whose_engine_started_has_not_failed_but_a_server_is_not_ready_yet():
    assert explain(OFFLINE + "wrote answers.jsonl\n").cause == "no-failure"
    assert explain(v.STARTING + OFFLINE).cause == "unknown"


def test_steps_after_a_logged_error_show_that_it_was_handled():
    error = prefixed("(Scorer pid=4) ", traceback("TypeError: odd", "score.py:score"))
    steps = "".join(f"(Trainer pid=5) the mean reward at step {n} is 0.{n}\n" for n in range(6))
    assert explain(error).cause == "exception"
    assert explain(error + steps).cause == "unknown"


def test_slurms_time_limit_is_a_stop_from_outside():
    stop = "slurmstepd: error: *** JOB 5 ON a CANCELLED AT 2026-03-04T10:11:12 DUE TO TIME LIMIT ***"
    for before in ("", OFFLINE, v.SERVING):
        verdict = explain(f"{before}{stop}\n")
        assert (verdict.cause, verdict.error) == ("stopped-externally", stop)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (summary(-9), "killed"),
        (traceback("OSError: Not enough disk space", "a.py:<module>") + summary(1), "disk-full"),
        (prefixed("[rank10]: ", traceback(v.OOM, "a.py:<module>")) + summary(1), "gpu-oom"),
    ],
)
def test_torchruns_summary_gives_the_rank_and_host(log, cause):
    verdict = explain(log)
    assert (verdict.cause, verdict.culprit.rank, verdict.culprit.host) == (cause, 10, "node-b")


def test_rank_0_failing_after_another_rank_is_the_same_run():
    first, then = (traceback(error, "a.py:<module>") for error in (v.OOM, "RuntimeError: no reply"))
    assert explain(prefixed("[rank3]: ", first) + prefixed("[rank0]: ", then)).culprit.rank == 3


def test_a_traceback_that_is_cut_short_still_says_who_failed():
    log = v.LOADING + v.core_fails("KeyError: 1", "vllm/loader.py:build")
    verdict = explain(log[: log.rindex("\n", 0, -1)])
    assert (verdict.cause, verdict.culprit.pid, verdict.where) == ("unknown", 20, "loader.py:71 in build")
    assert verdict.error == "EngineCore failed to start."


def test_a_crash_on_the_line_of_a_progress_bar():
    bar = "Processed prompts:  50%|#####     | 1/2 [00:01<00:01,  1.00it/s]"
    verdict = explain(OFFLINE + bar + "[node-a:31 :0:31] Caught signal 8 (Floating point exception)\n")
    assert (verdict.cause, verdict.culprit.pid, verdict.culprit.signal) == ("segfault", 31, "SIGFPE")


def test_an_error_before_a_timeout_is_shown():
    error = prefixed(f"({v.TP1}) ", traceback("Exception: cannot decode", "wire.py:decode"))
    verdict = explain(v.SERVING + error + v.stats(1.5, 2.5, 1) + v.core_fails(TIMEOUT))
    assert verdict.cause == "hang"
    assert "Logged before it: Exception: cannot decode" in [item.text for item in verdict.evidence]


def test_the_requests_of_the_failing_step_are_named_from_a_log_and_live():
    new = "scheduled_new_reqs=[NewRequestData(req_id=cmpl-9,prompt_token_ids_len=512,bias={7: 1})]"
    tokens = "{cmpl-2: 1, cmpl-9: 512}"
    dump = f"SchedulerOutput({new}, num_scheduled_tokens={tokens}, total_num_scheduled_tokens=513)"
    log = v.SERVING + vllm(v.CORE, "ERROR", f"Dumping scheduler output: {dump}") + v.core_fails(v.OOM)
    live = Story().serving().tell(*printed(log)).tell(e.Ended(pid=SERVER, exit_code=1)).verdict()
    for verdict in (live, explain(log)):
        assert verdict.requests == [Request(id="cmpl-9", prompt_tokens=512, new=True), Request(id="cmpl-2")]


@pytest.mark.parametrize(("xids", "kind"), [([], "hardware"), ([94], "transient"), ([48, 94], "hardware")])
def test_a_memory_error_that_the_driver_contained_needs_no_reset(xids, kind):
    kernel = "".join(f"NVRM: Xid (PCI:0000:01:00): {xid}, pid=31\n" for xid in xids)
    error = v.worker_fails(v.TP1, "RuntimeError: CUDA error: uncorrectable ECC error encountered")
    assert explain(v.SERVING + error + kernel).kind == kind


@pytest.mark.parametrize(("xid", "cause"), [(120, "gpu-fault"), (95, "gpu-ecc"), (31, "cuda-illegal-access")])
def test_only_a_fatal_xid_is_a_hardware_verdict(xid, cause):
    kernel = f"[ 9.000001] NVRM: Xid (PCI:0000:01:00): {xid}, pid=31, name=python\n"
    verdict = explain(v.SERVING + v.worker_fails(v.TP1, f"RuntimeError: {v.ILLEGAL}") + kernel)
    assert (verdict.cause, verdict.culprit.rank) == (cause, 1)
    assert "Xid" in verdict.error + verdict.evidence[-1].text


def test_a_colon_in_an_address_opens_no_quote():
    line = (
        "ERROR:    [Errno 98] error while attempting to bind on address ('::', 80): address already in use\n"
    )
    assert explain(line).cause == "port-in-use"


def test_transfers_that_all_fail_are_a_failure():
    ready = "[2026-03-04 10:11:12] The server is fired up and ready to roll!\n"
    failed = (
        "[2026-03-04 10:11:13 TP0] Decode transfer failed for request rank=0 with exception KVTransferError"
    )
    assert "KVTransferError" in explain(ready + failed).error


def test_the_settings_and_figures_of_the_run_are_kept_but_no_secret():
    given = "non-default args: {'api_key': 'abc', 'enforce_eager': True, 'max_model_len': 99, 'seed': None}"
    config = "Initializing a V1 LLM engine (v0.20.0) with config: max_seq_len=7, dtype=torch.float16, a=False"
    log = "".join(vllm(v.API, "INFO", text) for text in (given, config, "Model loading took 7.5 GiB"))
    run = read_log(io.BytesIO(log.encode()), CATALOGUE).runs[0]
    assert run.flags == {"enforce-eager": "true", "max-model-len": "99", "dtype": "float16"}
    assert run.facts == {"engine": "vllm", "server": "1", "release": "0.20", "weights_gib": "7.5"}


def test_ollama_stays_the_engine_while_its_runner_prints():
    head = "time=2026-03-04T10:11:12.000Z level={} source=a.go:1 msg={}\n".format
    log = head("INFO", '"Listening on [::]:1"') + "ggml_cuda_init: found 1 CUDA devices:\n"
    log += head("ERROR", '"error loading llama server" error="cudaMalloc failed: out of memory"')
    assert explain(log).cause == "gpu-oom"
    assert read_log(io.BytesIO(log.encode()), CATALOGUE).runs[0].facts["engine"] == "ollama"


def test_a_requests_error_is_the_failure_only_where_the_log_shows_nothing_else():
    error = v.api(traceback("TypeError: odd", "uvicorn/protocols/http.py:run_asgi", "vllm/chat.py:parse"))
    assert explain(error).error == "TypeError: odd"
    assert explain(v.SERVING + error).cause == "no-failure"
    assert explain(error.replace("TypeError: odd", "ValueError: The prompt is too long")).cause == "unknown"


def test_a_caught_gpu_fault_counts_unless_the_engine_serves_on():
    caught = traceback(f"RuntimeError: {v.ILLEGAL}", "vllm/lora.py:add")
    log = v.SERVING + vllm(v.CORE, "ERROR", f"Invocation of add_lora method failed\n{caught}")
    assert explain(log).cause == "cuda-illegal-access"
    assert explain(log + v.WORK).cause == "no-failure"


def test_an_accelerators_illegal_instruction_is_not_the_cpus():
    assert explain("core 0 error info: Illegal instruction, often an unaligned address\n").cause == "unknown"
    assert explain("Illegal instruction\n").cause == "cpu-illegal-instruction"


def test_a_link_error_is_noted_and_explains_only_a_hang():
    kernel = "NVRM: Xid (PCI:0000:01:00): 74, NVLink: fatal error detected on link 3\n"
    healthy = explain(v.SERVING + kernel)
    assert (healthy.cause, healthy.evidence[-1].text[:24]) == ("no-failure", "The kernel logged Xid 74")
    assert explain(v.SERVING + kernel + v.core_fails(TIMEOUT)).cause == "gpu-fault"


def test_an_error_that_a_host_programs_actor_catches_is_no_failure():
    def log(place):
        return v.LOADED + prefixed("(RewardActor pid=70) ", traceback("ValueError: no answer", place))

    assert explain(log("job/reward.py:score")).error is None
    assert explain(log("job/reward.py:<module>")).error == "ValueError: no answer"
    assert explain(log("vllm/worker.py:step")).error == "ValueError: no answer"


def test_a_time_in_an_errors_text_is_no_progress_bar():
    error = "RuntimeError: [10:11:12] matcher.cc:71: <|odd|> is no token"
    assert explain(v.core_fails(error)).error == error


def test_a_traceback_that_breaks_off_is_no_failure_after_a_stop_or_before_finished_work():
    ready = "INFO:     Application startup complete.\n"
    broken = f"Traceback (most recent call last):\n{frames('a.py:<module>', 'b.py:main')}"
    stop, done = (
        "INFO 03-04 10:11:12 [launcher.py:1] Shutting down FastAPI HTTP server.\n",
        "Processed prompts: 100%\n",
    )
    assert explain(ready + broken).cause == "unknown"
    assert explain(ready + stop + broken).cause == "no-failure"
    assert explain(ready + broken + done).cause == "no-failure"


PROBES = v.api('INFO:     127.0.0.1:4242 - "GET /health HTTP/1.1" 200 OK') * 3
IDLE = "Avg generation throughput: 0.0 tokens/s, Running: 0 reqs, Waiting: 0 reqs"
REFUSED = vllm(
    v.API,
    "ERROR",
    traceback("ValueError: too long", "vllm/serving.py:create_chat_completion"),
    "serving.py:9",
)


@pytest.mark.parametrize(
    ("tail", "ending"),
    [
        (PROBES, "is serving as the log ends"),
        (vllm(v.API, "INFO", IDLE), "is serving as the log ends"),
        ("[2026-03-04 10:11:12] Prefill batch. #new-seq: 1, #new-token: 9\n", "is serving as the log ends"),
        (PROBES + v.STOPS, "was stopped"),
        (REFUSED + v.STOPS.replace("10:11:12", "11:11:12"), "was stopped"),
    ],
)
def test_the_tail_of_an_idle_servers_log_is_no_start_up(tail, ending):
    verdict = explain(tail)
    assert (verdict.cause, verdict.summary) == ("no-failure", f"The engine {ending}")


@pytest.mark.parametrize("log", [PROBES + v.STARTING, v.LOADING + PROBES, v.STARTING + PROBES])
def test_health_checks_beside_a_start_up_do_not_end_it(log):
    assert explain(log).cause == "unknown"


def test_health_checks_hide_no_failure():
    assert explain(PROBES + v.worker_fails(v.TP1, v.OOM) + v.CANCELLED).cause == "gpu-oom"


@pytest.mark.parametrize(
    "trouble",
    [
        PROBES.replace("200 OK", "503 Service Unavailable"),
        v.ANSWER.replace("200 OK", "500 Internal Server Error"),
        vllm(v.CORE, "INFO", "No available shared memory broadcast block found in 60 seconds."),
        "srun: error: n1: task 0: Exited with exit code 1\n",
        'Traceback (most recent call last):\n  File "/a/scheduler.py", line 7, in run_batch\n',
        vllm(v.API, "INFO", "Waiting for 1 remote core engine proc(s) to start."),
    ],
)
def test_health_checks_do_not_outweigh_signs_that_it_does_not_serve(trouble):
    assert explain(PROBES + trouble).cause == "unknown"


def model_lines(port, text):
    return "".join(f"[{port}] 0.00.005.316 {line}\n" for line in text.splitlines())


ROUTER_LOSES_A_MODEL = (
    "0.00.008.544 I srv main: router server is listening on http://127.0.0.1:8000\n"
    + model_lines(4001, "I srv load_model: loading model 'b.gguf'")
    + model_lines(4001, "E llama_model_load: error loading model: data is not within the file bounds")
    + model_lines(4001, "E srv main: exiting due to model loading error")
    + "0.00.737.110 I srv operator(): instance name=b exited with status 1\n"
)
IDLES = model_lines(4000, "I srv update_slots: all slots are idle") * 3


def test_a_router_that_has_lost_a_model_has_failed_until_another_answers():
    assert explain(ROUTER_LOSES_A_MODEL + IDLES).cause == "corrupt-weights"
    verdict = explain(ROUTER_LOSES_A_MODEL + "[4000] prompt eval time = 1.02 ms / 1 tokens\n" + IDLES)
    assert verdict.cause == "no-failure"
    assert "file bounds" in verdict.evidence[0].text


def test_no_answer_makes_up_for_a_fault_of_the_gpu():
    log = ROUTER_LOSES_A_MODEL.replace(
        "data is not within the file bounds", "uncorrectable ECC error encountered"
    )
    assert explain(log + "[4000] prompt eval time = 1.02 ms / 1 tokens\n" * 3).cause == "gpu-ecc"


def test_nor_where_the_model_crashed_without_giving_up():
    crash = "[4001] 0.09.005.856 E CUDA error: uncorrectable ECC error encountered\n"
    ended = ROUTER_LOSES_A_MODEL.splitlines(keepends=True)[-1]
    assert explain(crash + ended + "[4000] prompt eval time = 1.02 ms / 1 tokens\n" * 3).cause == "gpu-ecc"


def test_a_path_that_a_scanner_asks_for_is_no_trouble():
    assert (
        explain(PROBES + 'INFO:     192.0.2.5:42 - "GET /error HTTP/1.1" 404 Not Found\n').cause
        == "no-failure"
    )


@pytest.mark.parametrize(("end", "cause"), [(".", "no-failure"), (", took 0.4 GiB", "unknown")])
def test_an_old_release_of_vllm_is_up_once_it_has_captured_its_graphs(end, cause):
    said = f"Initializing an LLM engine (v0.5.4) with config: a=1\nGraph capturing finished in 8 secs{end}"
    assert explain(vllm("", "INFO", said)).cause == cause
    assert explain(vllm("", "INFO", f"{said}\n{said.splitlines()[0]}")).cause == "unknown"


def test_sglangs_bar_shows_its_phase_where_its_logger_is_quiet():
    assert (
        explain("Capturing batches (bs=8 avail_mem=9.1 GB):  25%|## | 2/8 [00:01<00:03]\n").phase
        == "graph_capture"
    )
