"""Builds the health and status documents from the state."""

from engine_adapter.engines import all_engines

from ..causes.signals import classify_signal
from ..documents.status import Health, PhaseSpan, ProcessStatus, Status
from ..documents.verdict import Culprit, Verdict
from ..state.attempt import State
from ..state.process import Process
from ..text.quantities import duration_label, size_label
from .failures import culprit_of, troubled_guests
from .next_try import notes_on_tries
from .phases import engine_phase, innermost_span, phase_of
from .progress import last_progress
from .readiness import run_state
from .stalls import why_not_kill

ROLE_ORDER = {"frontend": 0, "core": 1, "worker": 2}
AGENT_OVERDUE = 15.0
LEAK_HORIZON = 3600.0
STALL_CAUSES = {"start-up": "stall", "work": "hang", "probe": "hang", "stopped": "frozen"}


def health_of(state: State, last_incident: Verdict | None) -> Health:
    now, _ = run_state(state)
    group = state.group_health.health if state.group_health else None
    cause = group.cause if group else None
    if state.concluded and now != "ready":
        cause = state.concluded.verdict.cause
    elif state.stall and state.stall.kind == "probe" and state.lost_listener:
        cause = _plain_cause(state.lost_listener.signal)
    elif state.stall:
        cause = STALL_CAUSES[state.stall.kind]
    elif state.failing_canary:
        cause = "bad-output"
    elif now == "restarting" and last_incident:
        cause = last_incident.cause
    phase = group.phase if group else engine_phase(state)
    return Health(
        state=now,
        phase="shutdown" if state.teardown else phase,
        cause=cause,
        has_been_ready=state.was_ready,
    )


def _plain_cause(signal: str | None) -> str:
    """Health gives no confidence, so a guess from a signal waits for the verdict."""
    if signal is None:
        return "exited"
    found = classify_signal(Culprit(signal=signal))
    return found.cause if found.confidence == "certain" else "killed"


def _process_status(process: Process, state: State, now: float) -> ProcessStatus:
    origin = state.launched_at or 0.0
    until = process.ended.t if process.ended else now
    span, memory = innermost_span(process), state.memory.get(process.node)
    return ProcessStatus(
        name=process.name,
        role=process.role,
        rank=process.rank,
        local_rank=process.local_rank,
        dp_rank=culprit_of(process, state).dp_rank,
        node=process.node,
        pid=process.pid,
        phase=phase_of(process, state),
        progress=span.progress if span else None,
        phases=[
            PhaseSpan(
                s.name,
                round(max(s.start - origin, 0.0), 3),
                round(max((until if s.end is None else s.end) - s.start, 0.0), 3),
                open=s.end is None and process.alive,
                progress=s.progress,
            )
            for s in process.spans
        ],
        gpu=process.gpu,
        agent=process.agent,
        alive=process.alive,
        steps=process.steps,
        step_seconds=process.step_seconds,
        memory=memory.by_pid.get(process.pid) if memory and process.alive else None,
    )


def _gaps(state: State, now: float) -> list[str]:
    gaps = [*state.notices, *state.gpus.warnings()]
    overdue = state.ready_at is not None or now - (state.launched_at or now) > AGENT_OVERDUE
    takes_agent = all(engine.takes_agent for engine in all_engines() if engine.name == state.engine)
    if takes_agent and not state.rules.agent:
        gaps.append("--no-agent: supervised from outside, with no phases and no ranks' reports")
    elif takes_agent and overdue and not any(p.agent for p in state.processes.values()):
        gaps.append("no agent has reported: supervised from outside, with no phases and no ranks' reports")
    for script in troubled_guests(state):
        gaps.append(
            f"the engine in {script.name} (pid {script.pid}) has failed; the server beside it is kept"
        )
    if state.stall and (reason := why_not_kill(state)):
        gaps.append(f"this stall will not be ended, since {reason}")
    return gaps


def _omens(state: State) -> list[str]:
    """Warnings of trouble that does not make the engine unready."""
    omens = [
        f"the engine answered {p.failed} of the last {p.replies} requests for {p.path} with 5xx"
        for p in state.failing_paths
    ]
    omens += notes_on_tries(state)
    if lost := state.lost_listener:
        omens.append(f"{lost.name} (pid {lost.pid}), which answered the ready URL, {lost.how}")
    for node, memory in state.memory.items():
        if memory.limit and memory.seconds_to_limit is not None and memory.seconds_to_limit < LEAK_HORIZON:
            where, left = f" on node {node}" if node else "", duration_label(memory.seconds_to_limit)
            limit = f"the cgroup's limit of {size_label(memory.limit)}"
            omens.append(f"memory{where} is growing steadily, and will reach {limit} in about {left}")
    return omens


def status_of(state: State, now: float, last_incident: Verdict | None, dropped_messages: int) -> Status:
    health = health_of(state, last_incident)
    shown = [p for p in state.processes.values() if p.essential or (p.alive and (p.role or p.spans))]
    shown.sort(key=lambda p: (p.node, ROLE_ORDER.get(p.role or "", 3), p.dp_rank or 0, p.rank or 0, p.pid))
    launched_at = state.launched_at
    return Status(
        state=health.state,
        phase=health.phase,
        restarts=state.start.attempt - 1,
        processes=[_process_status(p, state, now) for p in shown],
        gpus=state.gpus.statuses(),
        last_incident=last_incident,
        run=state.start.run,
        attempt=state.start.attempt,
        engine=state.engine,
        reason=run_state(state)[1],
        seconds=0.0 if launched_at is None else round(now - launched_at, 3),
        seconds_since_progress=None if launched_at is None else round(now - last_progress(state), 3),
        dropped_messages=dropped_messages,
        warnings=[*_gaps(state, now), *_omens(state)],
        canaries=dict.fromkeys(state.rules.canaries, False)
        | {c.name: c.passing for c in state.canaries.values() if not c.built_in},
        name=state.start.name,
        host=state.start.host,
        model=state.model,
        versions=dict(state.versions),
        seconds_to_ready=None if state.ready_at is None else round(state.ready_at - (launched_at or 0), 1),
        stop_requested=state.stop is not None and not state.stop.restart,
    )
