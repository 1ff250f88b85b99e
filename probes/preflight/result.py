"""What a check found."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["ok", "warn", "fail", "unknown"]


@dataclass(frozen=True)
class Result:
    """A failure with a `cause` takes that cause's remedy, filled in with `facts`."""

    outcome: Outcome
    text: str
    remedy: str | None = None
    cause: str | None = None
    facts: dict[str, str] = field(default_factory=dict)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
