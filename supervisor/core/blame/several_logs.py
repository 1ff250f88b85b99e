"""Finds one cause in several logs, such as those of a job's nodes and their kernels."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ..causes.catalogue import Catalogue
from ..documents.verdict import Evidence, Finding
from ..output.evidence import LogEvidence
from ..output.run import Run
from ..text.quantities import duration_label, some_of
from .log import as_from_a_log, conclude_log, with_details
from .printed import printed_suspects
from .ranking import SURVIVORS_CAUSES, Strength, Suspect, blame, rank

# Failures further apart than this are different tries, if the later one has a cause of its own.
_ONE_FAILURE = 3600.0
# No difference of time zones explains more than this.
_ANY_ZONE = 86400.0
_ANSWERS_TO_A_PEER = tuple(cause for cause in SURVIVORS_CAUSES if cause != "exception")


@dataclass
class _Log:
    name: str
    finding: Finding
    run: Run
    suspects: list[Suspect]

    @property
    def t(self) -> float:
        """When it failed; 0 if it gives no times."""
        return self.suspects[0].t if self.suspects else self.run.last_at

    @property
    def has_own_cause(self) -> bool:
        return any(s.strength is Strength.ORIGIN for s in self.suspects)

    @property
    def shows_failure(self) -> bool:
        return self.finding.cause != "no-failure" and "log_ends" not in self.finding.facts


def conclude_logs(outputs: Mapping[str, LogEvidence], catalogue: Catalogue) -> tuple[Finding, Run]:
    """One finding for the logs, which go by name; and the engine's run that it is about."""
    logs = [_read(name, output, catalogue) for name, output in outputs.items()]
    if len(logs) == 1:
        return logs[0].finding, logs[0].run
    stale = [log for log in logs if log.shows_failure and any(_is_older(log, other) for other in logs)]
    logs = [log for log in logs if not any(log is old for old in stale)]
    suspects = _on_one_clock(logs)
    found = blame(suspects, catalogue)
    holders = [log for log in logs if found and any(s.finding.error == found.error for s in log.suspects)]
    if found is None or not holders or found.cause == "stopped-externally":
        holder = min(logs, key=_vagueness)
        found, run = holder.finding, holder.run
    elif found.cause == "exited":
        holder = holders[0]
        found, run = holder.finding, holder.run  # It may hold the complaint behind the exit.
    else:
        holder = holders[0]
        # The kernel's log holds no run, so the engine's says what it was doing.
        engine = next((log for log in (holder, *logs) if "engine" in log.run.facts), holder)
        died = (log.finding.culprit for log in logs if log.finding.cause == "unknown")
        waiter = catalogue.told_by_waiter(found.cause)
        culprit = found.culprit or (None if waiter else next(filter(None, died), None))
        found = replace(as_from_a_log(found), culprit=culprit, phase=found.phase or engine.finding.phase)
        found, run = with_details(found, engine.run, {"from_log": "1"}), engine.run
    return replace(found, evidence=[*_account(holder, logs, stale), *found.evidence]), run


def _read(name: str, output: LogEvidence, catalogue: Catalogue) -> _Log:
    finding, run = conclude_log(output, catalogue)
    suspects = [
        # What a node makes of a failure on another yields to that failure, whatever their clocks say.
        dataclasses.replace(suspect, strength=max(suspect.strength, Strength.WARNED))
        if suspect.finding.cause in _ANSWERS_TO_A_PEER
        else suspect
        for suspect in printed_suspects(run, catalogue)
    ]
    return _Log(name, finding, run, rank(suspects, catalogue))


def _is_older(log: _Log, other: _Log) -> bool:
    if not (log.t and other.t) or (not other.shows_failure and "engine" in log.run.facts):
        return False
    return other.t - log.t > (_ONE_FAILURE if other.has_own_cause else _ANY_ZONE)


def _on_one_clock(logs: list[_Log]) -> list[Suspect]:
    """What has no time comes after all that has, in the order of the files."""
    latest = max(log.run.last_at for log in logs)
    return [
        suspect if log.run.last_at else dataclasses.replace(suspect, t=latest + number)
        for number, log in enumerate(logs, 1)
        for suspect in log.suspects
    ]


def _vagueness(log: _Log) -> tuple[bool, ...]:
    found = log.finding
    unknown = found.cause == "unknown"
    # A launcher's complaint yields to any log that shows an engine at work.
    no_engine = "last_complaint" in found.facts or (unknown and found.phase is None)
    # Health checks, or one job's success, say little about what another file shows.
    only_a_hint = found.cause == "no-failure" and not (log.run.ready or log.run.is_ready_offline)
    unseen = (no_engine or only_a_hint) and not log.shows_failure
    return not log.shows_failure, unseen, unknown, only_a_hint, found.culprit is None, found.phase is None


def _account(holder: _Log, logs: list[_Log], stale: list[_Log]) -> list[Evidence]:
    others = some_of([log.name for log in logs if log is not holder], 4)
    texts = [f"This is from {holder.name}." + (f" Also read: {others}." if others else "")]
    if stale:
        age = duration_label(max(log.t for log in logs) - max(log.t for log in stale))
        texts.append(f"Left out, as at least {age} older: {some_of([log.name for log in stale], 4)}.")
    return [Evidence("output", text) for text in texts]
