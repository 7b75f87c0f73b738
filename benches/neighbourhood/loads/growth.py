"""Changes to topics and groups that are as wide, or among as many, as the limits allow."""

from __future__ import annotations

import itertools
import time

from .. import kafka, wire
from ..link import Link
from ..load import OVER_KAFKA, Run, load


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
