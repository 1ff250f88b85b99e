"""Adds GPU utilisation and NCCL's RAS report to the finding for a hang, and a culprit if it has none."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..documents.verdict import Culprit, Evidence, Finding
from ..events.nccl import NcclStatus
from .health import Gpu

# A kernel that waits in a collective spins, and so shows as busy.
_BUSY = 95
_FEWEST_SAMPLES = 3


def with_ras(finding: Finding, reports: Iterable[Sequence[NcclStatus]], ranks: Sequence[Culprit]) -> Finding:
    """`reports` has each node's last two, or its only one. Every node's RAS describes the whole job."""
    latest = next((each for each in reports if each[-1].problems), None)
    if latest is None:
        return finding
    *earlier, status = latest
    lines = [Evidence("nccl", f"NCCL's RAS reports: {problem}.") for problem in status.problems]
    # A replica that serves on has a rank behind at any moment, but not twice with the same counts.
    steady = finding.cause == "stall" or any(each.problems == status.problems for each in earlier)
    pids = status.silent or (status.behind if steady else [])
    named = [rank for rank in ranks if [rank.pid] == pids]
    return _add(finding, lines, named[0] if len(named) == 1 else None)


def with_load(finding: Finding, placed: Sequence[tuple[Gpu, Culprit | None]]) -> Finding:
    """`placed` has the engine's GPUs, each with the rank on it."""
    gpus = list({gpu.identity.uuid: gpu for gpu, _ in placed if gpu.load}.values())
    if not gpus:
        return finding
    lines = [Evidence(gpus[0].source, f"Utilisation in the last seconds: {'; '.join(map(_load, gpus))}.")]
    idle = _idle_among_waiters(placed) if len(gpus) == len(placed) else None
    if idle and finding.culprit is None:
        text = f"Only {idle[0].label} was idle: its rank may not have queued the work that others wait for."
        lines.append(Evidence(idle[0].source, text))
    return _add(finding, lines, idle[1] if idle else None)


def _add(finding: Finding, lines: list[Evidence], culprit: Culprit | None) -> Finding:
    if culprit and finding.culprit is None:
        finding = replace(finding, culprit=culprit, confidence="likely")
    return replace(finding, evidence=[*finding.evidence, *lines])


def _load(gpu: Gpu) -> str:
    assert gpu.load
    low, high = min(gpu.load.utilisation), max(gpu.load.utilisation)
    power = "" if gpu.load.watts is None else f" at {gpu.load.watts} W"
    return f"{gpu.label} {low if low == high else f'{low} to {high}'}%{power}"


def _idle_among_waiters(placed: Sequence[tuple[Gpu, Culprit | None]]) -> tuple[Gpu, Culprit] | None:
    """A stuck GPU looks just like a waiter, so only an idle one stands out, and only within its replica."""
    replicas: dict[int, list[tuple[Gpu, Culprit]]] = {}
    for gpu, rank in placed:
        if rank and rank.rank is not None:
            replicas.setdefault(rank.dp_rank or 0, []).append((gpu, rank))
    found = []
    for members in replicas.values():
        rest = [(gpu, rank) for gpu, rank in members if min(_samples(gpu), default=0) < _BUSY]
        if len(members) > 1 and len(rest) == 1 and set(_samples(rest[0][0])) == {0}:
            found += rest
    return found[0] if len(found) == 1 else None


def _samples(gpu: Gpu) -> tuple[int, ...]:
    """Empty where there are too few, or where they may show another tenant's work."""
    shared = gpu.memory and any(holder.ours is False for holder in gpu.memory.holders)
    return (
        gpu.load.utilisation
        if gpu.load and len(gpu.load.utilisation) >= _FEWEST_SAMPLES and not shared
        else ()
    )
