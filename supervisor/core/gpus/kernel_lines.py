"""Reads the NVIDIA driver's kernel lines (Xid, SXid, "fallen off the bus"), live and for `explain`."""

import re
from dataclasses import dataclass

from .faults import Meaning, switch_meaning, xid_meaning

# Every line that is read here holds one of these.
CUES = ("NVRM: Xid (", ": SXid (", "fallen off the bus")

_PCI = r"(?:(?P<domain>[0-9a-f]{4,8}):)?(?P<bus>[0-9a-f]{2}):(?P<device>[0-9a-f]{2})"
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_PCI}(?:\.\d)?(?: GPU-I:(?P<instance>\d{{1,9}}))?[^)]*\): "
    r"(?P<code>\d{1,9}),? ?(?P<text>.*)",
    re.IGNORECASE,
)
_OFF_THE_BUS = re.compile(
    rf"NVRM: .{{0,80}}?\b{_PCI}(?!:[0-9a-f]).{{0,200}}fallen off the bus", re.IGNORECASE
)
# The lines that follow one of these repeat its code, with only registers for text.
_SXID = re.compile(
    rf"nvidia-nvswitch\d+: SXid \((?:PCI:)?{_PCI}[^)]*\): (?P<code>\d{{1,9}}), (?P<text>(?:Non-)?fatal\b.*)",
    re.IGNORECASE,
)
_XID_OFF_THE_BUS = 79
# Under MPS the line names the server, whose fault can be that of any of its clients.
_PROGRAM = re.compile(r"\bpid=(\d{1,9}), name=(?!nvidia-cuda-mps)")


@dataclass(frozen=True)
class DriverLine:
    """`pci` is the domain (None if the line gives none), bus and device of a GPU, or of an NVSwitch."""

    pci: tuple[int | None, int, int]
    code: int
    text: str
    instance: int | None = None
    switch: bool = False

    @property
    def meaning(self) -> Meaning:
        return switch_meaning(self.code, self.text) if self.switch else xid_meaning(self.code, self.text)

    def is_about(self, pci: tuple[int, int, int] | None) -> bool:
        return pci is not None and self.pci[0] in (None, pci[0]) and self.pci[1:] == pci[1:]


def read_driver_line(line: str, *, prefixed: bool = False) -> DriverLine | None:
    """With `prefixed`, other text may come first, such as a time or a host's name."""

    def find(pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.search(line) if prefixed else pattern.match(line)

    if match := find(_XID):
        instance = int(match["instance"]) if match["instance"] else None
        return DriverLine(_pci(match), int(match["code"]), match["text"], instance)
    if match := find(_SXID):
        return DriverLine(_pci(match), int(match["code"]), match["text"], switch=True)
    if match := find(_OFF_THE_BUS):
        return DriverLine(_pci(match), _XID_OFF_THE_BUS, "GPU has fallen off the bus.")
    return None


def program_in(text: str | None) -> int | None:
    """The pid of the program that an Xid's text names."""
    return int(match[1]) if (match := _PROGRAM.search(text or "")) else None


def _pci(match: re.Match[str]) -> tuple[int | None, int, int]:
    domain = int(match["domain"], 16) if match["domain"] else None
    return domain, int(match["bus"], 16), int(match["device"], 16)
