"""What the timeouts and the warnings of NCCL show, such as the rank that took another path."""

import pytest

from . import vllm_log as v
from .writing import explain, traceback

USUAL = ("ALLREDUCE", 4096)
ODD = ("BROADCAST", 1)


def timeout(rank, call, number=90, member=None):
    operation, size = call
    return (
        f"[rank{rank}]:[E304 10:11:12.000000001 ProcessGroupNCCL.cpp:7] "
        f"[Rank {rank if member is None else member}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={number}, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
        "ran for 600001 milliseconds before timing out.\n"
    )


def timeouts(*calls):
    return "".join(timeout(rank, call) for rank, call in enumerate(calls))


@pytest.mark.parametrize("odd", [ODD, ("ALLREDUCE", 8), ("ALLGATHER", 4096)])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_one_rank_that_called_something_else_is_named(odd, rank):
    verdict = explain(timeouts(*(odd if other == rank else USUAL for other in range(4))))
    assert (verdict.cause, verdict.confidence, verdict.culprit.rank) == ("ranks-out-of-step", "likely", rank)
    assert "3 other ranks called ALLREDUCE of 4096 elements" in verdict.evidence[0].text


UNTELLING = {
    "all-agree": timeouts(USUAL, USUAL, USUAL),
    "one-against-one": timeouts(USUAL, ODD),
    "two-against-two": timeouts(USUAL, USUAL, ODD, ODD),
    "sizes-that-may-differ": timeouts(("ALLTOALL_BASE", 7), ("ALLTOALL_BASE", 7), ("ALLTOALL_BASE", 9)),
    "a-send": timeouts(USUAL, USUAL, ("SEND", 1)),
    "another-collective": timeouts(USUAL, USUAL) + timeout(2, ODD, number=7),
    "another-group": timeouts(USUAL, USUAL) + timeout(2, ODD, member=0),
}


@pytest.mark.parametrize("log", UNTELLING.values(), ids=UNTELLING)
def test_otherwise_no_rank_is_blamed(log):
    verdict = explain(log)
    assert (verdict.cause, verdict.culprit) == ("hang", None)


@pytest.mark.parametrize("number", [1, 12])
def test_a_first_collective_that_times_out_points_at_the_links(number):
    terse = f"[rank1]:[E304 10:11:12.1 ProcessGroupNCCL.cpp:7] Timeout at NCCL work: {number}, last one: 0.\n"
    for log in (timeout(0, USUAL, number), terse):
        verdict = explain(log)
        assert (verdict.cause, "NCCL_P2P_DISABLE" in verdict.remedy) == ("hang", number == 1)


def warned(text):
    return f"n1:7:9 [0] misc/ibvwrap.cc:20 NCCL WARN {text}\nn1:7:9 [0] NCCL INFO transport/net.cc:30 -> 2\n"


@pytest.mark.parametrize(
    ("text", "advice", "is_final"),
    [
        ("Call to ibv_modify_qp failed with error Invalid argument", "NCCL_IB_GID_INDEX", True),
        ("Call to ibv_create_cq failed with error Cannot allocate memory", "ulimit -l", True),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ulimit -l", False),
    ],
)
def test_a_connection_that_nccl_could_not_set_up_gets_its_own_remedy(text, advice, is_final):
    error = "RuntimeError: NCCL error: unhandled system error"
    for log in (
        warned(text) + traceback(error, "job.py:<module>"),
        traceback(f"{error}\nLast error:\n{text}", "job.py:<module>"),
    ):
        verdict = explain(log)
        assert (verdict.cause, advice in verdict.remedy) == ("nccl-error", True)
    assert explain(warned(text)).cause == ("nccl-error" if is_final else "unknown")
    assert explain(v.LOADED + warned(text) + v.SERVING).cause == "no-failure"


def test_any_other_warning_is_quoted_where_the_cause_is_unknown():
    verdict = explain(warned("Accept failed Resource temporarily unavailable"))
    assert verdict.cause == "unknown"
    assert "NCCL warned: Accept failed" in verdict.evidence[-1].text
