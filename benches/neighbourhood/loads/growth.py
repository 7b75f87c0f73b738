"""Changes to topics and groups that are as wide, or among as many, as the limits allow."""

from __future__ import annotations

import itertools
import time

from .. import kafka, wire
from ..batches import batch, record
from ..link import Link, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load


async def delete(run: Run, names: list[str]) -> None:
    listed = kafka.array(map(kafka.text, names))
    request = kafka.request(kafka.DELETE_TOPICS, 0, listed, kafka.int32(120_000))
    kafka.topics_changed(await run.once(run.kafka, request), len(names))


@load(OVER_KAFKA, alone=True)
async def widest_topic(run: Run) -> None:
    """A topic of 99,000 partitions is created, joined by a group, committed to and deleted."""
    await run.begin()
    while run.is_on():
        (topic,) = await run.topics(1, 99_000)
        await run.commit(topic, 1, 99_000)
        join = wire.request(wire.JOIN_GROUP, topic=topic, group=topic, member="member")
        for _ in range(3):
            await run.once(run.wire, join)
        await delete(run, [topic])


@load(OVER_KAFKA, alone=True)
async def full_catalog(run: Run) -> None:
    """Beside 49,000 topics, 100 clients each create and delete one, again and again."""
    await run.topics(49_000, 2)
    changes = itertools.count()

    async def churn(link: Link, number: int) -> None:
        name = f"{run.name}-own-{number}"
        listed = kafka.array([kafka.text(name)])
        removal = kafka.request(kafka.DELETE_TOPICS, 0, listed, kafka.int32(120_000))
        while run.is_on():
            for request in kafka.create_topics([name]), removal:
                kafka.topics_changed(await link.call(request), 1)
                next(changes)

    links = await run.kafka.dial_many(100)
    await run.begin()
    await run.together(map(churn, links, range(100)))
    run.note(f"made {next(changes):,} changes")


@load(OVER_KAFKA, alone=True)
async def deleted_commits(run: Run) -> None:
    """A topic is deleted in which 15,000 groups have ten commits each."""
    topic = await run.topic(10)
    await run.commit(topic, 15_000, 10)
    await run.begin()
    start = time.monotonic()
    await delete(run, [topic])
    run.note(f"took {time.monotonic() - start:.2f} s")
    await run.stay()


@load(OVER_WIRE, alone=True)
async def widest_reset(run: Run) -> None:
    """A group is reset on 99,000 partitions, described and deleted, again and again."""
    topic = await run.topic(99_000)
    await run.begin()
    while run.is_on():
        reset = wire.request(wire.RESET_GROUP, group=topic, topic=topic, to="latest")
        await run.once(run.wire, reset)
        described = await run.once(run.wire, wire.request(wire.DESCRIBE_GROUP, group=topic))
        expect(described.count(b'"committed"') == 99_000, "commits are missing")
        await run.once(run.wire, wire.request(wire.DELETE_GROUP, group=topic))


@load(OVER_WIRE, alone=True)
async def deleted_queues(run: Run) -> None:
    """A topic is deleted on which 9,000 queue groups each hold a lease."""
    topic = await run.topic()
    await run.fill(topic, batch([record(b"job")]), 1)
    groups = [{"topic": topic, "group": f"{topic}-{number}"} for number in range(9000)]
    settings = (wire.request(wire.CONFIGURE_QUEUE, **it) for it in groups)
    await run.each(run.wire, settings, len, connections=64)
    pops = (wire.request(wire.POP, invisible_ms=600_000, **it) for it in groups)
    await run.each(run.wire, pops, lambda it: expect(b"job" in it, "no message"), connections=64)
    await run.begin()
    await delete(run, [topic])
    await run.stay()
