"""Hangs on GPUs, where a rank can wait for its peers on any line."""

import pytest

from engine_supervisor.core import events as e
from engine_supervisor.core.events.nccl import NcclStatus
from engine_supervisor.core.stacks.compare import Frame, LockWait, RankStack
from tests.core.story import COLLECTIVE, OWN_CODE, WORKER, Story

COMPARISON = Frame("mask", "/model.py", 20, "if offset == 0:")
COPY = Frame("sample", "/model.py", 30, "return logits.cpu()")
LOCK = Frame("fetch", "/plugin.py", 5, "lock.acquire()")


def spinning(frame):
    return {"frames": (frame,), "state": "R", "spinning": True}


def asleep(frame):
    return {"frames": (frame,), "state": "S"}


IN_A_PYTHON_LOOP = {"frames": (OWN_CODE,), "state": "R"}


def stacks(ranks):
    return {
        n: RankStack(pid=WORKER + n, name=f"Worker_TP{n}", rank=n, **each) for n, each in enumerate(ranks)
    }


def hang(*ranks, reports=()):
    story = Story(ranks=len(ranks), unready_after=2, hang_timeout=4).serving()
    story.tell(e.Sampled(steps=[e.StepCount(WORKER + rank, 1, True) for rank in range(len(ranks))]))
    assert story.wait(6, stacks(ranks)).killed
    return story.tell(*reports).verdict()


@pytest.mark.parametrize(
    ("ranks", "culprit", "confidence"),
    [
        ([spinning(COMPARISON), asleep(LOCK)], 1, "likely"),
        ([spinning(COMPARISON), IN_A_PYTHON_LOOP], 1, "likely"),
        ([spinning(COMPARISON), spinning(COMPARISON), asleep(LOCK)], 2, "likely"),
        ([spinning(COPY), asleep(LOCK)], 1, "certain"),
        ([spinning(COPY), IN_A_PYTHON_LOOP], 1, "certain"),
        ([spinning(OWN_CODE), spinning(COPY), spinning(COPY)], 0, "likely"),
        ([spinning(COMPARISON), spinning(OWN_CODE)], None, "likely"),
        ([spinning(COMPARISON), spinning(COMPARISON)], None, "likely"),
        ([asleep(COLLECTIVE), spinning(OWN_CODE)], 1, "certain"),
    ],
)
def test_a_rank_that_spins_is_not_blamed_where_it_may_wait_for_another(ranks, culprit, confidence):
    verdict = hang(*ranks)
    assert (verdict.culprit and verdict.culprit.rank, verdict.confidence) == (culprit, confidence)
    assert ("ODD ONE OUT  Worker_TP" in verdict.stacks) == (culprit is not None)


def test_the_holder_of_a_lock_does_not_wait_for_its_waiter():
    waiter = asleep(Frame("acquire", "/filelock/api.py", 1)) | {"lock": LockWait("/x", WORKER, "Worker_TP0")}
    assert hang(spinning(OWN_CODE), waiter).culprit.rank == 0


def test_ranks_that_spin_at_one_place_name_nobody_but_show_the_place():
    verdict = hang(spinning(COMPARISON), spinning(COMPARISON))
    assert (verdict.culprit, verdict.error) == (None, "Waiting at: if offset == 0:")


@pytest.mark.parametrize(("counts", "culprit"), [([27, 27], 1), ([27, 90], None), ([27], None)])
def test_a_rank_that_nccl_counts_as_behind_must_stay_there(counts, culprit):
    reports = [NcclStatus(problems=[f"Rank 1 is at {count}"], behind=[WORKER + 1]) for count in counts]
    verdict = hang(spinning(COMPARISON), spinning(OWN_CODE), reports=reports)
    assert (verdict.culprit and verdict.culprit.rank) == culprit


def test_a_presumed_wait_is_not_stated_as_a_fact():
    said = [line.text for line in hang(spinning(COMPARISON), asleep(LOCK)).evidence]
    assert said[0] == "Spinning, as in a wait for the GPU: Worker_TP0."
    assert not [text for text in said if "did not finish" in text]


@pytest.mark.parametrize(
    ("ranks", "advice"),
    [
        ([spinning(COPY)], "a kernel that does not finish"),
        ([IN_A_PYTHON_LOOP | {"frames": (COPY,)}], "see what its stack waits on"),
        ([asleep(LOCK)], "see what its stack waits on"),
        ([spinning(COMPARISON), spinning(OWN_CODE)], "test the links"),
        ([spinning(COPY), asleep(LOCK)], "compare the ranks' stacks"),
    ],
)
def test_the_remedy_fits_what_is_waited_for(ranks, advice):
    assert advice in hang(*ranks).remedy


def test_ranks_that_compute_natively_in_start_up_keep_their_longer_time():
    story = Story(unready_after=2, stall_timeout=10)
    places, computing = stacks([spinning(OWN_CODE)] * 2), [WORKER, WORKER + 1]
    assert not story.wait(50, places, computing).killed
    assert story.wait(15, places, computing).killed
