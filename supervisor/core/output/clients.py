"""Knows the errors of a client or a launcher that has lost its server, whose log it often shares."""

import re

from ..events.output import ErrorLogged

# What requests, httpx and aiohttp raise when a server ends in mid-request.
_CUT_OFF = re.compile(
    "RemoteDisconnected|Server disconnected|ChunkedEncodingError|ClientPayloadError|incomplete chunked read"
)
_REFUSED = re.compile(
    r"(?:requests|urllib3?|httpx2?|aiohttp)\..{0,600}Connection refused|openai.APIConnectionError"
)
_OF_A_CHILD = re.compile(
    r"subprocess\.CalledProcessError: .{0,400}(?:vllm|sglang|llama|torchrun|python|\.sh\b)"
    r"|.{0,200}\b(?i:server|vllm|sglang|engine)\b.{0,40} "
    r"(?:exited|died|terminated|crashed|failed to start|did not (?:start|become))\b"
)
_ANOTHER_HOST = re.compile(r"host='(?!localhost'|127\.|0\.0\.0\.0'|::1')")
# An engine that starts again can be refused too: by a hub, a proxy or its cluster's head.
_OF_AN_ENGINE = re.compile(r"/(?:vllm|sglang/srt|huggingface_hub|ray)/")


def is_cut_off(error: str) -> bool:
    return bool(_CUT_OFF.search(error))


def is_refused_here(error: str) -> bool:
    return bool(_REFUSED.match(error)) and not _ANOTHER_HOST.search(error)


def tells_of_its_child(event: ErrorLogged) -> bool:
    is_vague = event.cause is None and event.traceback is not None
    return is_vague and not _is_an_engines(event) and bool(_OF_A_CHILD.match(event.error))


def _is_an_engines(event: ErrorLogged) -> bool:
    return bool(event.process or _OF_AN_ENGINE.search(event.traceback or ""))


def misses_its_server(event: ErrorLogged) -> bool:
    if _is_an_engines(event):
        return False
    return is_cut_off(event.error) or is_refused_here(event.error) or event.cause == "startup-timeout"
