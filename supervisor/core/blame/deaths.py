"""Makes the finding for one live process that raised or died, with what the kernel can add."""

import functools
from signal import Signals

from msgspec.structs import replace

from engine_adapter.invocation import is_wrapper

from .. import events as e
from ..causes.catalogue import Catalogue
from ..causes.signals import classify_signal
from ..documents.verdict import Culprit, Evidence, Finding
from ..health.failures import culprit_of, terminated_from_outside
from ..health.phases import engine_phase, phase_of
from ..stacks.compare import Frame
from ..state.attempt import State
from ..state.process import AT_ONCE, Process
from ..text.tracebacks import without_stock_lines
from .classify import classify_error

MIB = 1024 * 1024
OOM_REACH = 30.0

# While the engine fails, its processes are ranked again at every event.
classify_raised = functools.lru_cache(maxsize=256)(classify_error)


def describe_frame(frame: Frame) -> str:
    return f"{frame.file.rpartition('/')[2]}:{frame.line} in {frame.function}"


def finding_for(process: Process, state: State, catalogue: Catalogue) -> Finding:
    culprit = culprit_of(process, state)
    if error := process.error:
        classified = classify_raised(error.exception, error.traceback or "", catalogue)
        whole = error.exception.startswith(classified.error)
        finding = Finding(
            cause=classified.cause or "exception",
            confidence=classified.confidence,
            culprit=culprit,
            # The agent has the whole message, which is worth more than its first line.
            error=without_stock_lines(error.exception) if whole else classified.error,
            where=classified.where or error.where,
            traceback=error.traceback,
            facts=classified.facts,
            evidence=[Evidence("agent", f"{process.name} reported this exception before it unwound.")],
        )
    elif terminated_from_outside(process) and not _died_later_of_another_signal(process, culprit):
        finding = Finding(
            cause="killed",
            confidence="certain",
            culprit=replace(culprit, signal="SIGTERM"),
            what="shut down on a SIGTERM from outside",
            evidence=[Evidence("agent", "Neither supervise nor a Python process of the engine sent it.")],
        )
    elif culprit.signal:
        finding = _with_crash_stack(signal_finding(culprit, state), process, state)
        if sent := process.signalled:
            sender = state.processes.get((process.node, sent.sender))
            who = "It" if sender is process else sender.name if sender else f"Pid {sent.sender}"
            target = "itself" if sender is process else "it"
            if sent.signal == culprit.signal:
                finding = replace(
                    finding,
                    cause="killed" if finding.cause == "host-oom" else finding.cause,
                    what=f"was killed by {culprit.signal}" if finding.cause == "host-oom" else finding.what,
                    evidence=[Evidence("agent", f"{who} sent {target} {sent.signal}.")],
                )
    elif culprit.exit_code is not None:
        finding = _exit_finding(process, culprit, culprit.exit_code)
    else:
        finding = _finding_without_status(process, culprit, state)
    return replace(finding, phase=phase_of(process, state) or engine_phase(state))


def _died_later_of_another_signal(process: Process, culprit: Culprit) -> bool:
    got, ended = process.terminating, process.ended
    return bool(got and ended and culprit.signal not in (None, "SIGTERM") and ended.t - got.t > AT_ONCE)


def _exit_finding(process: Process, culprit: Culprit, code: int) -> Finding:
    # Only evidence, since the process may have caught that exit.
    said = process.exiting.message if process.exiting else None
    return Finding(
        cause="exited",
        confidence="certain",
        culprit=replace(culprit, exit_code=code),
        what=f"exited with status {code}" + (", though nobody asked it to," if code == 0 else ""),
        evidence=[Evidence("agent", f"Its last call of sys.exit said: {said}")] if said else [],
        facts={"wrapper_status": str(code)} if is_wrapper(process.name) else {},
    )


