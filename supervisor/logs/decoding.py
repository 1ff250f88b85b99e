"""Turns a log, however it was saved, into UTF-8."""

import codecs
import itertools
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from ..errors import UsageError
from .reader import BLOCK_BYTES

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
_SAMPLE_BYTES = 4096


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
    start, blocks = _peek(itertools.dropwhile(lambda block: not block.strip(b"\0\t\n\r "), blocks))
    start = start.strip(b"\0").removeprefix(codecs.BOM_UTF8)[:_SAMPLE_BYTES]
    if not start.strip():
        raise UsageError("The log is empty: there is nothing to explain.")
    if len(start.translate(None, _CONTROL)) < 0.95 * len(start):
        raise UsageError("The input is binary, not a text log.")
    return (block.replace(b"\0", b"") for block in blocks)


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
