"""Clients of RocketMQ's remoting protocol."""

from __future__ import annotations

import asyncio
import itertools
import json
import struct
import zlib
from functools import partial

from suite.remoting import ONEWAY, SEND_BATCH, command, send, split
from suite.rig import MIB

from .. import remoting, wire
from ..batches import batch, lz4, record, zstd
from ..link import Link, expect
from ..load import OVER_REMOTING, Run, load
from ..remoting import BAD_MESSAGE, NONE_MATCHED, NOT_FOUND, answer
from .readers import BATCH_RECORDS, backlog
from .searches import CONDITION, expanding_topic

# A stock consumer has a pull waiting for each of its queues.
WAITING_ON_EACH = 100


@load(OVER_REMOTING, short=True)
async def remoting_pulls(run: Run) -> None:
    """One message wakes 10,000 pulls on 100 connections, again and again."""
    topic, body = await run.topic(), run.random.randbytes(100)
    producer, *links = await run.listener.dial_many(run.size(100, 20) + 1)
    await run.begin()
    for offset in itertools.takewhile(lambda _: run.is_on(), itertools.count()):
        for link in links:
            await link.send(remoting.pull(topic, offset, 60_000) * WAITING_ON_EACH)
        while await run.metric("long_polls") < len(links) * WAITING_ON_EACH and run.is_on():
            await asyncio.sleep(0.1)
        answer(await producer.call(send(topic, body)))
        for link in links * WAITING_ON_EACH:
            expect(body in answer(await link.receive()), "a pull missed its message")


@load(OVER_REMOTING, partitions=2)
async def remoting_pops(run: Run) -> None:
    """10,000 POPs wait on 100 connections, and one batch has a message for each."""
    topic = await run.topic()
    await run.once(run.listener, remoting.pop(topic, 0))
    links = await run.listener.dial_many(100)
    jobs = wire.publish(topic, batch([record(b"job")] * len(links) * WAITING_ON_EACH))
    await run.begin()
    # A group may have 100,000 leases.
    for _ in itertools.takewhile(lambda _: run.is_on(), range(10)):
        for link in links:
            await link.send(remoting.pop(topic, 60_000) * WAITING_ON_EACH)
        await run.reach("queue_waiters", len(links) * WAITING_ON_EACH)
        wire.published(await run.once(run.wire, jobs))
        for link in links * WAITING_ON_EACH:
            expect(b"job" in answer(await link.receive()), "a POP got nothing")


@load(OVER_REMOTING, short=True)
async def remoting_bombs(run: Run) -> None:
    """Bodies in each codec that expand to 4 MB, and others to 64 MB, which must be refused."""
    topic, crowds = await run.topic(), []
    for size, code in (4_000_000, 0), (64_000_000, BAD_MESSAGE):
        zeros = bytes(size)
        for codec, body in enumerate((zlib.compress(zeros), lz4(zeros), zstd(zeros))):
            request = send(topic, body, sys_flag=codec << 8 | 1)
            crowds.append(run.crowd(run.size(8, 2), request, partial(has_code, code)))
    await run.together(crowds)


def has_code(code: int, reply: bytes) -> None:
    answer(reply, code)


@load(OVER_REMOTING)
async def remoting_batches(run: Run) -> None:
    """16 clients send batches of 60,000 messages of one byte, each of which gets an id."""
    item = struct.pack(">i8xiich", 23, 0, 1, b"x", 0)

    def check(reply: bytes) -> None:
        answer(reply)
        expect(split(reply)[1]["msgId"].count(",") == 59_999, "ids are missing")

    await run.crowd(16, send(await run.topic(), item * 60_000, code=SEND_BATCH), check)


@load(OVER_REMOTING)
async def remoting_oneway(run: Run) -> None:
    """20 clients each send 1,000 commits that want no reply, and then a message."""
    topic = await run.topic()
    place = {"consumerGroup": topic, "topic": topic, "queueId": 0}
    commits = (command(remoting.COMMIT, b"", ONEWAY, commitOffset=it, **place) for it in (0, 1))
    await run.fill(topic, batch([record(b"first")]), 1)
    await run.crowd(20, b"".join(commits) * 500 + send(topic, b"last"), answer)


@load(OVER_REMOTING)
async def remoting_heartbeats(run: Run) -> None:
    """200 clients send heartbeats under ever new names, with 10 groups of 50 subscriptions."""
    topic = await run.topic()
    subscriptions = [
        {"topic": f"{topic}-{it}", "subString": "a || b", "expressionType": "TAG", "subVersion": 1}
        for it in range(50)
    ]
    groups = [{"groupName": f"NAME-{it}", "subscriptionDataSet": subscriptions} for it in range(10)]
    text = json.dumps({"clientID": "NAME", "consumerDataSet": groups})
    request, names = command(remoting.HEARTBEAT, text.replace("NAME", "#" * 8).encode()), 0
    refused = 0

    async def client(link: Link) -> None:
        nonlocal names, refused
        while run.is_on():
            names += 1
            await link.send(request.replace(b"#" * 8, b"%08d" % names))
            # Requests of the server's own say that a group's members have changed.
            while split(reply := await link.receive())[0] == remoting.MEMBERS_CHANGED:
                pass
            if "the limit of" in split(reply)[1]["remark"]:
                refused += 1
            else:
                answer(reply)

    links = await run.listener.dial_many(200)
    await run.begin()
    await run.together(map(client, links))
    run.note(f"{refused} of {names} were refused at a limit")


@load(OVER_REMOTING)
async def remoting_searches(run: Run) -> None:
    """16 searches for a key, and 8 pulls with the largest filter, over batches that expand."""
    topic = await expanding_topic(run)
    span = {"maxNum": 64, "beginTimestamp": 0, "endTimestamp": 1 << 62}
    search = command(remoting.FIND_BY_KEY, b"", 0, topic=topic, key="absent", **span)
    await run.together(
        [
            run.crowd(16, search, partial(has_code, NOT_FOUND)),
            run.crowd(8, remoting.pull(topic, 0, sql=CONDITION), partial(has_code, NONE_MATCHED)),
        ]
    )


@load(OVER_REMOTING)
async def remoting_rewrites(run: Run) -> None:
    """40 pulls, whose records the broker rewrites, from each of the same batches."""
    topic = await expanding_topic(run)

    def check(reply: bytes) -> None:
        expect(answer(reply), "a reply has no messages")

    offsets = 90_000, 100_000, 100_006, 100_008, 100_014
    await run.together(run.crowd(8, remoting.pull(topic, it), check, True) for it in offsets)


@load(OVER_REMOTING, short=True)
async def remoting_unread(run: Run) -> None:
    """200 clients send 100 pulls for 4 MiB each, and read nothing. The broker may close them."""
    await backlog(run, 16)
    links = await run.listener.dial_many(run.size(200, 50), window=16 << 10)
    await run.begin()
    for link in links:
        offset = BATCH_RECORDS * run.random.randrange(48)
        await link.send(remoting.pull(run.name, offset, count=4000, size=4 * MIB) * 100)
    await run.stay()
