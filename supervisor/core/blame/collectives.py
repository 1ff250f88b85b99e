"""Compares the collectives in which ranks timed out, which can show the one that took another path."""

import re
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from ..documents.verdict import Culprit, Evidence, Finding
from ..output.run import Run

_TIMEOUT = re.compile(
    r"\[Rank (?P<member>\d{1,5})\] Watchdog caught collective operation timeout: "
    r"WorkNCCL\(SeqNum=(?P<number>\d{1,20}), OpType=(?P<operation>\w{1,40}), NumelIn=(?P<size>\d{1,20}),"
)
# Every rank must call these with one size. A send differs from rank to rank.
_SYMMETRIC = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
# Every rank must call these too, but each may bring another size.
_UNEVEN = ("ALLGATHER", "REDUCE_SCATTER", "ALLTOALL", "ALLTOALL_BASE", "GATHER", "SCATTER")
_FEWEST_TO_OUTVOTE = 2


class _Wait(NamedTuple):
    process: Culprit
    # Its rank within the group, and how many collectives that group has begun.
    member: str
    number: str
    operation: str
    size: str

    @property
    def call(self) -> str:
        return f"{self.operation} of {self.size} elements" if self.operation in _SYMMETRIC else self.operation


def behind_timeouts(found: Finding, run: Run) -> Finding | None:
    """Names a rank only if all the others agree. The lines do not say their group, so it is never certain."""
    waits = _waits(run) if found.cause == "hang" else []
    one_group = len({wait.member for wait in waits}) == len(waits) and len({w.number for w in waits}) == 1
    if not one_group or any(wait.operation not in (*_SYMMETRIC, *_UNEVEN) for wait in waits):
        return None
    usual, agreeing = Counter(wait.call for wait in waits).most_common(1)[0]
    if agreeing < _FEWEST_TO_OUTVOTE or agreeing != len(waits) - 1:
        return None
    odd = next(wait for wait in waits if wait.call != usual)
    note = f"In collective {odd.number}, it called {odd.call}; {agreeing} other ranks called {usual}."
    return replace(
        found,
        cause="ranks-out-of-step",
        confidence="likely",
        culprit=odd.process,
        evidence=[Evidence("output", note)],
    )


def _waits(run: Run) -> list[_Wait]:
    """The first of each rank."""
    waits: dict[int, _Wait] = {}
    for sighting in sorted(run.sightings.values(), key=lambda seen: seen.order):
        process, timeout = sighting.event.process, _TIMEOUT.search(sighting.event.error)
        if timeout and process and process.rank is not None and not sighting.outlived:
            waits.setdefault(process.rank, _Wait(process, *timeout.groups()))
    return list(waits.values())
