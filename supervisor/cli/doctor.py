"""`supervise doctor` and `supervise clear-gpu-fault`."""

import asyncio
import json
import os
import sys
from pathlib import Path

from engine_adapter.engines import recognise

from ..core.masking import Masker, secrets_in
from ..gpu_fault_store import clear_faults
from ..preflight import Check, run_checks
from ..settings import Settings
from ..terminal import one_line


def doctor(settings: Settings, as_json: bool) -> int:
    command, env = settings.command, dict(os.environ)
    ranks = None if settings.tp is None else settings.tp // (settings.nnodes or 1)
    engine = recognise(command, env)
    checks = asyncio.run(
        run_checks(command, engine, env, settings.state_dir, local_ranks=ranks, model=settings.model)
    )
    masker = Masker(secrets_in(command, env))
    checks = [masker.struct(check) for check in checks]
    ok = all(check.outcome != "fail" for check in checks)
    if as_json:
        print(json.dumps({"schema": 1, "ok": ok, "checks": [_document(check) for check in checks]}, indent=2))
    else:
        print("\n".join(line for check in checks for line in _lines(check)))
    return 0 if ok else 1


def _document(check: Check) -> dict[str, object]:
    return {
        "name": check.name,
        "outcome": check.outcome,
        "text": check.text,
        "remedy": check.remedy,
        "cause": check.cause,
        "blocks_launch": check.finding is not None,
    }


def _lines(check: Check) -> list[str]:
    outcome = check.outcome.upper() if check.outcome in ("fail", "warn") else check.outcome
    cause = f"   [{check.cause}]" if check.cause else ""
    lines = [f"{outcome:8}{check.name:17}{one_line(check.text)}{cause}"]
    return [*lines, f"{'':25}Try: {one_line(check.remedy)}"] if check.remedy else lines


def clear_gpu_fault(state_dir: Path, uuid: str | None) -> int:
    try:
        cleared = clear_faults(state_dir, uuid)
    except OSError as error:
        print(one_line(f"supervise: the fault could not be cleared: {error}"), file=sys.stderr)
        return 1
    if uuid is not None and not cleared:
        text = f"supervise: no fault of {uuid} is remembered in {state_dir}; see `supervise doctor`."
        print(one_line(text), file=sys.stderr)
        return 1
    print(
        "\n".join(f"Cleared the fault of {one_line(each)}." for each in cleared)
        or "No GPU fault is remembered."
    )
    return 0
