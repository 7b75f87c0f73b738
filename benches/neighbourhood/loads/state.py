"""Tables that grow: topics, partitions, groups, commits, producers and transactional ids."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator

from suite.rig import MIB

from .. import kafka, wire
from ..batches import ZSTD, batch, bomb, record
from ..link import BadAnswerError, Link, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load

WIDTH = 1000


async def until_refused(
    run: Run,
    request: Callable[[int], bytes],
    errors: Callable[[bytes], set[int]],
    refusal: int,
    connections: int,
) -> int:
    """Sends numbered requests until one gets the error `refusal`. Gives how many got none."""
    taken, is_refused = 0, False

    def requests() -> Iterator[bytes]:
        for number in itertools.count():
            if is_refused or run.outcome.failed:
                return
            yield request(number)

    def check(reply: bytes) -> None:
        nonlocal taken, is_refused
        codes = errors(reply)
        kafka.no_errors(codes - {refusal})
        taken, is_refused = taken + (not codes), is_refused or bool(codes)

    await run.each(run.kafka, requests(), check, connections)
    return taken


async def fill_partitions(run: Run) -> int:
    made, link = 0, await run.wire.dial()
    for size in 10_000, 1000:
        try:
            while True:
                await link.call(wire.create_topic(f"{run.name}-wide-{made}", size), keep=0)
                made += size
        except BadAnswerError as error:
            expect("limit_exceeded" in str(error), str(error))
    return made


@load(OVER_KAFKA, alone=True)
async def full_state(run: Run) -> None:
    """Producers, commits, transactional ids and partitions, each until it is refused."""
    topic = await run.topic(WIDTH)
    await run.begin()
    await fill_state(run, topic)


@load(OVER_WIRE, alone=True)
async def full_memory(run: Run) -> None:
    """The state is full and 11,000 long polls wait, beside large writes, bombs and readers."""
    topic, (idle, bombs) = await run.topic(WIDTH), await run.topics(2)
    large = batch([record(run.random.randbytes(4_000_000))])
    await run.fill(topic, large, 8)
    await fill_state(run, topic)
    links = await run.wire.dial_many(11_000)
    for link in links:
        await link.send(wire.fetch(idle, 0, MIB, 300_000))
    await run.reach("long_polls", len(links))
    await run.together(
        [
            run.crowd(12, wire.publish(topic, large), wire.published),
            run.crowd(8, wire.publish(bombs, bomb(ZSTD)), wire.published),
            run.crowd(20, wire.fetch(topic, 0, 4 * MIB), OVER_WIRE.records, by_size=True),
        ]
    )


async def fill_state(run: Run, topic: str) -> None:
    one = [record(b"")]

    def new_producers(number: int) -> bytes:
        ids = range(1 + number * WIDTH, 1 + (number + 1) * WIDTH)
        return kafka.produce(topic, [batch(one, producer=it) for it in ids])

    producers = await until_refused(
        run, new_producers, lambda it: kafka.produce_errors(it, WIDTH), kafka.POLICY_VIOLATION, 4
    )
    commits = await until_refused(
        run,
        lambda number: kafka.commit(f"{run.name}-{number}", topic, WIDTH),
        lambda reply: kafka.commit_errors(reply, WIDTH),
        kafka.INVALID_COMMIT_OFFSET_SIZE,
        4,
    )
    ids = await until_refused(
        run,
        lambda number: kafka.init_producer(f"{run.name}-{number}"),
        lambda reply: {reply[5]} - {0},
        kafka.POLICY_VIOLATION,
        256,
    )
    partitions = WIDTH + await fill_partitions(run)
    run.note(
        f"took {producers * WIDTH:,} producers, {commits * WIDTH:,} commits, "
        f"{ids:,} transactional ids and {partitions:,} partitions"
    )


@load(OVER_KAFKA, alone=True)
async def many_groups(run: Run) -> None:
    """New groups make their first commit, until one is refused."""
    topic = await run.topic()
    await run.begin()
    groups = await until_refused(
        run,
        lambda number: kafka.commit(f"{run.name}-{number}", topic, 1),
        lambda reply: kafka.commit_errors(reply, 1),
        kafka.INVALID_COMMIT_OFFSET_SIZE,
        128,
    )
    run.note(f"took {groups:,} groups")


@load(OVER_KAFKA, partitions=5000, short=True)
async def many_topics(run: Run) -> None:
    """5,000 topics in one request, which has 2 s."""
    request = kafka.create_topics(f"{run.name}-{number}" for number in range(5000))
    await run.begin()
    start = time.monotonic()
    kafka.topics_changed(await run.once(run.kafka, request), 5000)
    took = time.monotonic() - start
    (run.outcome.misses if took > 2 else run.outcome.notes).append(f"took {took:.2f} s")
    await run.stay()


@load(OVER_KAFKA, partitions=22_000)
async def topic_churn(run: Run) -> None:
    """Four clients create and delete topics: one of 10,000 partitions, or 1,000 of one."""

    async def churn(link: Link, number: int) -> None:
        count, partitions = (1000, 1) if number % 2 else (1, 10_000)
        names = [f"{run.name}-{number}-{it}" for it in range(count)]
        listed = kafka.array(map(kafka.text, names))
        delete = kafka.request(kafka.DELETE_TOPICS, 0, listed, kafka.int32(120_000))
        create = kafka.create_topics(names, partitions)
        while run.is_on():
            for request in create, delete:
                kafka.topics_changed(await link.call(request), count)

    links = await run.kafka.dial_many(4)
    await run.begin()
    await run.together(map(churn, links, range(4)))
