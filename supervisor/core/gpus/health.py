"""Holds what is known of one GPU: its latest readings, and a bounded list of its faults."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ..documents.status import GpuHealth, GpuStatus
from ..documents.verdict import Evidence
from ..events.gpu import GpuCondition, GpuHolders, GpuIdentity, GpuLoad, GpuSample, GpuXid
from .faults import RECOVERY_XID, Meaning, Severity, meaning_of
from .kernel_lines import program_in
from .wording import fault_line

_MAX_FAULTS = 32
# NVML and the kernel report one Xid within this time of each other.
_SAME_XID = 60.0
# One fault of a program brings several reports within this time, and only one of them names the program.
SAME_FAULT = 0.3


@dataclass(frozen=True)
class Fault:
    event: GpuXid | GpuCondition
    meaning: Meaning

    @property
    def before_launch(self) -> bool:
        return isinstance(self.event, GpuCondition) and self.event.before_launch

    def may_be_part_of(self, foreign: GpuXid | None) -> bool:
        event = self.event
        if not foreign or not isinstance(event, GpuXid) or self.meaning.severity != "application":
            return False
        return program_in(event.text) is None and abs(event.t - foreign.t) <= SAME_FAULT

    def touches(self, instance: int | None) -> bool:
        where = self.event.instance if isinstance(self.event, GpuXid) else None
        return where is None or instance is None or where == instance


def foremost(faults: list[Fault]) -> Fault:
    """An Xid says what happened; the conditions, and Xid 154, only what came of it."""
    return min(faults, key=lambda f: not isinstance(f.event, GpuXid) or f.event.xid == RECOVERY_XID)


@dataclass
class Gpu:
    identity: GpuIdentity
    # The library that reads it, as evidence names it.
    source: str
    sample: GpuSample | None = None
    unobserved: str | None = None
    memory: GpuHolders | None = None
    load: GpuLoad | None = None
    grew: bool = False
    users: list[int] = field(default_factory=list)
    faults: dict[tuple[object, ...], Fault] = field(default_factory=dict)
    # The latest fault that was another program's.
    foreign: GpuXid | None = None

    @property
    def label(self) -> str:
        return f"GPU {self.identity.index}"

    def faults_in(self, instance: int | None, *severities: Severity) -> list[Fault]:
        """In the order of `severities`."""
        touching = [fault for fault in self.faults.values() if fault.touches(instance)]
        return [fault for severity in severities for fault in touching if fault.meaning.severity == severity]

    def has_condition(self, condition: str) -> bool:
        return any(
            isinstance(f.event, GpuCondition) and f.event.condition == condition for f in self.faults.values()
        )

    def disown(self, foreign: GpuXid) -> None:
        self.foreign = foreign
        self.faults = {key: fault for key, fault in self.faults.items() if not fault.may_be_part_of(foreign)}

    def add(self, event: GpuXid | GpuCondition) -> Fault:
        if (fault := Fault(event, meaning_of(event))).may_be_part_of(self.foreign):
            return fault
        if isinstance(event, GpuXid):
            event = self._merge(event)
        fault = Fault(event, meaning_of(event))
        key = (event.xid, event.instance) if isinstance(event, GpuXid) else (event.condition, event.value)
        self.faults[(*key, fault.meaning.severity)] = fault
        if len(self.faults) > _MAX_FAULTS:
            spare = (key for key, kept in self.faults.items() if kept.meaning.severity != "fatal")
            del self.faults[next(spare, next(reversed(self.faults)))]
        return fault

    def _merge(self, event: GpuXid) -> GpuXid:
        """Only the kernel's report of an Xid has the text, which for some says how grave it is."""
        for key, fault in list(self.faults.items()):
            earlier = fault.event
            if not isinstance(earlier, GpuXid) or key[:2] != (event.xid, event.instance):
                continue
            same_report = event.t - earlier.t < _SAME_XID
            if not event.text and (same_report or fault.meaning.severity == meaning_of(event).severity):
                event = replace(event, text=earlier.text)
            elif same_report and not earlier.text:
                del self.faults[key]
        return event

    def evidence(self, fault: Fault) -> Evidence:
        from_kernel = isinstance(fault.event, GpuXid) and fault.event.text
        return Evidence("kernel" if from_kernel else self.source, fault_line(self.label, fault.event))

    def status(self, node: int) -> GpuStatus:
        health: GpuHealth = "ok"
        problem, sample = None, self.sample
        if fatal := self.faults_in(None, "fatal"):
            health, problem = "failed", foremost(fatal).meaning.words
        elif sample is None or not sample.checked:
            health, problem = "unknown", self.unobserved
        elif worn := self.faults_in(None, "wear", "disrupting", "suspect"):
            health, problem = "degraded", worn[-1].meaning.words
        elif sample.slowed:
            health, problem = "degraded", "the hardware has cut its clocks"
        return GpuStatus(
            uuid=self.identity.uuid,
            index=self.identity.index,
            health=health,
            node=node,
            name=self.identity.name,
            memory_free=sample.free if sample else None,
            memory_total=sample.total if sample else None,
            problem=problem,
        )
