"""Writes a remedy from the catalogue's sentences, to fit the engine, the phase, the flags and the facts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from .model import Cause, Component, EngineCause, EngineCauses, NewerSetting, Phrases

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
# A frame further out than this only called the code that failed.
_FRAMES_OF_A_COMPONENT = 12
_NUMBER = re.compile(r"\d{0,9}\.?\d{1,20}")
# Frames of packages, of Python itself, and of code that torch or Triton wrote.
_INSTALLED = ("-packages/", "/lib/python", "/lib64/python", '"<', "torch", "triton", ".pyx", ".pxi")
_NOT_SET = ("", "false", "none")


class Situation:
    """All that a condition can test. The phase is one of the facts."""

    def __init__(self, facts: Mapping[str, str], flags: Mapping[str, str] | None = None) -> None:
        self.facts = facts
        self.flags = {name: value for name, value in (flags or {}).items() if value.lower() not in _NOT_SET}

    def holds(self, condition: str) -> bool:
        """All of its terms must: `fact`, `fact=a|b`, `--flag` or `--flag>0.5`, each maybe after `!`."""
        return all(self._term(term.lstrip("!")) != term.startswith("!") for term in condition.split())

    def first(self, cases: Mapping[str, T]) -> T | None:
        return next((value for condition, value in cases.items() if self.holds(condition)), None)

    def _term(self, term: str) -> bool:
        if ">" in term:
            flag, _, limit = term.partition(">")
            number = _NUMBER.fullmatch(self.flags.get(flag[2:], ""))
            return number is not None and float(number[0]) > float(limit)
        name, _, wanted = term.partition("=")
        value = self.flags.get(name[2:]) if name.startswith("--") else self.facts.get(name)
        return value in wanted.split("|") if wanted else bool(value)


class Remedies:
    def __init__(self, general: Phrases, engines: Mapping[str, EngineCauses]) -> None:
        self.general, self.engines = general, engines

    def write(self, cause: Cause, situation: Situation, frames: Sequence[str]) -> str | None:
        engine = self.engines.get(situation.facts.get("engine", ""), EngineCauses())
        own = engine.causes.get(cause.name, EngineCause())
        lacking = _lacking(engine, situation.facts.get("release"))
        words: dict[str, str] = {}
        for phrases in (self.general, engine):
            words |= phrases.words
            for condition, more in phrases.words_when.items():
                words |= more if situation.holds(condition) else {}
        # An engine imports its parts whether or not their settings turn them on.
        importing = situation.holds("phase=import")
        parts = [part for part in engine.components if part.last_resort or not importing]
        if component := _component_of(frames, [*parts, *self.general.components]):
            told = {
                "component": component.name,
                "specific_component": "" if component.last_resort else "1",
                "component_remedy": _join(component.remedy, situation, words, lacking),
            }
            if component.last_resort and _is_outside(frames[-1], component):
                told |= {"component": words["outside_code"], "component_remedy": words["outside_remedy"]}
            situation = Situation({**situation.facts, **told}, situation.flags)
        fitted = situation.first(own.remedy_when) or situation.first(cause.remedy_when)
        sentences = [*cause.remedy_lead, *(fitted or own.remedy or cause.remedy)]
        return _join(sentences, situation, words, lacking) or None


def _component_of(frames: Sequence[str], components: Sequence[Component]) -> Component | None:
    """The innermost frame that belongs to a known component decides."""
    inner = list(reversed(frames[-_FRAMES_OF_A_COMPONENT:]))
    last_in_torch = next((frame for frame in inner if "/torch/" in frame), "")
    if "/torch/_ops.py" in last_in_torch:
        # Compiled code only called this operator, as the model would have.
        inner = [frame for frame in inner if "/torch/_inductor/" not in frame]
    found = [c for frame in inner for c in components if any(place in frame for place in c.frames)]
    return min(found, key=lambda component: component.last_resort, default=None)


def _is_outside(frame: str, caller: Component) -> bool:
    return not any(place in frame for place in (*_INSTALLED, *caller.frames))


def _lacking(engine: EngineCauses, release: str | None) -> list[NewerSetting]:
    number = tuple(map(int, release.split("."))) if release else None
    return [setting for setting in engine.newer_settings if number and number < setting.since]


def _join(
    sentences: Iterable[str], situation: Situation, words: Mapping[str, str], lacking: Sequence[NewerSetting]
) -> str:
    """Leaves out a sentence that names a setting which this release lacks and has no older name for."""
    filled = [text for sentence in sentences if (text := _fill(sentence, situation, words))]
    for setting in lacking:
        if setting.before:
            filled = [text.replace(setting.name, setting.before) for text in filled]
        filled = [text for text in filled if setting.name not in text]
    return " ".join(filled)


def _fill(sentence: str, situation: Situation, words: Mapping[str, str]) -> str | None:
    """None where a placeholder has no value. A fact's text is put in as it is, braces and all."""
    parts = _PLACEHOLDER.split(sentence)
    for index in range(1, len(parts), 2):
        value = _value(parts[index], situation, words)
        if value is None:
            return None
        parts[index] = value
    return "".join(parts)


def _value(placeholder: str, situation: Situation, words: Mapping[str, str]) -> str | None:
    if placeholder.startswith("?"):
        return "" if situation.holds(placeholder[1:]) else None
    if placeholder.startswith("+"):
        return None if placeholder[1:] in situation.flags else f"--{placeholder[1:]}"
    if placeholder.startswith("--"):
        now = situation.flags.get(placeholder[2:])
        return f"{placeholder} (now {now})" if now else placeholder
    return situation.facts.get(placeholder) or _fill(words.get(placeholder, ""), situation, words) or None