def _finding_without_status(process: Process, culprit: Culprit, state: State) -> Finding:
    if process.exiting and process.exiting.exit_code is not None:
        return _exit_finding(process, culprit, process.exiting.exit_code)
    for pid in process.ancestors:
        parent = state.processes.get((process.node, pid))
        code = parent.ended.exit_code if parent and parent.ended and not parent.has_role else None
        if name := signal_in_shell_status(code):
            finding = signal_finding(replace(culprit, signal=name), state)
            clue = Evidence("process", f"The shell above it exited with {code}, which stands for {name}.")
            finding = replace(finding, confidence="likely", evidence=[clue, *finding.evidence])
            return _with_crash_stack(finding, process, state)
    return Finding(
        cause="unknown",
        confidence="unknown",
        culprit=culprit,
        what="died without a word",
        evidence=[Evidence("process", "Its parent took its exit status, and this kernel keeps no copy.")],
    )


def signal_in_shell_status(code: int | None) -> str | None:
    if code is None or not 128 < code < 128 + 32:
        return None
    return Signals(code - 128).name


def signal_finding(culprit: Culprit, state: State) -> Finding:
    snapshot = state.snapshots.get(culprit.node or 0, e.SnapshotTaken())
    finding = classify_signal(culprit)
    if culprit.signal == "SIGKILL":
        return _sigkill_finding(finding, culprit, snapshot, state)
    if culprit.signal == "SIGBUS" and snapshot.shm_free is not None and snapshot.shm_total:
        return _sigbus_finding(finding, snapshot.shm_free, snapshot.shm_total)
    return finding


def _sigbus_finding(guess: Finding, free: int, total: int) -> Finding:
    text = f"/dev/shm had {free // MIB} MiB free of {total // MIB} MiB."
    finding = replace(guess, evidence=[Evidence("kernel", text)])
    if free < MIB:
        return replace(finding, confidence="certain", what="died of SIGBUS with /dev/shm full")
    if total <= 64 * MIB:  # Its death may have freed its pages.
        return replace(finding, what="died of SIGBUS with a small /dev/shm")
    return replace(finding, cause="killed", confidence="certain", what="was killed by SIGBUS")


def _oom_victims(culprit: Culprit, at: float, state: State) -> set[int]:
    return {k.pid for k in state.oom_kills if k.node == culprit.node and at - k.t < OOM_REACH}


def _oom_finding(culprit: Culprit, text: str) -> Finding:
    return Finding(
        cause="host-oom",
        confidence="certain",
        culprit=culprit,
        what="was killed by the kernel's OOM killer (SIGKILL)",
        evidence=[Evidence("kernel", text)],
    )


def named_by_oom_killer(culprit: Culprit, at: float, state: State) -> Finding | None:
    if culprit.pid not in _oom_victims(culprit, at, state):
        return None
    return _oom_finding(culprit, "The kernel log names it as an OOM kill's victim.")


def _sigkill_finding(guess: Finding, culprit: Culprit, snapshot: e.SnapshotTaken, state: State) -> Finding:
    killed = replace(guess, confidence="certain", facts={})
    if named := named_by_oom_killer(culprit, snapshot.t, state):
        return named
    if snapshot.oom_kills is None:
        text = "No OOM counter can be read here, so the kernel's OOM killer is not ruled out."
        return replace(guess, evidence=[Evidence("kernel", text)])
    other_victims = {other.pid for other in snapshot.bystanders} & _oom_victims(culprit, snapshot.t, state)
    if snapshot.oom_kills > len(other_victims):
        text = f"Its memory cgroup counted {snapshot.oom_kills} OOM kill(s) at that moment."
        return replace(_oom_finding(culprit, text), confidence="likely")
    text = (
        "Its memory cgroup counted no OOM kill: a person, a program or a limit (ulimit -t) sent the signal."
    )
    return replace(killed, evidence=[Evidence("kernel", text)])


def _with_crash_stack(finding: Finding, process: Process, state: State) -> Finding:
    snapshot = state.snapshots.get(process.node)
    frames = snapshot.crash_stacks.get(process.pid) if snapshot else None
    if not frames:
        return finding
    lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}' for frame in reversed(frames)]
    stack = " < ".join(describe_frame(frame) for frame in frames[:3])
    return replace(
        finding,
        where=describe_frame(frames[0]),
        traceback="\n".join(["Python stack at the signal (most recent call last):", *lines]),
        evidence=[*finding.evidence, Evidence("stack", f"Python stack: {stack}")],
    )
