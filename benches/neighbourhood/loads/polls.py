"""Requests that wait for records."""

from __future__ import annotations

import asyncio

from suite.rig import MIB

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


@load(OVER_KAFKA, OVER_WIRE, partitions=10_000, short=True)
async def wide_polls(run: Run) -> None:
    """300 long polls of 10,000 partitions each."""
    request = run.protocol.fetch(await run.topic(10_000), 0, MIB, 2000, 10_000)
    clients = run.size(300, 100)
    await run.crowd(clients, request, lambda it: run.protocol.records(it, 10_000), by_size=True)
