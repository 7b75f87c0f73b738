"""The well-behaved client: a producer, a reader at its tail, and a reader of older records."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from suite.nodes import WIRE
from suite.rig import MIB

from . import wire
from .batches import CHECKSUM_AT, batch, record, split
from .link import BadAnswerError, Link, NotLeaderError, expect
from .load import Protocol
from .nodes import Nodes

ACK_INTERVAL, FETCH_INTERVAL = 0.004, 0.02
# The older records: 32 MiB, which is more than a node keeps of its log in memory.
BATCH_RECORDS, BATCHES, DISTINCT_BATCHES = 128, 256, 7
# Of the 8 that fit in a fetch.
FETCH_BATCHES_MIN = 5
PATIENCE_SECONDS = 40
RETRY_SECONDS = 0.1


@dataclass
class Waits:
    """The seconds that each request of one phase took."""

    ack: list[float] = field(default_factory=list)
    tail: list[float] = field(default_factory=list)
    fetch: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def note(waits: list[float], wait: float, interval: float) -> None:
    """A long wait also counts for the requests that it kept from being sent."""
    waits += [wait - interval * missed for missed in range(max(int(wait / interval), 1))]


class GoodClient:
    def __init__(self, nodes: Nodes, protocol: Protocol, seed: int) -> None:
        self.nodes, self.protocol, self.random = nodes, protocol, random.Random(seed)
        self.listener = nodes.listener(protocol.port)
        self.waits, self.is_on = Waits(), True
        self.sent: list[tuple[float, bytes]] = []
        self.tail_offset = 0
        self.older = [
            batch([record(self.random.randbytes(1000)) for _ in range(BATCH_RECORDS)])
            for _ in range(DISTINCT_BATCHES)
        ]

    async def serve(self, parent: Connection) -> None:
        """Answers each message with the waits since the one before, and ends after a false one."""
        await self.prepare()
        work = asyncio.gather(*map(self.keep_up, (self.produce, self.fetch_older)))
        tail = asyncio.create_task(self.keep_up(self.follow))
        await asyncio.sleep(0.3)
        parent.send(Waits())
        while await asyncio.to_thread(parent.recv):
            waits, self.waits = self.waits, Waits()
            parent.send(waits)
        self.is_on = False
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await work
                while self.tail_offset < len(self.sent) and not tail.done():
                    await asyncio.sleep(0.01)
        except TimeoutError:
            self.waits.failures.append("a request was never answered")
        tail.cancel()
        parent.send(self.waits)

    async def prepare(self) -> None:
        admin, link = await self.nodes.listener(WIRE).dial(), await self.listener.dial()
        for topic in "good-older", "good":
            await admin.call(wire.create_topic(topic, 1))
        requests = [self.protocol.produce("good-older", it) for it in self.older]
        for first in range(0, BATCHES, 16):
            await link.send(b"".join(requests[(first + it) % len(requests)] for it in range(16)))
            for _ in range(16):
                self.protocol.produced(await link.receive())

    async def keep_up(self, work: Callable[[Link], Awaitable[None]]) -> None:
        try:
            await work(await self.listener.dial())
        except (BadAnswerError, OSError) as error:
            self.waits.failures.append(f"{work.__name__}: {error}")

    async def produce(self, link: Link) -> None:
        while self.is_on:
            one = batch([record(self.random.randbytes(100))])
            request = self.protocol.produce("good", one)
            start = time.monotonic()
            self.sent.append((start, one))
            reply = await link.call(request)
            wait = time.monotonic() - start
            note(self.waits.ack, wait, ACK_INTERVAL)
            expect(self.protocol.produced(reply) == len(self.sent) - 1, "a wrong offset")
            await asyncio.sleep(ACK_INTERVAL - wait)

    async def fetch(self, link: Link, topic: str, offset: int, wait_ms: int) -> bytes:
        """A leader refuses reads while its followers are too late to renew its lease."""
        request = self.protocol.fetch(topic, offset, MIB, wait_ms, 1)
        while True:
            try:
                return self.protocol.records(await link.call(request))
            except NotLeaderError:
                await asyncio.sleep(RETRY_SECONDS)

    async def follow(self, link: Link) -> None:
        while True:
            records = await self.fetch(link, "good", self.tail_offset, 5000)
            now = time.monotonic()
            for offset, got in split(records):
                expect(offset == self.tail_offset < len(self.sent), "a wrong offset")
                start, one = self.sent[offset]
                expect(got[CHECKSUM_AT:] == one[CHECKSUM_AT:], "a wrong record")
                self.waits.tail.append(now - start)
                self.tail_offset += 1

    async def fetch_older(self, link: Link) -> None:
        """Replies shrink for a client that was kept off its core, which then asks for the rest."""
        while self.is_on:
            first = number = self.random.randrange(BATCHES // 2)
            wait = 0.0
            while number - first < FETCH_BATCHES_MIN:
                start = time.monotonic()
                records = await self.fetch(link, "good-older", number * BATCH_RECORDS, 0)
                wait += time.monotonic() - start
                expect(records, "no records")
                for offset, got in split(records):
                    sent = self.older[number % DISTINCT_BATCHES]
                    expect(offset == number * BATCH_RECORDS, "a wrong offset")
                    expect(got.endswith(memoryview(sent)[CHECKSUM_AT:]), "a wrong record")
                    number += 1
            note(self.waits.fetch, wait, FETCH_INTERVAL)
            await asyncio.sleep(FETCH_INTERVAL - wait)
