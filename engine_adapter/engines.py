"""The known engines, and the launchers of ranks. A new engine lists its command and log format here."""

import os
import re
from collections.abc import Mapping, Sequence

from .command import EngineCommand
from .invocation import unwrap
from .llamacpp import command as llamacpp
from .llamacpp.log_format import FORMAT as LLAMACPP_LOG
from .sglang import command as sglang
from .sglang.log_format import FORMAT as SGLANG_LOG
from .vllm import command as vllm
from .vllm.log_format import FORMAT as VLLM_LOG

_RECOGNISERS = (vllm.recognise, sglang.recognise, llamacpp.recognise)
LOG_FORMATS = (VLLM_LOG, SGLANG_LOG, LLAMACPP_LOG)
# In start-up or after a failure, these answer a stop with nothing but delay and misleading errors.
STOP_ONLY_WHILE_SERVING = ("vllm",)
_LAUNCHERS = (
    ("torchrun",),
    ("torch.distributed.run",),
    ("torch.distributed.launch",),
    ("accelerate", "launch"),
    ("accelerate-launch",),
    ("accelerate.commands.launch",),
    ("mpirun",),
    ("mpiexec",),
    ("deepspeed",),
    ("deepspeed.launcher.runner",),
    ("ray", "start"),
)


def recognise(
    argv: Sequence[str], env: Mapping[str, str], cwd: str | os.PathLike[str] | None = None
) -> EngineCommand | None:
    """None for a command of no known engine. Reads the engine's own configuration file, if it names one."""
    invocation = unwrap(argv, env, None if cwd is None else os.fspath(cwd))
    if invocation is None:
        return None
    return next(filter(None, (recogniser(invocation) for recogniser in _RECOGNISERS)), None)


def starts_own_workers(argv: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether starting this command once per rank would be a mistake."""
    invocation = unwrap(argv, env)
    if invocation is None:
        return False
    words = (invocation.program, *invocation.args)
    if any(words[: len(launcher)] == launcher for launcher in _LAUNCHERS):
        return True
    engine = recognise(argv, env)
    return engine is not None and engine.starts_own_workers


def is_ray_node(argv: Sequence[str], env: Mapping[str, str]) -> bool:
    invocation = unwrap(argv, env)
    return invocation is not None and (invocation.program, *invocation.args[:1]) == ("ray", "start")


def replaces_lost_ranks(argv: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether the command is a launcher that copes with the end of a rank by itself."""
    invocation = unwrap(argv, env)
    if invocation is None or invocation.program not in ("torchrun", "torch.distributed.run"):
        return is_ray_node(argv, env)
    return bool(re.search(r"(^| )--max[-_]restarts[ =][1-9]", " ".join(invocation.args)))
