"""Turns a log, however it was saved, into UTF-8."""

import codecs
import itertools
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from ..errors import UsageError
from .reader import BLOCK_BYTES
from .trace import HEADER

_GZIP = b"\x1f\x8b"
_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = bytes(byte for byte in range(32) if byte not in b"\a\b\t\n\v\f\r\x1b")
_BLANK = b"\0\t\n\r "
_SAMPLE_BYTES = 4096
_REVERSED_BLOCKS = 64


def text_blocks(stream: BinaryIO) -> Iterator[bytes]:
    start, blocks = _peek(iter(lambda: stream.read(BLOCK_BYTES), b""))
    if start.startswith(_GZIP):
        start, blocks = _peek(_gunzip(blocks))
    for magic, archive in _ARCHIVES.items():
        if start.startswith(magic):
            raise UsageError(f"The input is a {archive} file, not a text log: unpack it first.")
    if encoding := _wide_encoding(start):
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, errors="replace"))
    # A log that was truncated while it was being written begins with a hole of zero bytes.
    start, blocks = _peek(itertools.dropwhile(lambda block: not block.strip(_BLANK), blocks))
    start = start.removeprefix(codecs.BOM_UTF8).strip(_BLANK)[:_SAMPLE_BYTES]
    if not start:
        raise UsageError("The log is empty: there is nothing to explain.")
    if len(start.translate(None, _CONTROL)) < 0.95 * len(start):
        raise UsageError("The input is binary, not a text log.")
    return _oldest_first(block.replace(b"\0", b"") for block in blocks)


def _oldest_first(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Log viewers export the newest line first. Such a log's tracebacks end with their header."""
    start, blocks = _peek(blocks)
    lines = [line.rstrip() for line in start.splitlines() if line.strip()]
    is_frame = [False, *(b'", line ' in line for line in lines), False]
    headers = [number for number, line in enumerate(lines, 1) if line.endswith(HEADER.encode())]
    if not headers or not all(is_frame[at - 1] and not is_frame[at + 1] for at in headers):
        return blocks
    newest = b"".join(itertools.islice(blocks, _REVERSED_BLOCKS))
    return iter([b"\n".join(reversed(newest.splitlines()))])


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < _SAMPLE_BYTES and (block := next(blocks, None)) is not None:
        start += block
    return start, itertools.chain([start], blocks)


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for encoding, high, low in (
        ("utf-16-le", start[1::2], start[::2]),
        ("utf-16-be", start[::2], start[1::2]),
    ):
        if high.count(0) > 0.7 * len(high) and low.count(0) < 0.05 * len(low):
            return encoding
    return None


def _gunzip(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A file that was cut short still gives what it holds."""
    inflater = zlib.decompressobj(wbits=31)
    for block in blocks:
        while block:
            try:
                yield inflater.decompress(block, BLOCK_BYTES)
            except zlib.error as error:
                raise UsageError(f"The gzip file is damaged: {error}.") from None
            block = inflater.unconsumed_tail
            if inflater.eof:
                block, inflater = inflater.unused_data.lstrip(b"\0"), zlib.decompressobj(wbits=31)
    yield inflater.flush()
