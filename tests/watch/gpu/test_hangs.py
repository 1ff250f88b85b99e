"""Utilisation, and a scripted RAS socket, as evidence in the hangs of a real run."""

import os
import socket

import pytest

from engine_probes.nccl_ras import ras_report
from engine_supervisor.core.gpus.ras import status_from
from tests.harness import STAND_IN, blamed, evidence, free_port

HEAD = """OK
NCCL version 2.30.7 compiled with CUDA 13.0

Communicators... (2.002s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    0         1         1         2         2         2   RUNNING  MISMATCH

Errors
======

"""
BEHIND = f"""{HEAD}Warnings
========

#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  Rank 0 has launched up to operation 12 -- GPU 0 managed by process PID0 on node 127.0.0.1
  Rank 1 has launched up to operation 9 -- GPU 1 managed by process PID1 on node 127.0.0.1

"""
SILENT = f"""{HEAD}INCOMPLETE
  Missing communicator data from 1 job process
  Process PID1 on node 127.0.0.1 managing GPU 1

#0-0 (27a079b828ff1a75) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 1 -- GPU 1 managed by process PID1 on node 127.0.0.1

Warnings
========

TIMEOUT
  Encountered 1 communication timeout while gathering communicator data

"""
# Every rank waits in what looks like a collective, so their stacks name nobody.
WAIT = """
open(f'{FOLDER}/pid{os.environ["RANK"]}', 'w').write(str(os.getpid()))
code = 'def all_reduce(): signal.pause()\\nall_reduce()'
exec(compile(code, '/torch/distributed/distributed_c10d.py', 'exec'))
"""
SERVE_RAS = """
import socket
def serve(listener):
    while True:
        with listener.accept()[0] as client:
            assert client.recv(99) == b'TIMEOUT 2\\nSTATUS\\n'
            report = %r
            for rank in '01':
                report = report.replace('PID' + rank, open(f'{FOLDER}/pid{rank}').read())
            client.sendall(report.encode())
threading.Thread(target=serve, args=(socket.create_server(('127.0.0.1', %d)),), daemon=True).start()
"""


def hang(supervise, nvml, point, report=None):
    port = free_port()
    ras = SERVE_RAS % (report, port) if report else ""
    patience = ("--stall-timeout", 6, "--hang-timeout", 6, "--unready-after", 2)
    env = nvml.env | {"NCCL_RAS_ADDR": f"127.0.0.1:{port}"}
    faults = {f"0.{point}": ras + WAIT, f"1.{point}": WAIT}
    return supervise(*patience, "--tp", 2, "--", *STAND_IN, env=env, faults=faults).finish(75)


def test_the_one_idle_gpu_is_the_likely_culprit(supervise, nvml):
    nvml.set(0, utilisation=100, milliwatts=118_000)
    nvml.set(1, utilisation=0, milliwatts=71_000)
    verdict = hang(supervise, nvml, "step")
    assert (*blamed(verdict), verdict["confidence"]) == ("hang", "Worker_TP1", "likely")
    assert "GPU 0 100% at 118 W; GPU 1 0% at 71 W" in evidence(verdict)


@pytest.mark.parametrize(
    ("point", "report", "expected"),
    [
        ("load", BEHIND, ("stall", "Worker_TP1")),
        ("step", BEHIND, ("hang", "Worker_TP1")),
        ("step", SILENT, ("hang", "Worker_TP1")),
    ],
    ids=["behind-in-start-up", "behind-while-serving", "silent"],
)
def test_ras_names_a_rank_that_is_silent_or_behind(supervise, nvml, point, report, expected):
    verdict = hang(supervise, nvml, point, report)
    assert (blamed(verdict), verdict["confidence"]) == (expected, "likely")
    assert "NCCL's RAS reports: " in evidence(verdict)


def test_a_listener_that_is_not_the_engines_is_never_asked():
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        stranger.setblocking(False)
        env = {"NCCL_RAS_ADDR": f"127.0.0.1:{stranger.getsockname()[1]}"}
        assert ras_report(env, {os.getppid()}) == ""
        with pytest.raises(BlockingIOError):
            stranger.accept()


@pytest.mark.parametrize("report", ["", "OK\n", "HTTP/1.1 400 Bad Request\n\nErrors", HEAD])
def test_a_report_that_is_clean_or_cut_short_says_nothing(report):
    assert status_from(report).problems == []


def test_several_ranks_that_are_behind_together_name_nobody():
    counts = "  3 ranks have not launched any operations\n"
    report = BEHIND.replace("PID0", "5").replace("PID1", "6")
    assert status_from(report).behind == [6]
    assert status_from(report.replace("  Rank 1 has", f"{counts}  Rank 1 has")).behind == []
