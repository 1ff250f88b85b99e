"""Reports exceptions, and catches those that nothing else does."""

import itertools
import os
import sys
import threading
import traceback
from types import TracebackType

from .process import agent, safely

_ACK_SECONDS = 1.0
_MAX_CHARACTERS = 64_000
_MAX_HARMLESS = 200
_AGENT_FOLDER = os.path.dirname(__file__) + os.sep

_harmless = itertools.count()
_last_fatal: tuple[int, str | None] = (0, "")
_installed = False


def report_fatal(error: BaseException) -> None:
    """Returns once the supervisor has the error, so that it arrives ahead of the failures that it causes."""
    global _last_fatal
    if not isinstance(error, Exception) or not agent.identity or agent.link is None:
        return
    if agent.stopping:
        report_harmless(error)
        return
    fields = _describe(error)
    # One exception passes several hooks on its way out. Keeping it would keep its tensors.
    if (id(error), fields["exception"]) != _last_fatal:
        _last_fatal = (id(error), fields["exception"])
        agent.failed = True
        agent.spans.return_to_failure(_chain(error))
        agent.link.deliver("error", {**fields, "fatal": True}, _ACK_SECONDS)


def report_harmless(error: BaseException | None) -> None:
    if isinstance(error, Exception) and agent.identity and next(_harmless) < _MAX_HARMLESS:
        agent.report("error", **_describe(error), fatal=False)


def install() -> None:
    global _installed
    if _installed:
        return
    _installed = True
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def in_main_thread(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
        # Libraries also call the hook just to print an exception; the interpreter sets `last_value` first.
        safely(report_fatal if error is getattr(sys, "last_value", None) else report_harmless, error)
        main_hook(kind, error, entry)

    def in_other_thread(details: threading.ExceptHookArgs) -> None:
        safely(report_harmless, details.exc_value)
        thread_hook(details)

    sys.excepthook, threading.excepthook = in_main_thread, in_other_thread


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and id(error) not in map(id, chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _describe(error: Exception) -> dict[str, str | None]:
    details = traceback.TracebackException.from_exception(error)
    details.stack[:] = [frame for frame in details.stack if not frame.filename.startswith(_AGENT_FOLDER)]
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    last = details.stack[-1] if details.stack else None
    return {
        "exception": _shorten(f"{name}: {details}" if str(details) else name),
        "traceback": _shorten("".join(details.format())),
        "where": f"{os.path.basename(last.filename)}:{last.lineno} in {last.name}" if last else None,
    }


def _shorten(text: str) -> str:
    # Even if every character needs a six-byte escape, two such texts fit in one message.
    keep = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:keep]}\n[...]\n{text[-keep:]}"
