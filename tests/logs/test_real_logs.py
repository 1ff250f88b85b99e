"""Whole logs of vLLM 0.32 on two CPU ranks, with faults that we caused. Only paths were changed."""

import gzip
from pathlib import Path

import pytest

from .test_shapes import SHAPES
from .writing import explain, gist

FOLDER = Path(__file__).parent / "real"
EXPECTED = {
    "disk-full": ("disk-full", "certain", "download", 0),
    "kv-cache": ("kv-cache-too-small", "certain", "profile", None),
    "no-interface": ("network-interface", "certain", "distributed_init", 0),
    "repeated-tracebacks": ("exception", "likely", "load", 1),
    "silent-stall": ("unknown", "unknown", "load", None),
    "stopped": ("no-failure", "likely", None, None),
    "truncated-weights": ("corrupt-weights", "certain", "load", 0),
    "worker-killed": ("unknown", "unknown", "serving", 1),
}


def text_of(name):
    return gzip.decompress((FOLDER / f"{name}.log.gz").read_bytes()).decode()


@pytest.mark.parametrize("name", EXPECTED)
def test_verdict(name):
    verdict = explain((FOLDER / f"{name}.log.gz").read_bytes())
    rank = verdict.culprit and verdict.culprit.rank
    assert (verdict.cause, verdict.confidence, verdict.phase, rank) == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_verdict_in_other_shapes(name):
    log = text_of(name)
    for shape in ("kubectl", "compose-in-journal", "docker-json", "lost-indentation", "utf-16"):
        assert gist(explain(SHAPES[shape](log))) == gist(explain(log)), shape


@pytest.mark.parametrize("name", EXPECTED)
def test_no_head_or_tail_is_certain_of_another_cause(name):
    lines = text_of(name).splitlines(keepends=True)
    for cut in range(5, len(lines) - 5, 20):
        for part in (lines[:cut], lines[cut:]):
            verdict = explain("".join(part))
            assert verdict.confidence != "certain" or verdict.cause == EXPECTED[name][0], cut


def test_sixteen_repeats_are_one_line():
    verdict = explain(text_of("repeated-tracebacks"))
    assert verdict.error == "ValueError: the real error"
    assert [evidence.text for evidence in verdict.evidence] == [
        "Printed 16 times: RuntimeError: cannot schedule new futures after shutdown"
    ]


def test_restarts_in_one_file():
    log = text_of("disk-full") + text_of("worker-killed") + text_of("no-interface") + text_of("stopped")
    assert gist(explain(log)) == gist(explain(text_of("no-interface")))
