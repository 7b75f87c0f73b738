"""Reads for which the broker must open batches that are far larger once expanded."""

from __future__ import annotations

import json

from suite.rig import MIB

from .. import wire
from ..batches import CODECS, GZIP, batch, bomb, record
from ..link import Link, Reader, expect
from ..load import OVER_WIRE, Run, load

# As many comparisons and headers as a filter may have. No record passes.
CONDITION = " OR ".join(f"h{number % 32} = {number}" for number in range(128))


async def expanding_topic(run: Run) -> str:
    topic = await run.topic()
    await run.fill(topic, batch([record(b"", b"key")] * 100_000, GZIP), 1)
    for codec in CODECS.values():
        await run.fill(topic, bomb(codec), 1)
    return topic


@load(OVER_WIRE)
async def filters(run: Run) -> None:
    """8 fetches with the largest filter, over tiny records and millions of headers."""
    topic = await expanding_topic(run)

    def check(reply: bytes) -> None:
        expect(not run.protocol.records(reply), "a record passed")
        expect(int.from_bytes(reply[-12:-4]) > 0, "the fetch made no progress")

    await run.crowd(8, wire.fetch(topic, 0, MIB, where=CONDITION), check)


@load(OVER_WIRE)
async def find(run: Run) -> None:
    """16 searches for a key, over the same batches."""
    topic = await expanding_topic(run)

    async def search(link: Link) -> None:
        cursor: dict[str, str] = {}
        while run.is_on():
            request = wire.request(wire.FIND_RECORDS, topic=topic, key="absent", **cursor)
            page = json.loads(await link.call(request))
            expect(not page["matches"] and not await link.receive(), "a record was found")
            cursor = {"cursor": page["cursor"]} if page["cursor"] else {}

    links = await run.wire.dial_many(16)
    await run.begin()
    await run.together(map(search, links))


@load(OVER_WIRE)
async def consume(run: Run) -> None:
    """40 CONSUME requests, whose records the broker rewrites, from each of the same batches."""
    topic = await expanding_topic(run)

    def check(reply: bytes) -> None:
        reader = Reader(reply)
        reader.take(8), reader.blob(), reader.take(4), reader.blob(), reader.take(16)
        expect([reader.blob() for _ in reader.array()], "a reply has no records")

    requests = (
        wire.request(wire.CONSUME, topic=topic, partition=0, offset=offset, member="reader")
        for offset in (90_000, 100_000, 100_006, 100_008, 100_014)
    )
    await run.together(run.crowd(8, it, check, by_size=True) for it in requests)


@load(OVER_WIRE, partitions=17)
async def pop_bombs(run: Run) -> None:
    """16 queue groups each take the records of compressed batches, one at a time."""
    topic = await run.topic()
    for codec in CODECS.values():
        await run.fill(topic, bomb(codec), 4)

    async def work(link: Link, number: int) -> None:
        request = wire.request(wire.POP, topic=topic, group=f"{topic}-{number}", wait_ms=30_000)
        for _ in range(64):
            expect(await link.call(request, keep=1), "a POP got nothing")
            if not run.is_on():
                return

    links = await run.wire.dial_many(16)
    await run.begin()
    await run.together(map(work, links, range(16)))
