"""What a load is, and what it works with.

A load is a coroutine in a file of `loads`, marked with `@load`. It prepares what it needs, awaits
`run.begin()`, and then keeps the broker busy while `run.is_on()`. It must check its answers, and
raise `BadAnswerError` for a bad one. One node leads every lane, so all requests go to it.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field

from suite.nodes import KAFKA, WIRE

from . import kafka, wire
from .link import BadAnswerError, Link, Listener, Reader, expect
from .nodes import GRPC, REMOTING, Nodes, total

Check = Callable[[bytes], object]


@dataclass(frozen=True)
class Protocol:
    """What Kafka and Wire v2 have in common, for a load that runs over either."""

    name: str
    port: int
    produce: Callable[[str, bytes], bytes]
    produced: Callable[[bytes], int]
    # Topic, offset, size, wait in ms, partitions.
    fetch: Callable[[str, int, int, int, int], bytes]
    to_records: Callable[[Reader, int], int]

    def records(self, reply: bytes, partitions: int = 1) -> bytes:
        reader = Reader(reply)
        return reader.take(self.to_records(reader, partitions))


OVER_KAFKA = Protocol(
    "kafka",
    KAFKA,
    lambda topic, batch: kafka.produce(topic, [batch]),
    kafka.produced,
    kafka.fetch,
    kafka.to_records,
)
OVER_WIRE = Protocol("wire", WIRE, wire.publish, wire.published, wire.fetch, wire.to_records)


@dataclass(frozen=True)
class RocketMq:
    """A protocol that carries no record batches. It decides only a run's `listener`."""

    name: str
    port: int


OVER_REMOTING, OVER_GRPC = RocketMq("remoting", REMOTING), RocketMq("grpc", GRPC)


@dataclass
class Outcome:
    """What a load has to say of itself."""

    answered: int = 0
    failed: int = 0
    first_failure: str = ""
    notes: list[str] = field(default_factory=list)
    # The load's own targets of time.
    misses: list[str] = field(default_factory=list)

    def fail(self, error: BaseException) -> None:
        self.failed += 1
        self.first_failure = self.first_failure or str(error) or repr(error)


