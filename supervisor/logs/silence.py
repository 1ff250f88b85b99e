"""Measures for how long a log's last lines tell of nothing but waiting."""

import re
from collections import defaultdict

from ..core.events.output import MilestoneLogged
from .markers import patterns_for
from .timestamps import clock_of, time_in
from .wait_loops import WAITS

IDLE = re.compile("|".join([*WAITS, *patterns_for("waiting", "stop_requested")]))
_STOP = re.compile("|".join(["KeyboardInterrupt$", *patterns_for("stop_requested")]))
_PROGRESS = re.compile("|".join(patterns_for("started", "engine_started", "phase", "ready")))
_BAR = re.compile(r"\d%(?:\|| Completed)")
# Lines that lie further apart than this are not of one start-up.
_ANOTHER_RUN = 86400


def silence_at_end(lines: list[str]) -> MilestoneLogged | None:
    found = filter(None, map(_silence, (_before_the_stop(lines), lines)))
    return max(found, key=lambda silence: silence.seconds, default=None)


def _silence(lines: list[str]) -> MilestoneLogged | None:
    # Two writers may be in different time zones, so each is timed by itself.
    by_clock: dict[object, list[tuple[float, str]]] = defaultdict(list)
    for line in reversed(lines):
        if (t := time_in(line)) is not None:
            by_clock[clock_of(line)].append((t, line))
            if not IDLE.search(line):
                break
        elif _BAR.search(line):
            break
    spans = ((timed[0][0] - timed[-1][0], timed[0][1]) for timed in by_clock.values())
    seconds, last = max((span for span in spans if span[0] < _ANOTHER_RUN), default=(0, ""))
    return MilestoneLogged(milestone="silent", seconds=seconds, text=last) if seconds > 0 else None


def _before_the_stop(lines: list[str]) -> list[str]:
    """What an engine logs in answer to a stop is no progress."""
    end = len(lines)
    for at in reversed(range(end)):
        if _STOP.search(lines[at]):
            end = at
        elif _PROGRESS.search(lines[at]):
            break
    return lines[:end]
