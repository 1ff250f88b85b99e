"""Causes real faults on this machine's GPUs, and checks what supervise makes of each.

It changes no setting of a GPU and resets nothing. Use GPUs that serve no traffic: CUDA_VISIBLE_DEVICES
chooses them. It exits with 1 if a case fails, or is not reached in time.
"""

import argparse
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tests.models import write_tiny_model

from .cases import CASES, Case
from .machine import Machine, Readings
from .pack import pack
from .trial import GaveUp, Trial

_ROW = "{:<21} {:<8} {:>5}  {}"
_MOST_SECONDS_A_CASE = 200


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    add, names = parser.add_argument, [case.name for case in CASES]
    add(
        "--output",
        type=Path,
        default="gpu-check-results",
        metavar="DIR",
        help="gets report.txt and records.tar.gz",
    )
    add("--only", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names))
    add("--seconds", type=float, default=1200, metavar="N", help="the time for all cases (default: 1200)")
    add("--vllm", default="vllm", metavar="PROGRAM", help="the vllm program; '' for none (default: on PATH)")
    add("--pack", type=Path, metavar="FILE.tar.gz", help="only make an archive to carry to another machine")
    add("--python", default="3.12", metavar="VERSION", help="that machine's Python (default: 3.12)")
    add("--processor", default="x86_64", help="and its processor (default: x86_64)")
    return parser.parse_args()


def _run(case: Case, trial: Trial) -> tuple[str, str]:
    trial.readings.case = case.name
    try:
        trial.readings.wait_for_more()
        case.run(trial, case.ranks)
    except GaveUp as why:
        trial.problems.append(str(why))
    except Exception as error:  # One case's bug must not cost the results of the others.
        (trial.folder / "traceback.txt").write_text(traceback.format_exc())
        trial.problems.append(f"the check itself failed: {error!r}")
    finally:
        trial.close()
    notes = trial.notes if trial.machine.gpus else ["on CPUs", *trial.notes]
    if trial.machine.shares_a_gpu(case.ranks):
        notes = ["the ranks share the GPU", *notes]
    return "FAILED" if trial.problems else "ok", "; ".join(trial.problems or notes)


def _check(options: argparse.Namespace, records: Path, say: Callable[[str], None]) -> bool:
    deadline = time.monotonic() + options.seconds
    vllm = shutil.which(options.vllm)
    machine = Machine.find(vllm and os.path.abspath(vllm))
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(machine.gpus).items()) or "no GPU"
    say(f"{gpus}; torch {machine.torch}; Python {platform.python_version()}; Linux {platform.release()}\n")
    say(_ROW.format("Case", "Result", "Time", "Details"))
    model = records.with_name("model")
    model.mkdir()
    write_tiny_model(model, width=256)
    readings, results = Readings(records / "readings.jsonl"), Counter[str]()
    for case in (case for case in CASES if case.name in options.only):
        began = time.monotonic()
        if obstacle := case.obstacle(machine):
            result, details = "skipped", obstacle
        elif began > deadline:
            result, details = "not run", "time ran out; use --only or --seconds"
        else:
            limit = min(deadline, began + _MOST_SECONDS_A_CASE)
            result, details = _run(case, Trial(records / case.name, model, machine, readings, limit))
        results[result] += 1
        say(_ROW.format(case.name, result, f"{time.monotonic() - began:.0f} s", details))
    readings.close()
    say("\n" + ", ".join(f"{count} {result}" for result, count in results.items()) + ".")
    if not machine.gpus:
        say("There is no GPU here, so this says nothing about GPUs.")
    return results.keys() <= {"ok", "skipped"}


def main() -> int:
    options = _options()
    if options.pack:
        pack(options.pack, options.python, options.processor)
        print(f"Wrote {options.pack}, {options.pack.stat().st_size / 2**20:.0f} MiB. On the other machine:")
        print(f"  tar xf {options.pack.name} && gpu-check/scripts/gpu-check")
        return 0
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, open(options.output / "report.txt", "w") as report:

        def say(line: str) -> None:
            for file in (sys.stdout, report):
                print(line, file=file, flush=True)

        records = Path(temporary, "records")
        records.mkdir()
        try:
            return 0 if _check(options, records, say) else 1
        finally:
            with tarfile.open(options.output / "records.tar.gz", "w:gz") as tar:
                tar.add(records, records.name)
            print(f"The journals, logs and raw GPU readings are in {tar.name}.")


sys.exit(main())
