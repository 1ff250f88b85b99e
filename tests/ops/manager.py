"""A real systemd, with the shipped unit installed, that touches nothing of the machine's."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import psutil
import pytest

from ..harness import wait_until
from .programs import run

SHIPPED = Path(__file__).parents[2] / "systemd"
SUPERVISE = Path(sysconfig.get_path("scripts"), "supervise")
BARE_ENVIRONMENT = {"PATH": os.environ["PATH"], "XDG_RUNTIME_DIR": "/run/user"}


def shipped_unit():
    return (SHIPPED / "supervise@.service").read_text().replace("/usr/local/bin/supervise", str(SUPERVISE))


class Manager:
    def __init__(self, home, init):
        self.home = home
        self._enter = ["nsenter", f"--target={init}", "--mount", "--pid", "--cgroup"]

    def run(self, *command, check=True):
        return run(*self._enter, *command, check=check, env=BARE_ENVIRONMENT)

    def systemctl(self, *arguments, check=True):
        return self.run("systemctl", "--user", "--no-pager", "--full", *arguments, check=check)

    def show(self, unit, name):
        return self.systemctl("show", unit, "--value", "--property", name).strip()

    def install(self, name, configuration, overrides):
        """Returns the unit's name."""
        unit = f"supervise@{name}.service"
        (self.home / ".config/supervise" / f"{name}.toml").write_text(configuration)
        drop_ins = self.home / ".config/systemd/user" / f"{unit}.d"
        drop_ins.mkdir()
        # A user manager has no other users, and the test's files are in the machine's /tmp.
        (drop_ins / "test.conf").write_text(
            f"[Service]\nUser=\nPrivateTmp=no\nReadWritePaths=/tmp\n{overrides}\n"
        )
        return unit


def _new_cgroup():
    mounts = [part.mountpoint for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2"]
    if os.geteuid() != 0 or not mounts:
        pytest.skip("a systemd for tests needs root and cgroup v2")
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    cgroup = Path(mounts[0], own, f"supervise-test-{os.getpid()}")
    if subprocess.run(["unshare", "--mount", "--cgroup", "--pid", "--fork", "true"]).returncode:
        pytest.skip("a systemd for tests needs namespaces")
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"a systemd for tests needs a cgroup: {error}")
    return cgroup


@contextlib.contextmanager
def booted(home):
    units = home / ".config/systemd/user"
    units.mkdir(parents=True)
    (home / ".config/supervise").mkdir()
    (units / "supervise@.service").write_text(shipped_unit())
    cgroup = _new_cgroup()
    boot = subprocess.Popen(
        [shutil.which("sh"), Path(__file__).with_name("boot-systemd"), cgroup, home], env=BARE_ENVIRONMENT
    )
    try:
        [init] = wait_until(psutil.Process(boot.pid).children)
        wait_until(Path(f"/proc/{init.pid}/root/run/user/systemd/private").exists)
        yield Manager(home, init.pid)
    finally:
        # The namespace's first process dies with `unshare`, and everything else with it.
        boot.kill()
        boot.wait()
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
