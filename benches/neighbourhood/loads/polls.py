"""Requests that wait for records, and records that wait for their time."""

from __future__ import annotations

import asyncio
import time

from suite.rig import MIB

from .. import wire
from ..batches import CHECKSUM_AT, batch, record
from ..link import expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load


@load(OVER_KAFKA, OVER_WIRE, connections=14_001, short=True)
async def woken_polls(run: Run) -> None:
    """One record wakes 14,000 long polls, again and again."""
    topic, protocol = await run.topic(), run.protocol
    one = batch([record(run.random.randbytes(100))])
    producer, *links = await run.listener.dial_many(run.size(14_000, 5_000) + 1)
    await run.begin()
    offset = 0
    while run.is_on():
        request = protocol.fetch(topic, offset, MIB, 30_000, 1)
        for link in links:
            await link.send(request)
        while await run.metric("long_polls") < len(links) and run.is_on():
            await asyncio.sleep(0.1)
        offset = protocol.produced(await producer.call(protocol.produce(topic, one))) + 1
        for link in links:
            expect((await link.receive()).endswith(one[CHECKSUM_AT:]), "a poll missed its record")


@load(OVER_WIRE, OVER_KAFKA, partitions=10_000, short=True)
async def wide_polls(run: Run) -> None:
    """300 long polls of 10,000 partitions each."""
    request = run.protocol.fetch(await run.topic(10_000), 0, MIB, 2000, 10_000)
    clients = run.size(300, 100)
    await run.crowd(clients, request, lambda it: run.protocol.records(it, 10_000), by_size=True)


@load(OVER_WIRE, partitions=2, connections=10_001)
async def waiting_pops(run: Run) -> None:
    """10,000 POPs wait, and one batch has a message for each, again and again."""
    topic = await run.topic()
    await run.once(run.wire, wire.request(wire.POP, topic=topic, group=topic))
    pop = wire.request(wire.POP, topic=topic, group=topic, wait_ms=100_000, invisible_ms=600_000)
    producer, *links = await run.wire.dial_many(10_001)
    publish = wire.publish(topic, batch([record(b"job")] * len(links)))
    await run.begin()
    # A group may have 100,000 leases.
    for _ in range(10):
        for link in links:
            await link.send(pop)
        await run.reach("queue_waiters", len(links))
        wire.published(await producer.call(publish))
        for link in links:
            expect(b"job" in await link.receive(), "a POP got nothing")
        if not run.is_on():
            return


@load(OVER_KAFKA)
async def due_timers(run: Run) -> None:
    """500,000 delayed records fall due in the same millisecond."""
    topic, due = await run.topic(1, {"delayed_delivery": "true"}), time.time() + 2
    headers = [(b"millrace-deliver-at", b"%d" % (1000 * due))]
    await run.fill(topic, batch([record(b"due", headers=headers)] * 4000), 125)
    await asyncio.sleep(due - time.time() - 0.3)
    await run.begin()
    await run.reach("timers_fired_total", 500_000)
