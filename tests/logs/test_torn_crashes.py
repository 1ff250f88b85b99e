"""Ranks that abort at once print their stacks into one another's lines. The logs are model-written."""

import random

import pytest

from . import vllm_log as v
from .short_logs import SCHEDULER, SGLANG_UP, crash, scheduler_fails
from .writing import explain

UNCAUGHT = ["terminate called after throwing an instance of '", "Odd", "'\n", "  what():  ", v.ILLEGAL, "\n"]


def writes_of_an_abort():
    """The pieces in which faulthandler writes."""
    writes = ["Fatal Python error: ", "Aborted", "\n\n"]
    writes += ["Current thread 0x", "00007f", " (most recent call first):\n"]
    for path, function in (place.split(":") for place in SCHEDULER):
        writes += ["  File ", '"', f"/opt/lib/{path}", '"', ", line ", "71", " in ", function, "\n"]
    return writes


def interleaved(writes, ranks, seed):
    turns = [rank for rank in range(ranks) for _ in writes]
    random.Random(seed).shuffle(turns)
    left = [iter(writes) for _ in range(ranks)]
    return "".join(next(left[rank]) for rank in turns)


@pytest.mark.parametrize(
    ("before", "lead", "cause"),
    [("", UNCAUGHT, "cuda-illegal-access"), (scheduler_fails(v.OOM), [], "gpu-oom")],
    ids=["in-the-abort", "before-it"],
)
def test_the_cause_outlasts_the_torn_stacks(before, lead, cause):
    logs = (SGLANG_UP + before + interleaved(lead + writes_of_an_abort(), 4, seed) for seed in range(100))
    assert {explain(log).cause for log in logs} == {cause}


@pytest.mark.parametrize("words", ["Aborted", "init_fs_encoding: no codec"])
def test_the_shells_word_still_ends_a_run_after_a_whole_stack(words):
    again = "python: error while loading shared libraries: liba.so: cannot open shared object file\n"
    assert explain(f"{SGLANG_UP}{crash(words, *SCHEDULER)}Aborted\n{again}").cause == "missing-shared-library"


def test_the_headline_holds_one_ranks_words():
    torn = "Fatal Python error: Fatal Python error: AbortedAborted\n"
    assert explain(SGLANG_UP + torn).error == "Fatal Python error: Aborted"
