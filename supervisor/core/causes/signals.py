"""Gives a fatal signal its cause."""

from msgspec.structs import replace

from ..documents.verdict import Culprit, Finding


def classify_signal(culprit: Culprit) -> Finding:
    """What the signal that ended a process says by itself."""
    killed = Finding(
        cause="killed", confidence="certain", culprit=culprit, what=f"was killed by {culprit.signal}"
    )
    match culprit.signal:
        case "SIGSEGV":
            return replace(killed, cause="segfault", what="crashed with SIGSEGV")
        case "SIGFPE":
            return replace(killed, cause="segfault", what="crashed with SIGFPE")
        case "SIGILL":
            return replace(
                killed, cause="cpu-illegal-instruction", confidence="likely", what="died of SIGILL"
            )
        case "SIGBUS":
            return replace(killed, cause="shm-too-small", confidence="likely", what="died of SIGBUS")
        case "SIGABRT":
            return replace(killed, what="aborted with SIGABRT", facts={"aborted": "1"})
        case "SIGXCPU" | "SIGXFSZ" | "SIGSYS":
            return replace(killed, facts={"limit": culprit.signal})
        case "SIGKILL":
            return replace(killed, confidence="likely", facts={"oom_possible": "1"})
    return killed
