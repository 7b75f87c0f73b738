"""Kafka's requests that several loads send, in versions that have no tagged fields."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

from .link import Reader, expect

PRODUCE, FETCH, LIST_OFFSETS, METADATA = 0, 1, 2, 3
OFFSET_COMMIT, OFFSET_FETCH, JOIN_GROUP, LEAVE_GROUP, SYNC_GROUP = 8, 9, 11, 13, 14
DESCRIBE_GROUPS, LIST_GROUPS, CREATE_TOPICS, DELETE_TOPICS = 15, 16, 19, 20
INIT_PRODUCER_ID, ADD_PARTITIONS_TO_TXN, END_TXN = 22, 24, 26
DESCRIBE_CONFIGS, DESCRIBE_LOG_DIRS = 32, 35
INVALID_COMMIT_OFFSET_SIZE, POLICY_VIOLATION = 28, 44
NULL = b"\xff\xff"


def request(api: int, version: int, *parts: bytes) -> bytes:
    size = 10 + sum(map(len, parts))
    return b"".join([struct.pack(">ihhih", size, api, version, 0, -1), *parts])


def int32(value: int) -> bytes:
    return value.to_bytes(4, signed=True)


def text(value: str) -> bytes:
    return len(value).to_bytes(2) + value.encode()


def blob(value: bytes) -> bytes:
    return int32(len(value)) + value


def array(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return int32(len(listed)) + b"".join(listed)


def of_topic(topic: str, partitions: Iterable[bytes]) -> bytes:
    return array([text(topic) + array(partitions)])


def error_codes(reply: bytes, count: int, size: int, code_at: int = 4, start: int = 0) -> set[int]:
    """The errors of one topic's `count` partitions, whose answers have `size` bytes each."""
    reader = Reader(reply)
    reader.take(start + 4)
    reader.text()
    expect(reader.number(4) == count, "partitions are missing")
    return set(reader.take(count * size)[code_at + 1 :: size]) - {0}


def no_errors(codes: set[int]) -> None:
    expect(not codes, f"Kafka errors {codes}")


def produce(topic: str, batches: Sequence[bytes], first: int = 0) -> bytes:
    """A batch for each partition from `first` on, with acks=all."""
    partitions = (int32(first + number) + blob(it) for number, it in enumerate(batches))
    return request(PRODUCE, 7, NULL, struct.pack(">hi", -1, 30_000), of_topic(topic, partitions))


def produce_errors(reply: bytes, count: int) -> set[int]:
    return error_codes(reply, count, 30)


def produced(reply: bytes, count: int = 1) -> int:
    """The offset of the last partition's batch."""
    no_errors(produce_errors(reply, count))
    return int.from_bytes(reply[-28:-20])


def fetch(topic: str, offset: int, size: int, wait_ms: int = 0, partitions: int = 1) -> bytes:
    head = struct.pack(">iiiibii", -1, wait_ms, 1, size, 0, 0, -1)
    each = (struct.pack(">iiqqi", it, -1, offset, -1, size) for it in range(partitions))
    return request(FETCH, 10, head, of_topic(topic, each), array([]))


def to_records(reader: Reader, count: int = 1) -> int:
    """Reads a Fetch reply up to the records of its last partition, and gives their size."""
    reader.take(4)
    reader.no_error()
    reader.take(8)
    reader.text()
    expect(reader.number(4) == count, "partitions are missing")
    size = 0
    for _ in range(count):
        reader.take(size + 4)
        reader.no_error()
        reader.take(24)
        reader.take(16 * reader.number(4))
        size = max(reader.number(4), 0)
    return size


def commit(group: str, topic: str, partitions: int, metadata: str = "") -> bytes:
    """Offset 0, from outside the group."""
    each = (struct.pack(">iq", it, 0) + text(metadata) for it in range(partitions))
    head = text(group) + int32(-1) + text("") + struct.pack(">q", -1)
    return request(OFFSET_COMMIT, 2, head, of_topic(topic, each))


def commit_errors(reply: bytes, count: int) -> set[int]:
    return error_codes(reply, count, 6)


def create_topics(names: Iterable[str], partitions: int = 1) -> bytes:
    shape = struct.pack(">ihii", partitions, -1, 0, 0)
    return request(CREATE_TOPICS, 0, array(text(it) + shape for it in names), int32(120_000))


def topics_changed(reply: bytes, count: int) -> None:
    """Checks a reply to CreateTopics or DeleteTopics."""
    reader = Reader(reply)
    expect(reader.number(4) == count, "topics are missing")
    for _ in range(count):
        reader.text()
        reader.no_error()


def init_producer(transactional_id: str) -> bytes:
    return request(INIT_PRODUCER_ID, 0, text(transactional_id), int32(60_000))
