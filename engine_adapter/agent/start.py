"""What runs as an interpreter starts: it leaves the agent dormant unless the process's role is plain."""

from __future__ import annotations

import atexit
import os
import sys

from .. import protocol
from . import imports

# Importing a package on the left loads the hook table on the right.
TABLES = {
    "subprocess": "engine_adapter.agent.children",
    "multiprocessing": "engine_adapter.agent.multiprocessing_hooks",
    "torch": "engine_adapter.agent.torch_hooks",
    "huggingface_hub": "engine_adapter.agent.hub_hooks",
    "vllm": "engine_adapter.vllm.hooks",
}
_VLLM_SERVERS = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry")

# The role that the supervisor launched this process in, if it did.
launched_as: str | None = None
_installed = False
_loaded: set[str] = set()


def install() -> None:
    global _installed, launched_as
    if _installed:
        return
    _installed = True
    launched_as = os.environ.pop(protocol.ROLE_VARIABLE, None)
    # Registered first, so that it runs after all of the engine's own exit handlers.
    atexit.register(_finish)
    sys.meta_path.insert(0, imports.Finder())
    for package, table in TABLES.items():
        imports.before_import(package, lambda table=table: load_table(table))  # type: ignore[misc]

    if command := _vllm_server_command():
        from ..vllm.hooks_identity import introduce_server

        introduce_server(command)
    elif launched_as and not _parent_is_a_wrapper():
        _introduce_launched()
    elif launched_as and sys.argv[:1] != ["-c"]:
        # A wrapper script may run other Python programs before the real one.
        imports.before_import("torch", _introduce_launched)


def load_table(name: str) -> None:
    if name not in _loaded:
        _loaded.add(name)
        __import__(name)
        sys.modules[name].install()


def _introduce_launched() -> None:
    from .identity import introduce, plain_identity
    from .process import agent

    if not agent.forked:
        introduce(plain_identity())


def _parent_is_a_wrapper() -> bool:
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as file:
            return f"\0{protocol.ROLE_VARIABLE}=".encode() in b"\0" + file.read()
    except OSError:
        return True


def _vllm_server_command() -> list[str] | None:
    program, *arguments = sys.argv or [""]
    if program == "-m":
        module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        if module in _VLLM_SERVERS or (module == "vllm.entrypoints.cli.main" and arguments[:1] == ["serve"]):
            return [sys.executable, "-m", module, *arguments]
    elif os.path.basename(program) == "vllm" and arguments[:1] == ["serve"]:
        return [program, *arguments]
    return None


def _finish() -> None:
    if "engine_adapter.agent.exits" in sys.modules:
        sys.modules["engine_adapter.agent.exits"].finish()
