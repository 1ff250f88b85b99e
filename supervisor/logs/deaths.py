"""Reads the lines that say that a process ended."""

import re
import signal

from msgspec.structs import replace

from ..core.documents.verdict import Culprit
from ..core.events.output import DeathLogged
from .death_formats import BASH_SIGNALS
from .formats import FORMATS
from .lines import Line, identify

_DEATHS = [death for form in FORMATS for death in form.deaths]
_SHELL_SIGNALS = BASH_SIGNALS | {"Aborted": 6, "IOT": 6, "Floating": 8, "killed": 9, "abort": 6}
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_VIEWER = re.compile(
    rf"(?:  |\d (?:{'|'.join(BASH_SIGNALS)}) ?(?:\(core dumped\) )?)"
    r"(?:tail|head|gzip|tar|watch|less|h?top|nvtop|nvidia-smi|gpustat|sleep)(?: [^|;&]{0,300})?$"
)
# faulthandler writes a signal's name apart from these words. Python's own errors name a function there.
_TORN_CRASH = re.compile(
    r"Fatal Python error:(?! (?:Aborted|Segm|Bus e|Illegal|Floating|Py|[_a-z]\w{1,80}: ))"
)
_CRASH_WORDS = re.compile(r"(?:Fatal Python error: ){1,64}(Aborted|Segmentation fault)")
_TEXT_LENGTH = 500


def death_in(text: str, from_outside: bool) -> DeathLogged | None:
    """An engine cannot report its own end: a "Killed" that it logs is some compiler's."""
    for death in _DEATHS:
        if death.text not in text or (death.whole_engine and (not from_outside or is_of_a_viewer(text))):
            continue
        if found := re.search(death.pattern, text):
            groups = found.groupdict()
            who = Line("", groups.get("name") or death.name, groups.get("pid"), groups.get("rank"))
            code, signal_name = status_of(groups, from_shell=death.whole_engine)
            process = replace(identify(who, None) or Culprit(), exit_code=code, signal=signal_name)
            return DeathLogged(text=text[:_TEXT_LENGTH], process=process, whole_engine=death.whole_engine)
    return None


def is_a_torn_crash(text: str) -> bool:
    """Whether ranks crash at once here, so that a lone "Aborted" can be one's word and not the shell's."""
    return _TORN_CRASH.search(text) is not None


def untorn(text: str) -> str:
    """The first line of a crash, without the other ranks' words that fell into it."""
    return f"Fatal Python error: {found[1]}" if (found := _CRASH_WORDS.match(text)) else text


def is_of_a_viewer(text: str) -> bool:
    """A shell gives the command that died, which may be one that only ran beside the engine."""
    return _VIEWER.search(text) is not None


def status_of(groups: dict[str, str | None], *, from_shell: bool) -> tuple[int | None, str | None]:
    """An exit code and a signal's name, from the ways in which parents print them."""
    if sent := groups.get("signal"):
        if sent.startswith("SIG"):
            return None, sent
        return None, _SIGNAL_NAMES.get(_SHELL_SIGNALS.get(sent) or int(sent))
    if waited := groups.get("status"):
        exit_code, number = divmod(int(waited), 256)
        return (None, _SIGNAL_NAMES.get(number % 128)) if number else (exit_code, None)
    if (code := groups.get("code")) is None:
        return None, None
    status = int(code)
    number = -status if status < 0 else status - 128 if from_shell else 0
    return (None, _SIGNAL_NAMES[number]) if number in _SIGNAL_NAMES else (status, None)
