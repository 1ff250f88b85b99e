"""The ranks' stacks side by side: what each waits in, which is the odd one, and how to show them."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .known_waits import Wait, classify

MAX_FRAMES = 60

_SHOWN_FRAMES = 10
_SHOWN_GROUPS = 5
_LISTED_GROUPS = 12
_SHOWN_NAMES = 4
_STATES = {"T": "stopped", "t": "stopped by a debugger", "D": "in disk wait", "Z": "dead"}
_WAITS = {
    "collective": "in a collective",
    "device": "waiting for the GPU",
    "queue": "waiting on a queue",
    "lock": "waiting for a file lock",
    "compile": "compiling",
}


class Frame(Struct, frozen=True, omit_defaults=True):
    function: str
    file: str
    line: int
    code: str | None = None


class RankStack(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The main thread of one process. Field names are part of the journal's stored format."""

    node: int = 0
    pid: int
    name: str
    role: str | None = None
    rank: int | None = None
    dp_rank: int | None = None
    state: str | None = None  # the letter in /proc/PID/stat
    frames: tuple[Frame, ...] = ()  # innermost first, at most MAX_FRAMES
    waited_file: str | None = None
    source: str | None = None
    problem: str | None = None  # why there are no frames


def engine_frames(stack: RankStack) -> list[Frame]:
    """The frames without the agent's wrappers, innermost first."""
    return [frame for frame in stack.frames if not re.search(r"(^|/)engine_adapter/agent\b", frame.file)]


def waiting_in(stack: RankStack) -> Literal["collective", "queue", "lock", "compile"] | None:
    """The known wait that the rank is in. A wait for the GPU counts as a collective: NCCL's end up there."""
    wait = _wait(stack)
    if wait is None:
        return None
    return "collective" if wait.kind == "device" else wait.kind


def odd_one_out(stacks: Sequence[RankStack]) -> RankStack | None:
    """Of one replica's ranks, the one that holds up the rest; None if that cannot be told."""
    if len(stacks) < 2:
        return None
    if stopped := [stack for stack in stacks if stack.state in ("T", "t")]:
        return _only(stopped)
    # Whatever its stack says, a rank in disk wait is not waiting for a peer.
    waits = [(stack, None if stack.state == "D" else _wait(stack)) for stack in stacks]
    if any(not stack.frames and stack.state != "D" for stack in stacks):
        return None
    if working := [stack for stack, wait in waits if wait is None or wait.kind == "compile"]:
        return _only(working)
    return _outside_the_collective([(stack, wait) for stack, wait in waits if wait])


def _outside_the_collective(waits: list[tuple[RankStack, Wait]]) -> RankStack | None:
    inside = [wait for _, wait in waits if wait.kind in ("collective", "device")]
    outside = [(stack, wait) for stack, wait in waits if wait.kind not in ("collective", "device")]
    if len(outside) == 1:
        stack, wait = outside[0]
        # An idle rank may have done its part: it queues GPU work without waiting, and it may be the
        # one that broadcasts each request, with none to send.
        may_be_innocent = wait.kind == "queue" and not all(each.needs_every_rank for each in inside)
        return None if may_be_innocent else stack
    if outside or len(waits) < 3 or not all(wait.needs_every_rank for wait in inside):
        return None
    calls = [wait.call for wait in inside]
    if len(set(calls)) != 2:
        return None
    return _only([stack for stack, wait in waits if calls.count(wait.call) == 1])


def _only(stacks: list[RankStack]) -> RankStack | None:
    return stacks[0] if len(stacks) == 1 else None


def _wait(stack: RankStack) -> Wait | None:
    return classify([(frame.file, frame.function, frame.code or "") for frame in engine_frames(stack)])


def render_groups(stacks: Sequence[RankStack]) -> str:
    """Plain text with like stacks shown once, and each replica's odd rank first."""
    odd = _odd_ranks(stacks)
    alike: dict[object, list[RankStack]] = {}
    for stack in stacks:
        if stack not in odd:
            place = tuple((frame.file, frame.line) for frame in engine_frames(stack)[:_SHOWN_FRAMES])
            key = (stack.role, _STATES.get(stack.state or ""), place, stack.waited_file, stack.problem)
            alike.setdefault(key, []).append(stack)
    others = sorted(alike.values(), key=lambda group: (group[0].rank is None, -len(group)))
    groups = [[stack] for stack in odd] + others

    lines = []
    for index, group in enumerate(groups[:_LISTED_GROUPS]):
        heading = ("ODD ONE OUT  " if index < len(odd) else "") + _heading(group)
        if index < _SHOWN_GROUPS:
            lines += [heading, *_body(group[0]), ""]
        else:
            lines.append(heading + "".join(f"  at {_place(frame)}" for frame in engine_frames(group[0])[:1]))
    if rest := [stack for group in groups[_LISTED_GROUPS:] for stack in group]:
        lines.append(f"Elsewhere: {_members(rest)}")
    return "\n".join(map(_printable, lines)).rstrip()


def _odd_ranks(stacks: Sequence[RankStack]) -> list[RankStack]:
    replicas: dict[int, list[RankStack]] = {}
    for stack in stacks:
        if stack.rank is not None:
            replicas.setdefault(stack.dp_rank or 0, []).append(stack)
    return [odd for ranks in replicas.values() if (odd := odd_one_out(ranks))]


def _heading(group: list[RankStack]) -> str:
    first = group[0]
    wait = _wait(first)
    facts = [
        _STATES.get(first.state or ""),
        _WAITS[wait.kind] if wait else None,
        f"blocked on {first.waited_file}" if first.waited_file else None,
    ]
    known = ", ".join(fact for fact in facts if fact)
    return _members(group) + (f": {known}" if known else "")


def _members(group: list[RankStack]) -> str:
    if len(group) == 1:
        stack = group[0]
        rank = "" if stack.rank is None else f"rank {stack.rank}, "
        node = f"node {stack.node}, " if stack.node else ""
        return f"{stack.name} ({rank}{node}pid {stack.pid})"
    replicas: dict[int, list[int]] = {}
    for stack in group:
        if stack.rank is not None:
            replicas.setdefault(stack.dp_rank or 0, []).append(stack.rank)
    if len(group) <= _SHOWN_NAMES or sum(map(len, replicas.values())) < len(group):
        parts = [stack.name for stack in group]
    elif set(replicas) == {0}:
        parts = [f"ranks {_ranges(replicas[0])}"]
    else:
        parts = [f"replica {replica} ranks {_ranges(ranks)}" for replica, ranks in sorted(replicas.items())]
    more = ", ..." if len(parts) > _SHOWN_NAMES else ""
    return f"{len(group)} processes ({', '.join(parts[:_SHOWN_NAMES])}{more})"


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _body(stack: RankStack) -> list[str]:
    frames = engine_frames(stack)
    if not frames:
        return [f"    no stack: {stack.problem or 'no Python code is running'}"]
    lines = [f"    {_place(frame)}" for frame in frames[:_SHOWN_FRAMES]]
    if frames[0].code:
        lines.insert(1, f"        {frames[0].code}")
    return lines + (["    ..."] if len(frames) > _SHOWN_FRAMES else [])


def _place(frame: Frame) -> str:
    file = re.sub(r"^.*/(?:site-packages|dist-packages|lib/python3\.\d+)/", "", frame.file)
    return f"{file}:{frame.line} in {frame.function}"


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in line)
