"""Writes that are wide, large, or much larger once expanded, and their compaction."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from .. import kafka
from ..batches import ZSTD, batch, empty_headers, record
from ..load import OVER_KAFKA, Run, load

HEADERS = 1_300_000
COMPACT_AT_ONCE = {
    "cleanup_policy": "compact",
    "segment.ms": "1",
    "min.cleanable.dirty.ratio": "0",
}


@load(OVER_KAFKA, partitions=10_000, short=True)
async def wide_produce(run: Run) -> None:
    """100 Produce requests at once, each with a record for 10,000 partitions."""
    request = kafka.produce(await run.topic(10_000), [batch([record(b"wide")])] * 10_000)
    await run.crowd(run.size(100, 30), request, lambda reply: kafka.produced(reply, 10_000))


async def compact(run: Run, keyed: Callable[[bytes], bytes], count: int) -> None:
    """Writes `count` batches of one record under ten keys, and waits until most are removed."""
    topic = await run.topic(1, COMPACT_AT_ONCE)
    requests = [kafka.produce(topic, [batch([keyed(b"%d" % it)], ZSTD)]) for it in range(10)]
    await run.begin()
    await run.each(run.kafka, requests * (count // 10), kafka.produced, connections=2)
    while await run.metric("compacted_records_total") < count // 2 and not run.outcome.failed:
        await asyncio.sleep(0.25)


@load(OVER_KAFKA, short=True)
async def compact_headers(run: Run) -> None:
    """Compaction of 200 zstd batches, each a record with 1.3 million empty headers."""
    await compact(run, lambda key: empty_headers(HEADERS, key), run.size(200, 20))


@load(OVER_KAFKA)
async def compact_values(run: Run) -> None:
    """Compaction of 200 zstd batches, each a value of 4 million equal bytes."""
    await compact(run, lambda key: record(bytes(4_000_000), key), 200)
