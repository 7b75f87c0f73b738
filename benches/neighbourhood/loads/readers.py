"""Readers of many records: slow ones, frozen ones, and ones that drain a backlog."""

from __future__ import annotations

import asyncio

from suite.rig import MIB

from .. import kafka
from ..batches import batch, record
from ..link import Link, Reader, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load

BATCH_RECORDS = 256
# Enough of a reply for its errors and the size of its records.
HEAD = 200


async def backlog(run: Run, mib: int) -> tuple[int, int]:
    """Fills the load's topic. Gives the size of each batch, and their number."""
    one = batch([record(run.random.randbytes(1000)) for _ in range(BATCH_RECORDS)])
    await run.fill(await run.topic(), one, 4 * mib)
    return len(one), 4 * mib


@load(OVER_KAFKA, OVER_WIRE, short=True)
async def slow_readers(run: Run) -> None:
    """12 readers take 2 Mbit/s each, with three fetches of 4 MiB outstanding."""
    size, _ = await backlog(run, 16)
    request = run.protocol.fetch(run.name, 0, 4 * MIB, 0, 1)

    async def read(link: Link) -> None:
        await link.send(request * 3)
        for _ in range(3):
            left = await link.reply_size() - HEAD
            records = run.protocol.to_records(Reader(await link.read(HEAD)), 1)
            expect(records >= size, "a reply has no records")
            while left and run.is_on():
                await link.skip(step := min(left, 12_500))
                await asyncio.sleep(0.05)
                left -= step
            await link.skip(left)

    links = await run.listener.dial_many(12, window=64 << 10)
    await run.begin()
    await run.together(map(read, links))


@load(OVER_KAFKA, OVER_WIRE, short=True)
async def frozen_readers(run: Run) -> None:
    """400 readers ask for 4 MiB four times, and read nothing. The broker may close them."""
    await backlog(run, 16)
    links = await run.listener.dial_many(run.size(400, 150), window=16 << 10)
    await run.begin()
    for link in links:
        offset = BATCH_RECORDS * run.random.randrange(48)
        await link.send(run.protocol.fetch(run.name, offset, 4 * MIB, 0, 1) * 4)
    await run.stay()


@load(OVER_KAFKA, OVER_WIRE, ack_ratio=2)
async def drain(run: Run) -> None:
    """Four readers go through a backlog of 256 MiB as fast as they can, again and again."""
    size, count = await backlog(run, 256)
    requests = [
        run.protocol.fetch(run.name, BATCH_RECORDS * it, 4 * MIB, 0, 1) for it in range(count)
    ]
    drained = 0

    async def read(link: Link) -> None:
        nonlocal drained
        number = run.random.randrange(count)
        while run.is_on():
            records = run.protocol.to_records(Reader(await link.call(requests[number], HEAD)), 1)
            expect(records >= size, "a reply has no records")
            number, drained = (number + records // size) % count, drained + records

    links = await run.listener.dial_many(4)
    await run.begin()
    start = asyncio.get_running_loop().time()
    await run.together(map(read, links))
    run.note(f"{drained / 1e6 / (asyncio.get_running_loop().time() - start):.0f} MB/s")


@load(OVER_KAFKA, short=True)
async def queued_queries(run: Run) -> None:
    """Four clients send a query of 7 MB behind a long poll, while another writes large records."""
    topic, idle = await run.topic(), (await run.topics(1, 1))[0]
    poll = kafka.fetch(idle, 0, MIB, wait_ms=600_000)
    names = kafka.array(kafka.text(f"{it:0>240}") for it in range(29_000))
    write = kafka.produce(topic, [batch([record(bytes(4_000_000))])])
    links = await run.kafka.dial_many(4)
    await run.begin()
    queued = (link.send(poll + kafka.request(kafka.DESCRIBE_GROUPS, 0, names)) for link in links)
    await run.together([*queued, run.crowd(1, write, kafka.produced)])
