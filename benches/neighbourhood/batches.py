"""Kafka's record batches, which both protocols carry, and the four codecs."""

from __future__ import annotations

import gzip
import re
import struct
import time
from collections.abc import Callable, Iterator, Sequence

from suite.crc import crc32c

CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
GZIP, SNAPPY, LZ4, ZSTD = CODECS.values()
# From here on, a batch is served as it was sent.
CHECKSUM_AT = 17


def unsigned(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def varint(value: int) -> bytes:
    return unsigned(value << 1 ^ value >> 63)


def sized(data: bytes | None) -> bytes:
    return varint(-1) if data is None else varint(len(data)) + data


def record(
    value: bytes, key: bytes | None = None, headers: Sequence[tuple[bytes, bytes]] = ()
) -> bytes:
    """What follows a record's offset delta."""
    pairs = b"".join(sized(name) + sized(text) for name, text in headers)
    return sized(key) + sized(value) + varint(len(headers)) + pairs


def empty_headers(count: int, key: bytes | None = None) -> bytes:
    """A record that takes two bytes for each header, all of them zeros."""
    return sized(key) + sized(b"") + varint(count) + bytes(2 * count)


def batch(records: Sequence[bytes], codec: int = 0, producer: int = -1) -> bytes:
    """A producer's batch is its first."""
    body = b"".join(sized(b"\0\0" + varint(delta) + it) for delta, it in enumerate(records))
    now, first = time.time_ns() // 1_000_000, min(producer, 0)
    count = len(records)
    head = struct.pack(">hiqqqhii", codec, count - 1, now, now, producer, first, first, count)
    checked = head + compress(codec, body)
    return struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, crc32c(checked)) + checked


def split(batches: bytes) -> Iterator[tuple[int, bytes]]:
    """Each batch, with its first offset."""
    at = 0
    while at < len(batches):
        offset, size = struct.unpack_from(">qi", batches, at)
        yield offset, batches[at : at + 12 + size]
        at += 12 + size


def compress(codec: int, data: bytes) -> bytes:
    """But for gzip, only runs of zeros shrink. That is all a bomb needs, and takes no library."""
    codecs: list[Callable[[bytes], bytes]] = [bytes, gzip.compress, snappy, lz4, zstd]
    return codecs[codec](data)


def pieces(data: bytes) -> Iterator[tuple[bytes, bool]]:
    """Pieces of 64 KiB at most, and whether each is a run of zeros."""
    for start in range(0, len(data), 1 << 16):
        for number, piece in enumerate(re.split(rb"(\0{64,})", data[start : start + (1 << 16)])):
            if piece:
                yield piece, number % 2 == 1


def snappy(data: bytes) -> bytes:
    out = [unsigned(len(data))]
    for piece, is_run in pieces(data):
        copies = (len(piece) - 1) // 64 if is_run else 0
        literal = piece[: len(piece) - 64 * copies]
        out += [struct.pack("<BH", 61 << 2, len(literal) - 1), literal, b"\xfe\x01\x00" * copies]
    return b"".join(out)


def lz4(data: bytes) -> bytes:
    out = [bytes.fromhex("04224d18604082")]
    for piece, is_run in pieces(data):
        if is_run:
            # One literal, a match at distance 1, and the 12 literals that end a block.
            full, rest = divmod(len(piece) - 32, 255)
            block = b"\x1f\0\x01\0" + b"\xff" * full + bytes([rest, 0xC0]) + bytes(12)
            out += [struct.pack("<I", len(block)), block]
        else:
            out += [struct.pack("<I", len(piece) | 1 << 31), piece]
    return b"".join([*out, bytes(4)])


def zstd(data: bytes) -> bytes:
    out = [bytes.fromhex("28b52ffd0058")]
    for piece, is_run in pieces(data):
        out += [(len(piece) << 3 | is_run << 1).to_bytes(3, "little"), b"\0" if is_run else piece]
    return b"".join([*out, b"\x01\0\0"])


def bomb(codec: int) -> bytes:
    """Four records that expand to nearly 16 MiB, the default limit: headers, then values."""
    return batch([empty_headers(2_000_000, b"key")] * 2 + [record(bytes(4_000_000))] * 2, codec)
