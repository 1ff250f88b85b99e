"""Checks a request in OpenAI's format and turns it into tokens. Whatever passes is safe to run."""

import random
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, NoReturn

import jinja2.sandbox
import msgspec
from msgspec import Meta, Struct
from tokenizers import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16
_Count = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]

# Ignoring one of these would give an answer that the client did not ask for.
_UNSUPPORTED_UNLESS: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "logit_bias": {},
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "tools": [],
    "response_format": {"type": "text"},
}


class BadRequest(Exception):
    pass


class _TextPart(Struct):
    text: str


class _Message(Struct):
    role: str
    content: str | list[_TextPart]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: str | None = None
    prompt: str | list[str | int] = ""
    messages: list[_Message] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    sampling: dict[str, float]
    stops: list[str]
    stream: bool
    stream_usage: bool


class Model:
    """What the core knows of the model, from rank 0's description."""

    def __init__(self, name: str, description: dict[str, Any]) -> None:
        self.name = name
        self.tokenizer = Tokenizer.from_str(description["tokenizer"])
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.end_tokens: list[int | None] = description["end_tokens"]
        self.context_length: int = description["context_length"]
        self._description = description

    def job(self, raw_body: bytes, chat: bool) -> Job:
        body = _parse(raw_body)
        if body.model not in (None, self.name):
            raise BadRequest(f"The only model here is {self.name}")
        prompt = self._chat_tokens(body.messages) if chat else self._prompt_tokens(body.prompt)
        if not prompt:
            raise BadRequest("The prompt is empty")
        if not all(0 <= token < self._description["vocabulary_size"] for token in prompt):
            raise BadRequest("The prompt has a token outside the model's vocabulary")
        room = self.context_length - len(prompt)
        default = room if chat else min(room, _DEFAULT_COMPLETION_TOKENS)
        max_tokens = body.max_completion_tokens or body.max_tokens or default
        if not 1 <= max_tokens <= room:
            raise BadRequest(
                f"The prompt ({len(prompt)} tokens) and max_tokens exceed the limit of {self.context_length}"
            )
        return Job(
            prompt,
            max_tokens,
            sampling={
                "temperature": 1.0 if body.temperature is None else body.temperature,
                "top_p": body.top_p or 1.0,
                "seed": random.getrandbits(63) if body.seed is None else body.seed,
            },
            stops=[body.stop] if isinstance(body.stop, str) else body.stop or [],
            stream=bool(body.stream),
            stream_usage=bool(body.stream_options and body.stream_options.include_usage),
        )

    def _prompt_tokens(self, prompt: str | list[str | int]) -> list[int]:
        match prompt:
            case str(text) | [str(text)]:
                return list(self.tokenizer.encode(text).ids) if text else []
        tokens = [token for token in prompt if isinstance(token, int)]
        if len(tokens) < len(prompt):
            raise BadRequest("Send one prompt per request")
        return tokens

    def _chat_tokens(self, messages: list[_Message]) -> list[int]:
        if not self._description["chat_template"]:
            raise BadRequest("This model has no chat template: use /v1/completions")
        if not messages:
            raise BadRequest("There are no messages")
        templates = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            text = templates.from_string(self._description["chat_template"]).render(
                self._description["special_tokens"],
                messages=[{"role": message.role, "content": _text_of(message)} for message in messages],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=datetime.now().strftime,
            )
        except Exception as error:  # The template is the model's own program, and can raise anything.
            raise BadRequest(f"The model's chat template refused the messages: {error}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


def _parse(raw_body: bytes) -> _Body:
    try:
        fields = msgspec.json.decode(raw_body, type=dict[str, Any])
        body = msgspec.convert(fields, _Body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadRequest(f"Invalid request: {error}") from None
    for name, harmless in _UNSUPPORTED_UNLESS.items():
        if fields.get(name) not in (None, harmless):
            raise BadRequest(f"The built-in engine does not support `{name}`")
    return body


def _text_of(message: _Message) -> str:
    content = message.content
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _refuse(reason: str) -> NoReturn:
    raise BadRequest(reason)
