"""Prints the ranks' stacks, with like ones shown once and the odd one first."""

import re
from collections.abc import Sequence

from .compare import Frame, RankStack, engine_frames, odd_one_out, wait_of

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
_SPINNING = "spinning, as in a wait for the GPU"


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
    wait = wait_of(first)
    facts = [
        _STATES.get(first.state or ""),
        _SPINNING if first.awaits_gpu else _WAITS[wait.kind] if wait else None,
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
