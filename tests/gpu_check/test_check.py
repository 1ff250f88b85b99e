"""`scripts/gpu-check` on CPUs, beside a scripted driver."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.harness import replay
from tests.watch.gpu.fake_nvml import uuid

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"
ON_CPUS = [
    "oom-in-load",
    "illegal-access",
    "spinning-kernel",
    "killed-rank",
    "stopped-rank",
    "standby",
    "serve-tp2",
    "blocked-rank-tp2",
]


def check(folder, *options, env=()):
    variables = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""} | dict(env)
    command = [SCRIPT, "--output", folder, "--vllm", "", *options]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    print(result.stdout, result.stderr)  # Shown if the test failed.
    return result.returncode, {row[0]: row[1] for row in map(str.split, result.stdout.splitlines()) if row}


def test_without_a_gpu_it_runs_what_it_can_and_saves_journals_that_replay(torch_extra, nvml, tmp_path):
    status, results = check(tmp_path, env=nvml.env)
    assert (status, [case for case, result in results.items() if result == "ok"]) == (0, ON_CPUS)
    assert results["oom-in-capture"] == results["vllm-serve"] == "skipped"
    assert "There is no GPU here" in (tmp_path / "report.txt").read_text()
    with tarfile.open(tmp_path / "records.tar.gz") as tar:
        [name] = [
            name for name in tar.getnames() if "stopped-rank" in name and name.endswith("journal.jsonl")
        ]
        (tmp_path / "journal.jsonl").write_bytes(tar.extractfile(name).read())
        readings = [json.loads(line) for line in tar.extractfile("records/readings.jsonl")]
    assert replay(tmp_path / "journal.jsonl")["cause"] == "frozen"
    assert ("killed-rank", uuid(1)) in {(each["case"], each.get("uuid")) for each in readings}


def test_a_wrong_verdict_fails_it(torch_extra, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('broken')")
    status, results = check(tmp_path, "--only", "oom-in-load", env={"PYTHONPATH": str(tmp_path)})
    assert (status, results["oom-in-load"]) == (1, "FAILED")
