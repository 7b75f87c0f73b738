"""Wire v2's requests that several loads send."""

from __future__ import annotations

import json
import struct

from suite.raw import fields, frame

from .kafka import array, blob
from .link import Reader, expect

ELECT_LEADER, CONSUME, DESCRIBE = 9, 11, 25
JOIN_GROUP, LEAVE_GROUP, LIST_GROUPS, LIST_OFFSETS, METADATA = 15, 17, 23, 24, 44
PUBLISH_RECORDS, FETCH_RECORDS, CREATE_TOPIC = 0x4000, 0x4001, 0x4002
DESCRIBE_TOPIC, DESCRIBE_GROUP, FIND_RECORDS = 0x4004, 0x4005, 0x4200
RESET_GROUP, DELETE_GROUP, POP, CONFIGURE_QUEUE = 0x4006, 0x4007, 0x4300, 0x4304


def request(command: int, **named: str | int | bytes) -> bytes:
    texts = {name: str(it) if isinstance(it, int) else it for name, it in named.items()}
    return frame(command, fields(**texts))


def text(value: str) -> bytes:
    return blob(value.encode())


def words(reply: bytes) -> dict[str, str]:
    """The pairs of an `OK` line."""
    return {key: value for key, _, value in (it.partition("=") for it in reply.decode().split())}


def create_topic(topic: str, partitions: int, settings: dict[str, str] | None = None) -> bytes:
    chosen = json.dumps(settings or {})
    return request(CREATE_TOPIC, topic=topic, partitions=partitions, settings=chosen)


def publish(topic: str, batch: bytes) -> bytes:
    """To the first partition, with acks=all and no producer id."""
    return frame(PUBLISH_RECORDS, struct.pack(">HBB", 1, 2, 0) + text(topic) + bytes(24) + batch)


def messages(topic: str, values: list[bytes]) -> bytes:
    """The payload of PUBLISH: a batch in the SDKs' own format."""
    place = text(topic) + bytes(4)
    each = array(blob(struct.pack(">HQ", 2, 0) + place + bytes(8) + blob(it)) for it in values)
    return b"CBV2\0\2\0\0" + place + text("all") + bytes(16) + each


def messages_published(reply: bytes) -> None:
    expect(b'"OK"' in reply, repr(reply[:200]))


def published(reply: bytes) -> int:
    expect(len(reply) == 8, "no offset")
    return int.from_bytes(reply)


def fetch(
    topic: str, offset: int, size: int, wait_ms: int = 0, partitions: int = 1, where: str = ""
) -> bytes:
    each = array(text(topic) + struct.pack(">IQ", it, offset) for it in range(partitions))
    condition = text("") + text(where) if where else b""
    return frame(FETCH_RECORDS, struct.pack(">HII", 1, wait_ms, size) + each + condition)


def to_records(reader: Reader, count: int = 1) -> int:
    """Reads a FETCH_RECORDS reply up to the records of its last partition, and gives their size."""
    expect(reader.number(4) == count, "partitions are missing")
    size = 0
    for _ in range(count):
        reader.take(size)
        reader.blob()
        if reader.take(5)[4]:
            expect(False, f"a partition has the error {Reader(reader.blob()).blob().decode()}")
        reader.take(24)
        size = reader.number(4)
    return size
