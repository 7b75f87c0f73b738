"""Large groups, many groups, and wide commits and transactions."""

from __future__ import annotations

import asyncio
import json
import struct

from .. import kafka, wire
from ..kafka import array, blob, int32, text
from ..link import Link, Reader, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load

REBALANCE_IN_PROGRESS, CONCURRENT_TRANSACTIONS = 27, 51


@load(OVER_KAFKA, connections=2000)
async def rebalances(run: Run) -> None:
    """A Kafka group of 1,900 members, with over 3 MB of metadata, rebalances again and again."""
    group = text(await run.topic())
    assignment = blob(bytes(2) + array([]) + blob(bytes(800)))
    generations = {0}

    async def member(link: Link) -> None:
        name, generation = text(""), 0
        while run.is_on():
            # Changed metadata makes every join start a rebalance.
            subscription = bytes(2) + array([group]) + blob(generation.to_bytes(800))
            protocols = text("consumer") + array([text("range") + blob(subscription)])
            join = kafka.request(kafka.JOIN_GROUP, 1, group, int32(60_000) * 2, name, protocols)
            reader = Reader(await link.call(join))
            reader.no_error()
            generation, _, _ = reader.number(4), reader.text(), reader.text()
            name = text(reader.text().decode())
            members = [(reader.text(), reader.blob())[0] for _ in reader.array()]
            plan = array(text(it.decode()) + assignment for it in members)
            sync = kafka.request(kafka.SYNC_GROUP, 0, group, int32(generation), name, plan)
            reply = await link.call(sync)
            is_whole = reply == bytes(2) + assignment
            expect(is_whole or reply[1] == REBALANCE_IN_PROGRESS, f"Kafka error {reply[1]}")
            generations.add(generation)
            await asyncio.sleep(0.2)
        if generation:
            Reader(await link.call(kafka.request(kafka.LEAVE_GROUP, 0, group, name))).no_error()

    links = await run.kafka.dial_many(1900)
    await run.begin()
    await run.together(map(member, links))
    run.note(f"{max(generations)} generations")


@load(OVER_WIRE, partitions=10_000)
async def joins(run: Run) -> None:
    """A Wire v2 group on 10,000 partitions grows to 950 members, and 40 more come and go."""
    topic, staying = await run.topic(10_000), iter(range(950))
    join = wire.request(wire.JOIN_GROUP, topic=topic, group=topic, member="member")

    async def client(link: Link) -> None:
        while run.is_on():
            name = wire.words(await link.call(join, keep=100))["member"]
            if next(staying, None) is None:
                await link.call(
                    wire.request(wire.LEAVE_GROUP, topic=topic, group=topic, member=name)
                )

    links = await run.wire.dial_many(40)
    await run.begin()
    await run.together(map(client, links))


@load(OVER_KAFKA, partitions=10_000)
async def wide_commits(run: Run) -> None:
    """50 OffsetCommit and 50 OffsetFetch at once, each for 10,000 partitions."""
    topic = await run.topic(10_000)
    (group,) = await run.commit(topic, groups=1, partitions=10_000)

    def committed(reply: bytes) -> None:
        kafka.no_errors(kafka.commit_errors(reply, 10_000))

    def fetched(reply: bytes) -> None:
        kafka.no_errors(kafka.error_codes(reply, 10_000, 16, code_at=14))

    fetch = kafka.request(kafka.OFFSET_FETCH, 2, text(group), int32(-1))
    commit = kafka.commit(group, topic, 10_000)
    await run.together([run.crowd(50, commit, committed), run.crowd(50, fetch, fetched)])


@load(OVER_KAFKA, OVER_WIRE, partitions=10_000)
async def list_groups(run: Run) -> None:
    """100 clients list 9,000 groups. 20 more describe them all, or over Wire v2 a wide one."""
    topic = await run.topic(10_000)
    groups = await run.commit(topic, groups=9000, partitions=1)
    (wide,) = await run.commit(topic, groups=1, partitions=10_000)

    def has_all(reply: bytes) -> None:
        expect(reply.count(topic.encode()) >= len(groups), "groups are missing")

    def has_partitions(reply: bytes) -> None:
        expect(len(json.loads(reply)["partitions"]) == 10_000, "partitions are missing")

    if run.protocol is OVER_WIRE:
        listing = wire.request(wire.LIST_GROUPS)
        describe, check = wire.request(wire.DESCRIBE_GROUP, group=wide), has_partitions
    else:
        listing = kafka.request(kafka.LIST_GROUPS, 0)
        describe, check = kafka.request(kafka.DESCRIBE_GROUPS, 0, array(map(text, groups))), has_all
    await run.together(
        [run.crowd(100, listing, has_all, True), run.crowd(20, describe, check, True)]
    )


@load(OVER_KAFKA, partitions=8000)
async def wide_transactions(run: Run) -> None:
    """Six producers each add 8,000 partitions to a transaction and commit it, again and again."""
    partitions = kafka.of_topic(await run.topic(8000), map(int32, range(8000)))

    async def producer(link: Link, number: int) -> None:
        name = f"{run.name}-{number}"
        reader = Reader((await link.call(kafka.init_producer(name)))[4:])
        reader.no_error()
        identity = text(name) + reader.take(struct.calcsize(">qh"))
        add = kafka.request(kafka.ADD_PARTITIONS_TO_TXN, 0, identity, partitions)
        end = kafka.request(kafka.END_TXN, 0, identity, b"\1")
        while run.is_on():
            codes = kafka.error_codes(await link.call(add), 8000, 6, start=4)
            # The last transaction's markers may still be on their way.
            if codes != {CONCURRENT_TRANSACTIONS}:
                kafka.no_errors(codes)
                Reader((await link.call(end))[4:]).no_error()

    links = await run.kafka.dial_many(6)
    await run.begin()
    await run.together(map(producer, links, range(6)))
