"""Turns the stacks that the probe took into the form that the journal stores."""

from probes.stacks import ProcessStacks

from ..core.stack_groups import MAX_FRAMES, Frame, RankStack

_MAX_TEXT = 500


def rank_stack(
    process_stacks: ProcessStacks,
    *,
    name: str,
    node: int = 0,
    pid: int | None = None,
    role: str | None = None,
    rank: int | None = None,
    dp_rank: int | None = None,
) -> RankStack:
    main = process_stacks.main_thread
    problem = process_stacks.problem
    if main is None and problem is None:
        problem = "the main thread was not in the dump"
    return RankStack(
        node=node,
        pid=process_stacks.pid if pid is None else pid,
        name=name,
        role=role,
        rank=rank,
        dp_rank=dp_rank,
        state=process_stacks.state,
        frames=tuple(
            Frame(_storable(frame.function), _storable(frame.file), frame.line, frame.code)
            for frame in (main.frames[:MAX_FRAMES] if main else ())
        ),
        waited_file=process_stacks.waited_file and _storable(process_stacks.waited_file),
        source=process_stacks.source,
        problem=problem,
    )


def _storable(text: str) -> str:
    """A file's name need not be UTF-8, but JSON must be."""
    return text[-_MAX_TEXT:].encode(errors="backslashreplace").decode()
