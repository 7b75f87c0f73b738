"""Writes that are wide, large, or much larger once expanded."""

from __future__ import annotations

from suite.raw import PUBLISH, frame
from suite.rig import MIB

from .. import kafka, wire
from ..batches import CODECS, GZIP, batch, bomb, compress, record
from ..link import BadAnswerError, Link, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load

MESSAGE_TOO_LARGE = 10


async def flood(run: Run, clients: int, *batches: bytes) -> None:
    """Each batch goes to the load's topic from that many clients."""
    requests = [run.protocol.produce(run.name, it) for it in batches]
    await run.together(run.crowd(clients, it, run.protocol.produced) for it in requests)


@load(OVER_KAFKA, partitions=10_000, short=True)
async def wide_produce(run: Run) -> None:
    """100 Produce requests at once, each with a record for 10,000 partitions."""
    request = kafka.produce(await run.topic(10_000), [batch([record(b"wide")])] * 10_000)
    await run.crowd(run.size(100, 16), request, lambda reply: kafka.produced(reply, 10_000))


@load(OVER_KAFKA, OVER_WIRE, short=True)
async def bombs(run: Run) -> None:
    """Batches that expand to 16 MB, half of it empty headers, from 8 clients for each codec."""
    await run.topic()
    await flood(run, run.size(8, 2), *map(bomb, CODECS.values()))


@load(OVER_KAFKA, OVER_WIRE)
async def refused_bombs(run: Run) -> None:
    """Batches in each codec that expand to 64 MB, and must be refused as too large."""
    topic, records = await run.topic(), [record(bytes(4_000_000))] * 16
    requests = [run.protocol.produce(topic, batch(records, it)) for it in CODECS.values()]

    async def client(link: Link, request: bytes) -> None:
        while run.is_on():
            try:
                reply = await link.call(request)
            except BadAnswerError as error:
                expect("too_large" in str(error), str(error))
            else:
                is_refused = not link.is_wire and kafka.produce_errors(reply, 1)
                expect(is_refused == {MESSAGE_TOO_LARGE}, "a bomb was not refused as too large")

    links = await run.listener.dial_many(8 * len(requests))
    await run.begin()
    await run.together(map(client, links, requests * 8))


@load(OVER_WIRE)
async def frame_bombs(run: Run) -> None:
    """Frames that expand to 12 MB, from 8 clients for each codec."""
    payload = wire.messages(await run.topic(), [bytes(4_000_000)] * 3)
    requests = {
        codec: frame(PUBLISH, compress(codec, payload), codec, len(payload))
        for codec in CODECS.values()
    }
    # The replies are compressed too, so their status has to do.
    await run.together(run.crowd(8, it, len, codec=codec) for codec, it in requests.items())


@load(OVER_KAFKA, OVER_WIRE, partitions=8)
async def large_frames(run: Run) -> None:
    """12 clients send requests of 32 MB, each with eight records."""
    topic, value = await run.topic(8), run.random.randbytes(4_000_000)
    if run.protocol is OVER_WIRE:
        request = frame(PUBLISH, wire.messages(topic, [value] * 8))
        await run.crowd(12, request, wire.messages_published)
    else:
        request = kafka.produce(topic, [batch([record(value)])] * 8)
        await run.crowd(12, request, lambda reply: kafka.produced(reply, 8))


@load(OVER_KAFKA, OVER_WIRE)
async def large_records(run: Run) -> None:
    """4 clients write records of 16 MB, and 20 read one."""
    topic = await run.topic(1, {"max.message.bytes": str(16 * MIB)})
    one = batch([record(run.random.randbytes(16_000_000))])
    await run.fill(topic, one, 1)

    def check(reply: bytes) -> None:
        expect(run.protocol.records(reply).endswith(one[-MIB:]), "the record is not whole")

    readers = run.crowd(20, run.protocol.fetch(topic, 0, MIB, 0, 1), check, by_size=True)
    await run.together([readers, flood(run, 4, one)])


@load(OVER_KAFKA)
async def tiny_records(run: Run) -> None:
    """16 clients send batches of 400,000 empty records, plain and compressed."""
    await run.topic()
    await flood(run, 8, *(batch([record(b"")] * 400_000, codec) for codec in (0, GZIP)))


@load(OVER_WIRE)
async def tiny_messages(run: Run) -> None:
    """16 clients send PUBLISH with 100,000 messages of one byte, in the SDKs' format."""
    request = frame(PUBLISH, wire.messages(await run.topic(), [b"x"] * 100_000))
    await run.crowd(16, request, wire.messages_published)


@load(OVER_KAFKA)
async def indexed_keys(run: Run) -> None:
    """8 clients send batches of 131,072 keys to a topic that indexes them."""
    await run.topic(1, {"index_keys": "true"})
    await flood(run, 8, batch([record(b"", run.random.randbytes(8)) for _ in range(131_072)]))


@load(OVER_KAFKA, partitions=2)
async def recompression(run: Run) -> None:
    """8 clients send 1 MB of text, which the broker compresses at gzip's and zstd's top levels."""
    one = batch([record(run.random.randbytes(500_000).hex().encode())])
    requests = []
    for codec, level in ("gzip", "9"), ("zstd", "22"):
        settings = {"compression.type": codec, f"compression.{codec}.level": level}
        await run.once(run.wire, wire.create_topic(f"{run.name}-{codec}", 1, settings))
        requests.append(kafka.produce(f"{run.name}-{codec}", [one]))
    await run.together(run.crowd(4, it, kafka.produced) for it in requests)


@load(OVER_KAFKA, OVER_WIRE)
async def pipelines(run: Run) -> None:
    """20 clients each send 1,000 lone records before they read an answer."""
    request = run.protocol.produce(await run.topic(), batch([record(b"lone")]))

    async def client(link: Link) -> None:
        while run.is_on():
            await link.send(request * 1000)
            size = await link.reply_size()
            run.protocol.produced(await link.read(size))
            # Replies that succeed differ only in their offsets, so one read takes the rest.
            step = size + (32 if link.is_wire else 8)
            rest, Link.answered = await link.read(999 * step), Link.answered + 999
            status = rest[11::step] if link.is_wire else rest[step - 29 :: step]
            expect(set(status) == {int(link.is_wire)}, "a record was refused")

    links = await run.listener.dial_many(20)
    await run.begin()
    await run.together(map(client, links))
