"""Clients of RocketMQ's gRPC protocol, and of the HTTP/2 beneath it."""

from __future__ import annotations

import asyncio
import gzip
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

from .. import grpc, wire
from ..batches import batch, record
from ..grpc import GrpcLink, answer, frame, header_block, prefixed
from ..link import BadAnswerError, expect
from ..load import OVER_GRPC, Run, load

SEND, RECEIVE = header_block("SendMessage"), header_block("ReceiveMessage")


async def repeat(run: Run, clients: int, streams: int, request: bytes, code: int = grpc.OK) -> None:
    """Begins, and has each client keep that many sends open, or as many as the broker allows."""

    async def client(link: GrpcLink) -> None:
        while run.is_on():
            for _ in range(streams):
                await link.start(SEND, data)
            for _ in range(streams):
                answer(await link.next_reply(), code)

    data, links = prefixed(request), await grpc.dial(run.listener, clients)
    await run.begin()
    await run.together(map(client, links))


async def misbehave(run: Run, clients: list[Coroutine[None, None, None]]) -> None:
    """Begins, and runs clients that the broker may close or leave waiting, until the time is up."""

    async def tolerated(client: Awaitable[None]) -> None:
        with suppress(BadAnswerError, OSError):
            await client

    await run.begin()
    tasks = [asyncio.create_task(tolerated(it)) for it in clients]
    await run.stay()
    for task in tasks:
        task.cancel()
    # The listener must still serve others.
    (link,) = await grpc.dial(run.listener, 1)
    await link.start(header_block("Heartbeat"), prefixed(grpc.heartbeat(run.name)))
    answer(await link.next_reply())


async def flood(run: Run, frames: Callable[[GrpcLink], bytes]) -> None:
    """Sends `frames` again and again without reading, and on a new connection if need be."""
    while run.is_on():
        (link,) = await grpc.dial(run.listener, 1)
        with suppress(OSError):
            while run.is_on():
                await link.send(frames(link))
                await asyncio.sleep(0)
        link.close()


async def queue_group(run: Run) -> str:
    """Makes the load's topic, and a queue group of the same name."""
    topic = await run.topic()
    await run.once(run.wire, wire.request(wire.POP, topic=topic, group=topic))
    return topic


@load(OVER_GRPC)
async def grpc_streams(run: Run) -> None:
    """20 clients each send 1,000 lone messages, on as many streams at once as they may."""
    await repeat(run, 20, 1000, grpc.message(await run.topic(), b"lone"))


@load(OVER_GRPC, partitions=2, short=True)
async def grpc_resets(run: Run) -> None:
    """50 clients start long polls and reset them at once, as fast as they can."""
    request = prefixed(grpc.receive(await queue_group(run), 60))

    def resets(link: GrpcLink) -> bytes:
        return b"".join(
            frame(grpc.HEADERS, grpc.END_HEADERS, stream, RECEIVE)
            + frame(grpc.DATA, grpc.END_STREAM, stream, request)
            + frame(grpc.RESET, 0, stream, grpc.CANCEL)
            for stream in (link.next_stream() for _ in range(10))
        )

    await misbehave(run, [flood(run, resets) for _ in range(run.size(50, 10))])


@load(OVER_GRPC)
async def grpc_frames(run: Run) -> None:
    """40 clients send endless pings, settings, priorities or continuations of a header."""

    def continuations(link: GrpcLink) -> bytes:
        start = b"" if link.last_stream > 0 else frame(grpc.HEADERS, 0, link.next_stream(), SEND)
        return start + frame(grpc.CONTINUATION, 0, 1, b"\0\1a\1b") * 1000

    def always(one: bytes) -> Callable[[GrpcLink], bytes]:
        many = one * 5000
        return lambda _: many

    kinds = [
        always(frame(grpc.PING, 0, 0, bytes(8))),
        always(frame(grpc.SETTINGS, 0, 0)),
        always(frame(grpc.PRIORITY, 0, 1, bytes(5))),
        continuations,
    ]
    await misbehave(run, [flood(run, it) for it in kinds * 10])


@load(OVER_GRPC, short=True)
async def grpc_stalled(run: Run) -> None:
    """300 clients send half of a message of up to 4 MB on each of 100 streams, and stop."""
    topic = await run.topic()
    sizes = 1000, 10_000, 60_000, 500_000, 4_000_000
    requests = [prefixed(grpc.message(topic, bytes(it))) for it in sizes]
    halves = [it[: len(it) // 2] for it in requests]

    async def stall(link: GrpcLink) -> None:
        for _ in range(100):
            await link.start(SEND, run.random.choice(halves), flags=0)

    await misbehave(run, list(map(stall, await grpc.dial(run.listener, run.size(300, 100)))))


@load(OVER_GRPC, partitions=2)
async def grpc_receives(run: Run) -> None:
    """10,000 ReceiveMessages wait on 100 connections, and one batch has a message for each."""
    topic, links = await queue_group(run), await grpc.dial(run.listener, 100)
    request, waiting = prefixed(grpc.receive(topic, 60)), links * 100
    jobs = wire.publish(topic, batch([record(b"job")] * len(waiting)))
    await run.begin()
    # A group may have 100,000 leases.
    for _ in itertools.takewhile(lambda _: run.is_on(), range(10)):
        for link in waiting:
            await link.start(RECEIVE, request)
        await run.reach("queue_waiters", len(waiting))
        wire.published(await run.once(run.wire, jobs))
        for link in waiting:
            expect(b"job" in answer(await link.next_reply()), "a ReceiveMessage got nothing")


@load(OVER_GRPC, partitions=2)
async def grpc_unread(run: Run) -> None:
    """50 clients each ask for 3 MB on 100 streams, and give the broker no window to send it."""
    topic = await queue_group(run)
    await run.fill(topic, batch([record(run.random.randbytes(100_000))] * 10), 400)
    request = prefixed(grpc.receive(topic, 60, count=32))

    async def ask(link: GrpcLink) -> None:
        for _ in range(100):
            await link.start(RECEIVE, request)

    await misbehave(run, list(map(ask, await grpc.dial(run.listener, 50, window=0))))


@load(OVER_GRPC)
async def grpc_bombs(run: Run) -> None:
    """Bodies that expand to 4 MB, and others to 64 MB, which must be refused, on 128 streams."""
    topic = await run.topic()
    await run.together(
        repeat(run, 8, 8, grpc.message(topic, gzip.compress(bytes(size)), grpc.GZIP), code)
        for size, code in ((4_000_000, grpc.OK), (64_000_000, grpc.BODY_TOO_LARGE))
    )


@load(OVER_GRPC)
async def grpc_large(run: Run) -> None:
    """12 clients send eight messages of 4 MB at once."""
    await repeat(run, 12, 8, grpc.message(await run.topic(), run.random.randbytes(4_000_000)))
