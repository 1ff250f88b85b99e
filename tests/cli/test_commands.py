"""The `supervise` program itself, as a process."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from engine_supervisor.config.checks import check_settings
from engine_supervisor.config.load import load_settings
from engine_supervisor.errors import UsageError

SUPERVISE = [sys.executable, "-m", "engine_supervisor"]
HF_TOKEN = "hf_" + "aB3" * 11
TRACEBACK = 'Traceback (most recent call last):\n  File "engine.py", line 3, in load\n    load()\n'


@pytest.fixture
def env(tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SUPERVISE_")}
    return inherited | {"SUPERVISE_STATE_DIR": str(tmp_path / "state"), "SUPERVISE_LISTEN": "127.0.0.1:0"}


@pytest.fixture
def supervise(tmp_path, env):
    def supervise(line, stdin="", **variables):
        return subprocess.run(
            [*SUPERVISE, *shlex.split(line)],
            input=stdin,
            env=env | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )

    return supervise


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "nothing to run"),
        ({"command": "no-such-engine"}, "'no-such-engine' is not on PATH"),
        ({"command": "sh", "env": ["PATH=/nowhere"]}, r"is not on PATH \(/nowhere\)"),
        ({"command": "./missing"}, "does not exist"),
        ({"command": "./worker.py"}, "is not executable"),
        ({"command": "worker.py"}, "write ./worker.py"),
        ({"command": "/"}, "is a folder"),
        ({"command": ["vllm serve m"]}, "take the quotes off"),
        ({"command": "HF_HOME=/x vllm serve m"}, "use --env"),
        ({"command": "docker run --gpus all image"}, "inside the container"),
        ({"command": "sudo /usr/bin/podman container run image"}, "inside the container"),
        ({"command": "vllm serve m", "tp": "2"}, "starts its own workers"),
        ({"command": "env A=1 torchrun w.py", "tp": "2"}, "starts its own workers"),
        ({"command": "sh", "core": "sh"}, "give --tp too"),
        ({"command": "sh", "tp": "2", "core": "no-such-core"}, "cannot run --core"),
        ({"command": "sh", "on-incident": "no-such-pager"}, "cannot run on-incident"),
        ({"command": "sh", "model": "m"}, "takes no command"),
        ({"model": "m", "no-agent": True}, "cannot go with --no-agent"),
        ({"model": "m", "engine-port": "8780"}, "cannot both use port 8780"),
        ({"command": "sh", "ready-url": "http://127.0.0.1:1/", "ready-when": "started"}, "keep one"),
        ({"command": "sh", "nnodes": "2", "node-rank": "2"}, "must be below --nnodes 2"),
        ({"command": "sh", "nnodes": "2", "tp": "3"}, "spread evenly"),
        ({"command": "sh", "token": "pässword"}, "printable ASCII"),
    ],
)
def test_settings_that_cannot_work(flags, message, tmp_path, env, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "worker.py").touch()
    with pytest.raises(UsageError, match=message):
        check_settings(load_settings(flags, {"HOME": str(tmp_path)}), env)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --stall-timeout soon -- touch launched", "--stall-timeout: expected a duration"),
        ("run --config missing.toml -- touch launched", "cannot read the configuration file"),
        ("run --engine-port 9000 -- touch launched", "need --model"),
        ("run -- 'vllm serve m --api-key open-sesame'", "--api-key ***"),
        ("explain", "no run has ended"),
        ("explain missing.log", "cannot read missing.log"),
        ("explain .", "is a folder"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(supervise, tmp_path, line, message):
    result = supervise(line)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("line", ["status", "status --watch", "stop"])
def test_with_no_supervisor(supervise, line):
    result = supervise(line)
    assert (result.returncode, result.stdout) == (1, "")
    assert "no supervisor is running" in result.stderr


@pytest.mark.parametrize("line", ["--help", "status"])
def test_quick_commands_load_nothing_heavy(supervise, line):
    imports = supervise(line, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    loaded = {entry.rpartition("|")[2].strip() for entry in imports}
    assert "msgspec" in loaded
    assert loaded & {"asyncio", "zmq", "psutil", "structlog", "torch", "yaml"} == set()


def test_explain_reads_a_file_or_a_pipe_and_masks_it(supervise, tmp_path):
    log = f"{TRACEBACK}ValueError: {HF_TOKEN} and open-sesame were refused\n"
    (tmp_path / "engine.log").write_text(log)
    for source in ("engine.log", "-", "/dev/stdin"):
        result = supervise(f"explain {source} --json", stdin=log, VLLM_API_KEY="open-sesame")
        assert result.returncode == 0
        assert json.loads(result.stdout)["error"] == "ValueError: *** and *** were refused"


def test_explain_knows_the_causes_of_the_configuration_and_prints_on_any_terminal(supervise, tmp_path):
    (tmp_path / "c.toml").write_text('[[causes]]\nname = "licence"\nsigns = ["licence expir"]')
    log = f"{TRACEBACK}RuntimeError: licence expirée\n"
    result = supervise("explain - --config c.toml", stdin=log, PYTHONIOENCODING="ascii")
    assert result.stdout.startswith("FAILED")
    assert "[licence" in result.stdout.splitlines()[0]


def test_the_commands_act_on_a_running_supervisor_and_find_its_run_afterwards(supervise, env, tmp_path):
    def wait_for(state):
        deadline = time.monotonic() + 60
        while (status := json.loads(supervise("status --json").stdout or "{}")).get("state") != state:
            assert daemon.poll() is None and time.monotonic() < deadline, status
        return status

    # With no `--`, the engine's own options must still reach it.
    options = ["--ready-when", "started", "--drain-delay", "0", "sh", "-c", "exec sleep 600"]
    daemon = subprocess.Popen([*SUPERVISE, "run", *options], env=env, cwd=tmp_path)
    try:
        running = wait_for("ready")
        table = supervise("status").stdout
        assert table.startswith("READY")
        assert str(running["processes"][0]["pid"]) in table
        assert supervise("drain").returncode == 0
        wait_for("draining")
        assert supervise("resume").returncode == 0
        wait_for("ready")
        assert supervise("stop").returncode == 0
        assert daemon.wait(60) == 0
    finally:
        daemon.terminate()
        daemon.wait(60)
    assert "supervise explain" in supervise("status").stderr
    for source in ("", running["run"], "state", f"state/runs/{running['run']}"):
        assert supervise(f"explain {source}").stdout.startswith("OK")