class Run:
    """One run of one load. `name` is the load's, and starts the names of its topics and groups."""

    def __init__(
        self, load: Load, nodes: Nodes, seed: int, is_short: bool, start: Callable[[], float]
    ) -> None:
        self.name, self.protocol, self.nodes = load.name, load.protocol, nodes
        self.random = random.Random(f"{seed} {load.name}")
        self.is_short, self.start = is_short, start
        self.kafka, self.wire = nodes.listener(KAFKA), nodes.listener(WIRE)
        self.listener = nodes.listener(load.port)
        self.outcome, self.end, self.beginning = Outcome(), 0.0, asyncio.Lock()

    def size(self, full: int, short: int) -> int:
        return short if self.is_short else full

    async def begin(self) -> None:
        """Waits for the other loads of a mix. The good client is timed from here."""
        async with self.beginning:
            if not self.end:
                self.end = await asyncio.to_thread(self.start)
                Link.answered = 0

    def is_on(self) -> bool:
        return time.monotonic() < self.end

    async def stay(self) -> None:
        await asyncio.sleep(self.end - time.monotonic())

    def note(self, text: str) -> None:
        self.outcome.notes.append(text)

    async def once(self, listener: Listener, request: bytes) -> bytes:
        link = await listener.dial()
        try:
            return await link.call(request)
        finally:
            link.close()

    async def topic(self, partitions: int = 1, settings: dict[str, str] | None = None) -> str:
        """Makes the topic that has the load's name."""
        await self.once(self.wire, wire.create_topic(self.name, partitions, settings))
        return self.name

    async def topics(self, count: int, partitions: int = 1) -> list[str]:
        names = [f"{self.name}-{number}" for number in range(count)]
        reply = await self.once(self.kafka, kafka.create_topics(names, partitions))
        kafka.topics_changed(reply, count)
        return names

    async def fill(self, topic: str, batch: bytes, count: int) -> None:
        """Appends a batch to the first partition `count` times."""
        request = kafka.produce(topic, [batch])
        await self.each(self.kafka, [request] * count, kafka.produced, connections=4)

    async def commit(self, topic: str, groups: int, partitions: int) -> list[str]:
        """Makes groups that have committed on the topic's first partitions."""

        def check(reply: bytes) -> None:
            kafka.no_errors(kafka.commit_errors(reply, partitions))

        names = [f"{topic}-{partitions}-{number}" for number in range(groups)]
        requests = (kafka.commit(it, topic, partitions) for it in names)
        await self.each(self.kafka, requests, check, connections=min(groups, 128))
        return names

    async def metric(self, name: str) -> float:
        metrics = await asyncio.to_thread(self.nodes.scrape, self.nodes.target)
        expect(metrics, "the node does not give its metrics")
        return total(metrics, name)

    async def reach(self, metric: str, least: float) -> None:
        while not self.outcome.failed and await self.metric(metric) < least:
            await asyncio.sleep(0.25)

    async def together(self, clients: Iterable[Awaitable[object]]) -> None:
        """A client that fails is counted, and the others go on."""

        async def watched(client: Awaitable[object]) -> None:
            try:
                await client
            except (BadAnswerError, OSError) as error:
                self.outcome.fail(error)

        await asyncio.gather(*map(watched, clients))

    async def each(
        self, listener: Listener, requests: Iterable[bytes], check: Check, connections: int
    ) -> None:
        """Sends each request once, on whichever connection is free."""
        queue = iter(requests)

        async def client(link: Link) -> None:
            for request in queue:
                check(await link.call(request))
            link.close()

        await self.together(map(client, await listener.dial_many(connections)))

    async def crowd(
        self, count: int, request: bytes, check: Check, by_size: bool = False, codec: int = 0
    ) -> None:
        """Begins, and has `count` connections send a request at once, and again when answered.

        With `by_size`, a reply as long as one that passed the check is dropped unread. That suits
        replies which an error or an omission would give another length.
        """
        passed: set[int] = set()

        async def client(link: Link) -> None:
            while True:
                await link.send(request)
                size = await link.reply_size()
                if size in passed:
                    await link.skip(size)
                elif len(reply := await link.read(size)) not in passed:
                    check(reply)
                    passed.update([size] if by_size else [])
                if not self.is_on():
                    return

        links = await self.listener.dial_many(count, codec)
        await self.begin()
        await self.together(map(client, links))


Body = Callable[[Run], Coroutine[None, None, None]]


@dataclass(frozen=True)
class Load:
    name: str
    about: str
    body: Body
    protocol: Protocol
    port: int
    # Of the broker's limits, what the load takes. Those of a mix must fit together.
    partitions: int
    connections: int
    is_alone: bool
    ack_ratio: float
    is_in_short: bool


LOADS: dict[str, Load] = {}


def load(
    *protocols: Protocol | RocketMq,
    partitions: int = 1,
    connections: int = 500,
    alone: bool = False,
    ack_ratio: float = 3,
    short: bool = False,
) -> Callable[[Body], Body]:
    """Lists a load once for each protocol. `short` puts the first of them in the short form."""

    def register(body: Body) -> Body:
        for protocol in protocols:
            name = body.__name__.replace("_", "-") + f"-{protocol.name}" * (len(protocols) > 1)
            about = (body.__doc__ or "").splitlines()[0]
            is_in_short = short and protocol is protocols[0]
            common = protocol if isinstance(protocol, Protocol) else OVER_WIRE
            limits = partitions, connections, alone
            LOADS[name] = Load(
                name, about, body, common, protocol.port, *limits, ack_ratio, is_in_short
            )
        return body

    return register
