"""Requests that carry no records, but name or describe very many things."""

from __future__ import annotations

import json

from .. import kafka, wire
from ..link import Reader, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load


async def ask_metadata(run: Run, clients: int, topics: int) -> None:
    names = [f"{run.name}-{number}" for number in range(topics)]
    for name in names:
        kafka.topics_changed(await run.once(run.kafka, kafka.create_topics([name], 10_000)), 1)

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
