"""Whose fault an Xid is, on a GPU that another program uses too."""

import contextlib
import os

import pytest

from engine_supervisor.core.documents.verdict import Finding
from engine_supervisor.core.events.gpu import GpuXid

from .fake_nvml import GIB
from .watching import RANKS, asynchronous, until, watching

OURS, THEIRS = RANKS[0].pid, os.getpid()
NAMELESS = (13, "Graphics SM Warp Exception on (GPC 1, TPC 2, SM 0): Misaligned Address")


def of(pid, xid=43, name="python"):
    return xid, f"pid={pid}, name={name}, channel 0x00000008"


@contextlib.asynccontextmanager
async def shared(nvml, kernel):
    nvml.hold(0, {THEIRS: GIB})
    async with watching(nvml) as seen:
        seen.pids.add(OURS)
        nvml.hold(0, {OURS: GIB, THEIRS: GIB})
        await seen.watch.snapshot()
        yield (
            seen,
            lambda xid, text: kernel.send(f"4,1,1,-;NVRM: Xid (PCI:0000:10:00): {xid}, {text}\n".encode()),
        )


def cited(seen):
    finding = seen.evidence.enrich(Finding(cause="killed", confidence="certain", culprit=RANKS[0]), RANKS)
    return [line.text.rpartition("says: ")[2] for line in finding.evidence]


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        ([NAMELESS, of(THEIRS)], []),
        ([of(THEIRS), NAMELESS], []),
        ([NAMELESS, of(OURS)], [0, 1]),
        ([of(THEIRS, 31), of(OURS, 31)], [1]),
        ([of(OURS, 31), of(THEIRS, 31)], [0]),
        ([of(THEIRS + 1)], [0]),
        ([of(THEIRS, name="nvidia-cuda-mps")], [0]),
        ([of(THEIRS, 109)], [0]),
    ],
    ids=["theirs", "theirs-first", "ours", "then-ours", "then-theirs", "unlisted", "mps", "of-the-gpu"],
)
@asynchronous
async def test_another_programs_own_fault_is_no_evidence(nvml, kernel, lines, kept):
    async with shared(nvml, kernel) as (seen, say):
        for line in lines:
            say(*line)
        await seen.watch.snapshot()
        assert cited(seen) == [lines[index][1] for index in kept]


@asynchronous
async def test_their_nameless_report_does_not_hold_back_ours(nvml, kernel):
    async with shared(nvml, kernel) as (seen, say):
        for line in (NAMELESS, of(THEIRS), NAMELESS):
            say(*line)
        await seen.watch.snapshot()
        assert [event.xid for event in seen.of(GpuXid)] == [13, 43, 13]


@asynchronous
async def test_nvmls_report_of_that_fault_is_none_either(nvml, kernel):
    async with shared(nvml, kernel) as (seen, say):
        nvml.xid(0, 31)
        await until(lambda: seen.of(GpuXid))
        assert len(cited(seen)) == 1
        say(*of(THEIRS, 31))
        await seen.watch.snapshot()
        assert cited(seen) == []
