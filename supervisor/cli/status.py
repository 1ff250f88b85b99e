"""`supervise status`. The table is plain text; only the live view loads rich."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from .. import control
from ..core.status import GpuStatus, ProcessStatus, Status
from ..report import headline
from ..terminal import duration_label, one_line, phase_label, progress_label, size_label
from .remote import ask

_REFRESH_SECONDS = 0.5
_ROLE_ORDER = {"frontend": 0, "core": 1, "worker": 2}


def show_status(state_dir: Path, as_json: bool) -> int:
    answer = ask(state_dir, "status")
    if answer is None:
        return 1
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(answer) + b"\n")
    else:
        print(render_status(msgspec.json.decode(answer, type=Status)))
    return 0


def watch_status(state_dir: Path, as_json: bool) -> int:
    """Runs until Ctrl-C, which gives 0, or until no supervisor answers, which gives 1."""
    try:
        # The live view has given the screen back by the time `ask` prints why there is no answer.
        while ask(state_dir, "status") is not None:
            _watch(_answers(state_dir), as_json)
    except KeyboardInterrupt:
        return 0
    return 1


def _watch(answers: Iterator[bytes], as_json: bool) -> None:
    statuses = (msgspec.json.decode(answer, type=Status) for answer in answers)
    if as_json:
        for answer in answers:
            print(answer.decode().strip(), flush=True)
    elif sys.stdout.isatty():
        from .live import show_live

        show_live(statuses)
    else:
        _print_changes(statuses)


def _answers(state_dir: Path) -> Iterator[bytes]:
    while True:
        try:
            answer = control.request(state_dir, "status")
        except (control.NotRunning, OSError):
            return
        yield answer
        time.sleep(_REFRESH_SECONDS)


def _print_changes(statuses: Iterator[Status]) -> None:
    shown = None
    for status in statuses:
        now = (status.state, [(each.pid, each.alive, each.phase, each.progress) for each in status.processes])
        if now != shown:
            shown = now
            print(render_status(status), end="\n\n", flush=True)


def render_status(status: Status) -> str:
    blocks = [header(status), _columns(process_rows(status)), footer(status)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def header(status: Status) -> list[str]:
    facts = [
        status.engine and one_line(status.engine, 40),
        status.phase and phase_label(status.phase),
        f"up {duration_label(status.seconds)}",
        status.restarts and f"{status.restarts} restart{'' if status.restarts == 1 else 's'}",
    ]
    quiet = status.seconds_since_progress
    if quiet is not None and quiet >= 5 and status.state in ("starting", "unready"):
        facts.append(f"no progress for {duration_label(quiet)}")
    line = f"{status.state.upper()}  {' · '.join(str(fact) for fact in facts if fact)}"
    return [line, f"  {one_line(status.reason)}"] if status.reason else [line]


def in_order(status: Status) -> list[ProcessStatus]:
    return sorted(
        status.processes,
        key=lambda each: (_ROLE_ORDER.get(each.role or "", 3), each.dp_rank or 0, each.rank or 0, each.node),
    )


def process_rows(status: Status) -> list[list[str]]:
    """The headings, then one row for each process of `in_order`; progress is the last column."""
    if not status.processes:
        return []
    rows = [_cells(process) for process in in_order(status)]
    unused = {"NODE": not any(each.node for each in status.processes)}
    unused["DP"] = not any(each.dp_rank for each in status.processes)
    headings = [heading for heading in rows[0] if not unused.get(heading)]
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def _cells(process: ProcessStatus) -> dict[str, str]:
    current = [span for span in process.phases if span.open and span.name == process.phase]
    progress = f"{process.steps} steps" if process.steps and process.phase == "serving" else ""
    return {
        "PROCESS": one_line(process.name, 32),
        "ROLE": one_line(process.role or "-", 12),
        "NODE": str(process.node),
        "DP": "-" if process.dp_rank is None else str(process.dp_rank),
        "RANK": "-" if process.rank is None else str(process.rank),
        "PID": str(process.pid),
        "PHASE": phase_label(process.phase or "-") if process.alive else "exited",
        "FOR": duration_label(current[-1].seconds) if current and process.alive else "-",
        "PROGRESS": progress_label(process.progress) if process.progress else progress,
    }


def footer(status: Status) -> list[str]:
    lines = [_gpu(gpu) for gpu in status.gpus]
    lines += [f"Warning: {one_line(warning)}" for warning in status.warnings]
    if status.dropped_messages:
        lines.append(
            f"Warning: {status.dropped_messages} malformed or oversized agent messages were dropped."
        )
    if incident := status.last_incident:
        when = f" ({one_line(incident.time, 40)})" if incident.time else ""
        lines.append(f"Last incident{when}: {headline(incident)}")
    return lines


def _gpu(gpu: GpuStatus) -> str:
    memory = None
    if gpu.memory_free is not None and gpu.memory_total is not None:
        memory = f"{size_label(gpu.memory_free)} of {size_label(gpu.memory_total)} free"
    facts = " · ".join(one_line(fact) for fact in (gpu.health, gpu.problem, gpu.name, memory) if fact)
    node = f" on node {gpu.node}" if gpu.node else ""
    return f"GPU {one_line(gpu.uuid, 44) if gpu.index is None else gpu.index}{node}: {facts}"


def _columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
