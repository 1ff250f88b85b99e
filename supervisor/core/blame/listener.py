"""Blames the server that held the ready URL's port, where only the script around it is known."""

from msgspec.structs import replace

from ..causes.catalogue import Catalogue
from ..causes.signals import classify_signal
from ..documents.verdict import Culprit, Evidence, Finding
from ..events import ListenerEnded
from ..health.phases import engine_phase
from ..state.attempt import State
from .deaths import named_by_oom_killer
from .ranking import Suspect, blame

# How long before its end it may have printed why, and how late that may be read.
_LAST_WORDS = 10.0
_READ_LAG = 0.2
# These say no more than the end itself does.
_BARE_CAUSES = ("killed", "segfault", "exited", "unknown", "stopped-externally")


def listener_finding(
    ended: ListenerEnded, printed: list[Suspect], state: State, catalogue: Catalogue
) -> Finding:
    """Never certain, since the script may have ended it on purpose."""

    def printed_between(start: float, end: float) -> Finding | None:
        found = blame([each for each in printed if start < each.t <= end], catalogue)
        return found if found and found.cause not in _BARE_CAUSES else None

    culprit = Culprit(
        name=ended.name,
        pid=ended.pid,
        exit_code=ended.exit_code,
        signal=ended.signal,
        node=ended.node,
        host=state.hosts.get(ended.node),
    )
    since = max(ended.t - _LAST_WORDS, state.listener.t if state.listener else 0.0)
    may_have_said = ended.exit_code != 0 and ended.signal in (None, "SIGABRT")
    # The OOM counter and /dev/shm are read too late to bear on this death.
    if ended.signal == "SIGKILL" and (oom := named_by_oom_killer(culprit, ended.t, state)):
        finding = oom
    elif may_have_said and (said := printed_between(since, ended.t + _READ_LAG)):
        finding = said
    elif ended.signal:
        finding = classify_signal(culprit)
    else:
        cause = "unknown" if ended.exit_code is None else "exited"
        finding = Finding(cause=cause, confidence="likely", what=ended.how)

    text = f"It held the ready URL's port until it {ended.how}. Its script ran on: start it with exec."
    evidence = [Evidence("process", text), *finding.evidence]
    if state.stall and state.stall.t < ended.t:
        evidence.append(Evidence("supervisor", "It had stopped answering before that, and may have hung."))
    if (later := printed_between(ended.t + _READ_LAG, float("inf"))) and later.error:
        evidence.append(Evidence("output", f"Printed after its end: {later.error}"))
    return replace(
        finding,
        culprit=culprit,
        confidence="unknown" if finding.cause == "unknown" else "likely",
        phase=engine_phase(state),
        evidence=evidence,
    )


def behind_wrapper(hang: Finding, state: State) -> Finding:
    """A script only waits for its server, or follows its log, so it is not what hangs."""
    blamed, server = hang.culprit, state.listener
    if hang.cause != "hang" or not (blamed and server) or state.lost_listener or server.pid == blamed.pid:
        return hang
    if any(p.has_role or p.agent for p in state.processes.values() if p.essential):
        return hang
    return replace(hang, culprit=replace(blamed, name=server.name, pid=server.pid), confidence="likely")
