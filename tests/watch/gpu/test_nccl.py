"""Teardown of real NCCL ranks: a plain torch script, and the built-in engine."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import blamed, free_port, request

pytestmark = pytest.mark.gpu

NCCL_RANK = (sys.executable, str(Path(__file__).with_name("nccl_rank.py")))
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
COMPILE_PATIENCE = 500


@pytest.fixture(scope="module")
def gpu_count():
    if not Path("/dev/nvidiactl").exists():
        return 0
    program = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", program], capture_output=True).stdout or 0)


@pytest.fixture(params=[1, 2])
def size(request, gpu_count):
    if not gpu_count:
        pytest.skip("needs a CUDA build of torch, and an NVIDIA GPU")
    return request.param


@pytest.fixture
def builtin(size, gpu_count, supervise, request):
    if gpu_count < size:
        pytest.skip("needs a GPU for each rank")
    model, port = request.getfixturevalue("tiny_model"), free_port()
    options = ["--model", model, "--tp", size, "--engine-port", port]
    return supervise(*options, env=LOOPBACK, patience=COMPILE_PATIENCE).ready(), model, port


def workers(run):
    return [process for process in run.status()["processes"] if process["role"] == "worker"]


def stepping(run):
    run.ready().wait(lambda: all(worker["steps"] for worker in workers(run)), "the first steps")
    return run


def captured_a_graph(run):
    return all("graph_capture" in [span["name"] for span in worker["phases"]] for worker in workers(run))


def assert_destroyed(run, size):
    teardown = run.stop()["teardown"]
    assert (teardown["released"], teardown["killed"]) == (list(range(size)), [])
    assert not [note for note in teardown["notes"] if "not back" in note]
    assert "destroy_process_group() was not called" not in run.output


def kill_the_last_rank(run, size):
    victim = run.find(f"Worker_TP{size - 1}")
    run.signal(victim["name"], signal.SIGKILL)
    verdict = run.finish(75)
    assert blamed(verdict) == ("killed", victim["name"])
    assert verdict["culprit"]["gpu"].startswith("GPU-")
    assert verdict["teardown"]["survivors"] == []
    assert not [note for note in verdict["teardown"]["notes"] if "not back" in note]
    return verdict


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_requested_stop_destroys_every_ranks_group(supervise, size, gpu_count, mode):
    run = stepping(supervise("--tp", size, "--", *NCCL_RANK, mode, env=LOOPBACK))
    assert captured_a_graph(run) == (mode == "graph")
    assert len({worker["gpu"] for worker in workers(run)} - {None}) == min(size, gpu_count)
    assert_destroyed(run, size)


@pytest.mark.parametrize("size", [2], indirect=True)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_survivor_of_a_killed_rank_aborts(supervise, size, mode):
    verdict = kill_the_last_rank(
        stepping(supervise("--tp", size, "--", *NCCL_RANK, mode, env=LOOPBACK)), size
    )
    assert verdict["teardown"]["released"] == [0]


def test_the_built_in_engine_captures_a_graph_serves_and_destroys_its_group(builtin, size):
    run, model, port = builtin
    assert captured_a_graph(run)
    body = {"model": model, "prompt": "Once", "max_tokens": 8, "temperature": 0}
    code, text = request(port, "/v1/completions", body)
    assert (code, json.loads(text)["usage"]["completion_tokens"]) == (200, 8)
    assert_destroyed(run, size)


def test_the_built_in_engine_leaves_nothing_after_a_killed_rank(builtin, size):
    kill_the_last_rank(builtin[0], size)
