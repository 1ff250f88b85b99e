"""Folds GPU events, in bounded memory, into the GPUs' status and what they add to a verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..documents.status import GpuStatus
from ..documents.verdict import Culprit, Evidence, Finding
from ..events.base import Retention
from ..events.gpu import (
    GpuCondition,
    GpuEvent,
    GpuHolders,
    GpuLoad,
    GpuMemoryGrew,
    GpuSample,
    GpusFound,
    GpuUnobserved,
    GpuUsed,
    GpuXid,
    SwitchFault,
)
from ..events.nccl import NcclStatus
from .faults import REBOOT, Severity, action_for, meaning_of
from .hangs import with_load, with_ras
from .health import Fault, Gpu, foremost
from .placement import Tie, ties
from .wording import fault_line, holder_name, memory_line

_MEMORY_CAUSES = {"gpu-oom", "gpu-memory-in-use", "memory-profiling-race", "kv-cache-too-small"}
_HANGS = {"hang", "stall"}
# How a broken link or a stuck GPU shows in the engine.
_SYMPTOMS = {*_HANGS, "nccl-error"}
_CRASH_SIGNALS = ("SIGABRT", "SIGSEGV", "SIGBUS")
# An older fault that was not fatal is taken to have nothing to do with the failure.
_RECENT = 900.0
# A program that is hit by a reset or a contained error fails at its next call, unless it hangs.
_JUST_NOW = 60.0
_MAX_USERS = 64
_MAX_LINES = 4
_SOURCES = {"nvidia": "nvml", "amd": "amdsmi"}


class _Ours(NamedTuple):
    node: int
    gpu: Gpu
    tie: Tie

    def faults(self, *severities: Severity) -> list[Fault]:
        return self.gpu.faults_in(self.tie.slot.instance, *severities)


class GpuEvidence:
    def __init__(self) -> None:
        self.last_growth = 0.0
        self._nodes: dict[int, GpusFound] = {}
        self._gpus: dict[tuple[int, str], Gpu] = {}
        self._blind: dict[int, str] = {}
        # The latest of each severity, on each node.
        self._switch_faults: dict[tuple[int, Severity], SwitchFault] = {}
        self._nccl: dict[int, list[NcclStatus]] = {}
        self._any_fatal = False
        self._latest = 0.0

    def apply(self, event: GpuEvent) -> None:
        if event.retention is not Retention.NONE:
            self._latest = max(self._latest, event.t)
        if isinstance(event, GpusFound):
            self._add_node(event)
        elif isinstance(event, NcclStatus):
            self._nccl[event.node] = [*self._nccl.get(event.node, [])[-1:], event]
        elif isinstance(event, SwitchFault):
            self._switch_faults[event.node, meaning_of(event).severity] = event
        elif event.uuid is None:
            self._lose_sight(event)
        elif gpu := self._gpus.get((event.node, event.uuid)):
            self._apply_to(gpu, event)

    def _add_node(self, found: GpusFound) -> None:
        self._nodes[found.node] = found
        self._blind.pop(found.node, None)
        for identity in found.gpus:
            gpu = self._gpus.setdefault((found.node, identity.uuid), Gpu(identity, _SOURCES[found.vendor]))
            if identity.uuid in found.unwatched:
                gpu.sample, gpu.unobserved = None, "it is not the engine's, so it is not watched"

    def _lose_sight(self, event: GpuEvent) -> None:
        assert isinstance(event, GpuUnobserved)
        self._blind[event.node] = event.reason
        for (node, _), gpu in self._gpus.items():
            if node == event.node:
                self._apply_to(gpu, event)

    def _apply_to(self, gpu: Gpu, event: GpuEvent) -> None:
        match event:
            case GpuSample():
                gpu.sample, gpu.unobserved = event, None
            case GpuUnobserved():
                gpu.sample, gpu.unobserved = None, event.reason
            case GpuXid(foreign=True):
                gpu.disown(event)
            case GpuXid() | GpuCondition():
                self._any_fatal |= gpu.add(event).meaning.severity == "fatal"
            case GpuUsed():
                gpu.users = [*gpu.users[1 - _MAX_USERS :], event.pid]
            case GpuMemoryGrew():
                self.last_growth, gpu.grew = max(self.last_growth, event.t), True
            case GpuHolders():
                gpu.memory = event
            case GpuLoad():
                gpu.load = event

    def statuses(self) -> list[GpuStatus]:
        """Every GPU that the driver shows, ours or not."""
        return [gpu.status(node) for (node, _), gpu in self._gpus.items()]

    def warnings(self) -> list[str]:
        return [f"GPUs on node {node} are not being watched: {why}." for node, why in self._blind.items()]

    def driver_version(self) -> str | None:
        return next((found.driver for found in self._nodes.values() if found.driver), None)

    def fatal(self, ranks: Sequence[Culprit]) -> Finding | None:
        """The first fatal fault on a GPU of ours."""
        if not self._any_fatal:
            return None
        struck = []
        for each in self._ours(ranks):
            faults = each.faults("fatal")
            # The engine may have no use for a GPU that was already broken, or that merely happens to be
            # in the machine. If it has, it fails by itself.
            incidental = not self._nodes[each.node].chosen and not each.gpu.grew
            if faults and (each.tie.used or not (incidental or any(f.before_launch for f in faults))):
                struck.append(((each.tie.confidence != "certain", min(f.event.t for f in faults)), each))
        if not struck:
            return None
        first = min(struck, key=lambda pair: pair[0])[1]
        return self._finding(first, first.faults("fatal"))

    def enrich(self, finding: Finding, ranks: Sequence[Culprit]) -> Finding:
        """Adds what the GPUs showed, and blames a symptom on the fault that explains it."""
        finding = self._enrich(finding, ranks)
        if any(found.vendor == "amd" and found.visible for found in self._nodes.values()):
            return replace(finding, facts=finding.facts | {"vendor": "amd"})
        return finding

    def _enrich(self, finding: Finding, ranks: Sequence[Culprit]) -> Finding:
        if "gpu_uuid" in finding.facts or any(line.source == "preflight" for line in finding.evidence):
            return finding
        if finding.culprit and not any(_same_process(finding.culprit, rank) for rank in ranks):
            ranks = [*ranks, finding.culprit]
        ours = self._ours(ranks)
        if explained := self._broken_gpu(finding, ours) or self._disruption(finding, ours):
            return explained
        if finding.cause in _HANGS:
            finding = with_ras(finding, self._nccl.values(), ranks)
            finding = with_load(finding, [(each.gpu, each.tie.rank) for each in ours])
        return self._with_switch_faults(self._with_gpu_details(finding, ours), ours)

    def _with_gpu_details(self, finding: Finding, ours: list[_Ours]) -> Finding:
        """The culprit's GPU, recent faults, and who held the memory."""
        culprit, own = finding.culprit, _own(finding, ours)
        facts, evidence = dict(finding.facts), list(finding.evidence)
        if culprit and len(own) == 1:
            culprit = replace(culprit, gpu=own[0].gpu.identity.uuid)
            facts["gpu_index"] = str(own[0].gpu.identity.index)
        evidence += _unique([line for each in own + ours for line in self._fault_lines(each)])
        if finding.cause in _MEMORY_CAUSES:
            gpus = [each.gpu for each in own or ours] or self._visible()
            full = sorted(((g, g.memory) for g in gpus if g.memory), key=lambda each: each[1].free or 0)
            evidence += _unique(
                [Evidence(gpu.source, memory_line(gpu.label, memory)) for gpu, memory in full]
            )
            if strangers := [
                holder for _, memory in full for holder in memory.holders if holder.ours is False
            ]:
                facts.setdefault("holder", holder_name(strangers[0]))
        return replace(finding, culprit=culprit, evidence=list(dict.fromkeys(evidence)), facts=facts)

    def _broken_gpu(self, symptom: Finding, ours: list[_Ours]) -> Finding | None:
        if symptom.cause not in _SYMPTOMS and not _is_vague_gpu_error(symptom):
            return None
        # A link also goes down when the GPU at its other end is reset, which is nothing to an engine on one.
        uses_links = len({each.gpu.identity.uuid for each in ours}) > 1
        for each in ours:
            faults, doubt = each.faults("fatal"), "The GPU was not seen in use"
            if not faults and symptom.cause in _SYMPTOMS:
                suspects = self._recent(each.faults("suspect"))
                suspects = [fault for fault in suspects if uses_links or not fault.meaning.on_a_link]
                faults, doubt = [fault for fault in suspects if not fault.before_launch], "Not always fatal"
            if faults:
                link = Evidence(
                    each.gpu.source, f"{doubt}, but the engine then failed with `{symptom.cause}`."
                )
                return _explaining(symptom, self._finding(each, faults), link)
        return None

    def _disruption(self, symptom: Finding, ours: list[_Ours]) -> Finding | None:
        """A contained memory error or a reset: the engine must restart, and the GPU is sound."""
        reported = symptom.cause == "gpu-ecc"
        crashed = symptom.culprit is not None and symptom.culprit.signal in _CRASH_SIGNALS
        if not (reported or crashed or symptom.cause in _SYMPTOMS or _is_vague_gpu_error(symptom)):
            return None
        for each in (reported and _own(symptom, ours)) or ours:
            faults = self._recent(
                each.faults("disrupting"), _RECENT if symptom.cause in _HANGS else _JUST_NOW
            )
            faults = [fault for fault in faults if not reported or fault.meaning.cause == "gpu-ecc-contained"]
            if not faults or each.faults("fatal") or each.gpu.has_condition("recovery-action"):
                continue
            finding = self._finding(each, faults)
            if finding.cause == "gpu-ecc-contained" and each.gpu.has_condition("ecc-repeated"):
                finding = replace(finding, cause="gpu-ecc")
            if reported:
                finding = replace(finding, culprit=finding.culprit if each.tie.rank else symptom.culprit)
                return replace(_explaining(symptom, finding), confidence=symptom.confidence)
            link = Evidence(each.gpu.source, f"The engine then failed with `{symptom.cause}`.")
            return _explaining(symptom, finding, link)
        return None

    def _with_switch_faults(self, finding: Finding, ours: list[_Ours]) -> Finding:
        for (node, severity), event in self._switch_faults.items():
            gpus = {each.gpu.identity.uuid for each in ours if each.node == node}
            # An engine on one GPU sends nothing through a switch.
            if len(gpus) < 2 or self._latest - event.t > _RECENT:
                continue
            meaning, line = meaning_of(event), Evidence("kernel", fault_line("NVSwitch", event))
            if severity == "suspect" and finding.cause in _SYMPTOMS:
                switch = Finding(
                    cause=meaning.cause,
                    confidence="likely",
                    culprit=Culprit(name="The engine", node=node),
                    what=f"was hit by {meaning.words}",
                    evidence=[line, Evidence("kernel", f"Action needed: {meaning.action}.")],
                    facts={"fault": meaning.words, "action": meaning.action},
                )
                return _explaining(finding, switch)
            finding = replace(finding, evidence=list(dict.fromkeys([*finding.evidence, line])))
        return finding

    def _finding(self, ours: _Ours, faults: list[Fault]) -> Finding:
        node, gpu, tie = ours
        first, uuid = foremost(faults), gpu.identity.uuid
        evidence = _unique([gpu.evidence(first), *self._fault_lines(ours)])
        facts = {"gpu_index": str(gpu.identity.index), "gpu_uuid": uuid, "fault": first.meaning.words}
        if first.meaning.severity != "disrupting":
            reboot = any(fault.meaning.action == REBOOT for fault in faults)
            facts["action"] = REBOOT if reboot else action_for(first.meaning, self._nodes[node].vendor)
            evidence.append(Evidence(gpu.source, f"{gpu.label} is {uuid}. Action needed: {facts['action']}."))
        if tie.basis:
            evidence.append(Evidence(gpu.source, tie.basis))
        if isinstance(first.event, GpuXid):
            facts["xid"] = str(first.event.xid)
        return Finding(
            cause=first.meaning.cause,
            confidence=tie.confidence,
            culprit=replace(tie.rank or Culprit(node=node), gpu=uuid),
            what=f"was hit by a GPU fault: {first.meaning.words}",
            evidence=evidence,
            facts=facts,
        )

    def _fault_lines(self, ours: _Ours) -> list[Evidence]:
        lesser = ours.faults("suspect", "disrupting", "application", "wear")
        lesser += [fault for fault in ours.faults("notice") if isinstance(fault.event, GpuXid)]
        return [ours.gpu.evidence(fault) for fault in ours.faults("fatal") + self._recent(lesser)]

    def _recent(self, faults: list[Fault], within: float = _RECENT) -> list[Fault]:
        return [fault for fault in faults if self._latest - fault.event.t <= within]

    def _ours(self, ranks: Sequence[Culprit]) -> list[_Ours]:
        ours = []
        for node, found in self._nodes.items():
            users = {uuid: gpu.users for (at, uuid), gpu in self._gpus.items() if at == node and gpu.users}
            for tie in ties(found, users, [rank for rank in ranks if (rank.node or 0) == node]):
                ours.append(_Ours(node, self._gpus[node, tie.slot.uuid], tie))
        return ours

    def _visible(self) -> list[Gpu]:
        return [self._gpus[node, slot.uuid] for node, found in self._nodes.items() for slot in found.visible]


def _explaining(symptom: Finding, fault: Finding, *link: Evidence) -> Finding:
    return replace(
        fault,
        confidence="likely",
        phase=symptom.phase,
        error=symptom.error,
        where=symptom.where,
        traceback=symptom.traceback,
        evidence=[*fault.evidence, *link, *symptom.evidence],
    )


def _is_vague_gpu_error(finding: Finding) -> bool:
    names_the_runtime = any(name in (finding.error or "") for name in ("CUDA", "HIP"))
    return finding.cause == "cuda-error" or (finding.cause == "exception" and names_the_runtime)


def _own(finding: Finding, ours: list[_Ours]) -> list[_Ours]:
    culprit = finding.culprit
    return [each for each in ours if culprit and each.tie.rank and _same_process(culprit, each.tie.rank)]


def _same_process(one: Culprit, other: Culprit) -> bool:
    if (one.node or 0) != (other.node or 0):
        return False
    if one.pid is not None and other.pid is not None:
        return one.pid == other.pid
    return one == other or (one.rank is not None and (one.rank, one.dp_rank) == (other.rank, other.dp_rank))


def _unique(lines: list[Evidence]) -> list[Evidence]:
    return list(dict.fromkeys(lines))[:_MAX_LINES]
