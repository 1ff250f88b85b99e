"""A server with no agent, under a script that outlives it."""

import json
import os
import signal
import sys

import pytest

from tests.harness import blamed, evidence, free_port, request

SERVER = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()
        if os.path.exists("last-act"):
            exec(open("last-act").read())
    def log_message(self, *args):
        pass
print("server", os.getpid(), flush=True)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
OOM = "print('CUDA error: out of memory', flush=True); os.abort()"


@pytest.fixture
def script(supervise, tmp_path):
    """Runs a script in which $SERVE starts the server, until the server has been found."""

    def start(text, hang_timeout=2, **more):
        (tmp_path / "server.py").write_text(SERVER)
        (tmp_path / "serve.sh").write_text(f"cd {tmp_path}; ulimit -c 0\n{text}")
        port = free_port()
        run = supervise(
            *("--no-agent", "--no-generate-probe", "--ready-url", f"http://127.0.0.1:{port}/health"),
            *("--unready-after", 1, "--hang-timeout", hang_timeout, "--", "sh", tmp_path / "serve.sh"),
            env={"SERVE": f"{sys.executable} server.py {port}"},
            **more,
        )
        return run.ready()

    return start


def servers(run):
    return [int(line.split()[1]) for line in run.output.splitlines() if line.startswith("server ")]


def is_mourned(run):
    return any("which answered the ready URL" in text for text in run.status()["warnings"])


@pytest.mark.parametrize(
    ("act", "cause", "how"),
    [
        ("os.kill(os.getpid(), 9)", "killed", "was killed by SIGKILL"),
        ("os.kill(os.getpid(), 11)", "segfault", "was killed by SIGSEGV"),
        ("os._exit(3)", "exited", "exited with status 3"),
        ("os._exit(0)", "exited", "exited with status 0"),
        (OOM, "gpu-oom", "was killed by SIGABRT"),
    ],
)
def test_its_death_is_no_hang(script, tmp_path, act, cause, how):
    # This script never collects its child, so any kernel still has the status.
    run = script("$SERVE & exec sleep 600")
    (tmp_path / "act").write_text(act)
    (tmp_path / "act").rename(tmp_path / "last-act")
    verdict = run.finish(75)
    assert (verdict["cause"], verdict["confidence"]) == (cause, "likely")
    assert [verdict["culprit"]["pid"]] == servers(run)
    assert how in evidence(verdict)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "killed"), (signal.SIGSEGV, "segfault")])
def test_its_death_is_told_at_once_and_at_a_stop(script, number, cause):
    run = script("$SERVE & exec sleep 600", hang_timeout=600)
    os.kill(servers(run)[0], number)
    run.wait(lambda: is_mourned(run), "the warning")
    run.wait_state("unready")
    assert json.loads(request(run.port, "/health")[1])["cause"] == cause
    assert run.stop()["cause"] == cause


def test_a_script_may_start_it_again_and_a_later_hang_is_one(script, tmp_path):
    run = script("$SERVE; while [ ! -e go ]; do sleep 0.1; done; $SERVE; sleep 600", hang_timeout=600)
    os.kill(servers(run)[0], signal.SIGKILL)
    run.wait(lambda: is_mourned(run), "the warning")
    (tmp_path / "go").touch()
    run.wait(lambda: not is_mourned(run), "the second server")
    run.ready()
    (tmp_path / "last-act").write_text("import time; time.sleep(600)")
    run.wait_state("unready")
    verdict = run.stop()
    assert (verdict["cause"], verdict["culprit"]["pid"]) == ("hang", servers(run)[1])


def test_an_error_from_before_its_first_answer_is_not_why_it_died(script, tmp_path):
    run = script(f'{sys.executable} -c "import no_such_kernels"; $SERVE & exec sleep 600')
    (tmp_path / "act").write_text("os._exit(3)")
    (tmp_path / "act").rename(tmp_path / "last-act")
    # Its output alone does not show that it had come up.
    assert run.finish(75, replays=False)["cause"] == "exited"


def test_an_error_from_after_its_death_is_only_evidence(script):
    run = script(f'$SERVE; sleep 1; {sys.executable} -c "import no_such_kernels"; sleep 600', hang_timeout=4)
    os.kill(servers(run)[0], signal.SIGABRT)
    verdict = run.finish(75)
    assert verdict["cause"] in ("killed", "unknown")  # An old kernel loses the status.
    assert "after its end: ModuleNotFoundError" in evidence(verdict)


def test_a_script_that_exits_after_it_does_not_take_the_blame(script, tmp_path):
    run = script("$SERVE & exec timeout 600 sh -c 'while [ ! -e go ]; do sleep 0.1; done'", hang_timeout=600)
    (server,) = servers(run)
    os.kill(server, signal.SIGKILL)
    run.wait(lambda: is_mourned(run), "the warning")
    (tmp_path / "go").touch()
    verdict = run.finish(75)
    assert (blamed(verdict)[0], verdict["culprit"]["pid"]) == ("killed", server)
