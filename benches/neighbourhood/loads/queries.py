"""Requests that carry no records, but name or describe very many things."""

from __future__ import annotations

import asyncio
import json
import struct

from .. import kafka, wire
from ..batches import batch, record
from ..link import Link, Reader, expect
from ..load import OVER_KAFKA, OVER_WIRE, Check, Run, load
from ..nodes import METRICS


async def ask_metadata(run: Run, clients: int, topics: int) -> None:
    names = await run.topics(topics, 10_000)

    def check(reply: bytes) -> None:
        reader = Reader(reply)
        for _ in reader.array():
            reader.take(4), reader.text(), reader.take(4), reader.text()
        reader.take(4)
        expect(reader.number(4) == topics, "topics are missing")
        for _ in names:
            reader.no_error()
            reader.text(), reader.take(1)
            expect(reader.number(4) == 10_000, "partitions are missing")
            for _ in range(10_000):
                reader.no_error()
                reader.take(8), reader.take(4 * reader.number(4)), reader.take(4 * reader.number(4))

    request = kafka.request(kafka.METADATA, 1, kafka.array(map(kafka.text, names)))
    await run.crowd(clients, request, check, by_size=True)


@load(OVER_KAFKA, partitions=90_000, short=True)
async def metadata_wide(run: Run) -> None:
    """200 Metadata requests at once, each for 90,000 partitions."""
    await ask_metadata(run, run.size(200, 100), topics=run.size(9, 3))


@load(OVER_KAFKA, partitions=10_000)
async def metadata_many(run: Run) -> None:
    """500 Metadata requests at once, each for 10,000 partitions."""
    await ask_metadata(run, 500, topics=1)


@load(OVER_WIRE, partitions=10_000, short=True)
async def describe_topic(run: Run) -> None:
    """300 DESCRIBE_TOPIC at once, each for 10,000 partitions."""

    def check(reply: bytes) -> None:
        expect(len(json.loads(reply)["partitions"]) == 10_000, "partitions are missing")

    request = wire.request(wire.DESCRIBE_TOPIC, topic=await run.topic(10_000))
    await run.crowd(run.size(300, 100), request, check, by_size=True)


@load(OVER_KAFKA)
async def unknown_topics(run: Run) -> None:
    """30 Metadata requests at once, each of 8 MB: 131,000 topics that do not exist."""
    names = kafka.array(kafka.text(f"{number:060}") for number in range(131_000))

    def check(reply: bytes) -> None:
        expect(reply.count(b"\0\3\0\x3c0") == 131_000, "topics are missing")

    await run.crowd(30, kafka.request(kafka.METADATA, 4, names, b"\0"), check, by_size=True)


@load(OVER_KAFKA, partitions=10_000)
async def list_offsets(run: Run) -> None:
    """100 ListOffsets at once, for the end of 10,000 partitions or for a time in each."""
    topic = await run.topic(10_000)
    records = kafka.produce(topic, [batch([record(b"timed")])] * 10_000)
    kafka.produced(await run.once(run.kafka, records), 10_000)

    def request(time: int) -> bytes:
        each = (struct.pack(">iq", it, time) for it in range(10_000))
        return kafka.request(kafka.LIST_OFFSETS, 1, kafka.int32(-1), kafka.of_topic(topic, each))

    def check(reply: bytes) -> None:
        kafka.no_errors(kafka.error_codes(reply, 10_000, 22))

    await run.together([run.crowd(95, request(-1), check), run.crowd(5, request(1), check)])


@load(OVER_WIRE, partitions=10_000)
async def listings(run: Run) -> None:
    """100 each of METADATA, LIST_OFFSETS and DESCRIBE at once, on 10,000 partitions."""
    topic = await run.topic(10_000)

    def has(mark: bytes) -> Check:
        return lambda reply: expect(reply.count(mark) >= 10_000, "partitions are missing")

    marks = {wire.METADATA: b":", wire.LIST_OFFSETS: b"hwm=", wire.DESCRIBE: b"leader"}
    await run.together(
        run.crowd(100, wire.request(command, topic=topic), has(mark), by_size=True)
        for command, mark in marks.items()
    )


@load(OVER_KAFKA, partitions=2000)
async def describe_configs(run: Run) -> None:
    """50 DescribeConfigs at once, each for 2,000 topics."""
    names = await run.topics(2000)

    def check(reply: bytes) -> None:
        expect(reply.count(kafka.text("cleanup.policy")) == len(names), "configs are missing")

    topics = kafka.array(b"\2" + kafka.text(it) + kafka.int32(-1) for it in names)
    await run.crowd(50, kafka.request(kafka.DESCRIBE_CONFIGS, 0, topics), check, True)


@load(OVER_KAFKA, partitions=90_000)
async def log_dirs(run: Run) -> None:
    """50 DescribeLogDirs at once, on 90,000 partitions."""
    await run.topics(9, 10_000)

    def check(reply: bytes) -> None:
        reader, partitions = Reader(reply[4:]), 0
        for _ in reader.array():
            reader.no_error()
            reader.text()
            for _ in reader.array():
                reader.text()
                partitions += len(reader.take(21 * reader.number(4))) // 21
        expect(partitions >= 90_000, "partitions are missing")

    await run.crowd(50, kafka.request(kafka.DESCRIBE_LOG_DIRS, 0, kafka.int32(-1)), check, True)


@load(OVER_KAFKA, partitions=100)
async def scrapes(run: Run) -> None:
    """8 clients read the metrics without a pause, while 2,000 groups lag on 100 partitions."""
    topic = await run.topic(100)
    await run.once(run.kafka, kafka.produce(topic, [batch([record(b"lag")])] * 100))
    await run.commit(topic, groups=2000, partitions=100)

    async def scrape() -> None:
        while run.is_on():
            reader, writer = await asyncio.open_connection(run.kafka.host, METRICS)
            writer.write(b"GET /metrics HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n")
            page = await reader.read()
            writer.close()
            expect(page.startswith(b"HTTP/1.1 200") and b"millrace_groups" in page, "no metrics")
            Link.answered += 1

    await run.begin()
    await run.together(scrape() for _ in range(8))
