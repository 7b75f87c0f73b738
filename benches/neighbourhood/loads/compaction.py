"""Compaction of batches that are far larger once expanded."""

from __future__ import annotations

from collections.abc import Callable

from .. import kafka
from ..batches import ZSTD, batch, empty_headers, record
from ..load import OVER_KAFKA, Run, load

COMPACT_AT_ONCE = {
    "cleanup_policy": "compact",
    "segment.ms": "1",
    "min.cleanable.dirty.ratio": "0",
}


async def compact(run: Run, keyed: Callable[[bytes], bytes], count: int) -> None:
    """Writes `count` batches of one record under ten keys, and waits until most are removed."""
    topic = await run.topic(1, COMPACT_AT_ONCE)
    requests = [kafka.produce(topic, [batch([keyed(b"%d" % it)], ZSTD)]) for it in range(10)]
    await run.begin()
    await run.each(run.kafka, requests * (count // 10), kafka.produced, connections=2)
    await run.reach("compacted_records_total", count // 2)


@load(OVER_KAFKA, short=True)
async def compact_headers(run: Run) -> None:
    """Compaction of 200 zstd batches, each a record with 1.3 million empty headers."""
    await compact(run, lambda key: empty_headers(1_300_000, key), run.size(200, 20))


@load(OVER_KAFKA)
async def compact_values(run: Run) -> None:
    """Compaction of 200 zstd batches, each a value of 4 million equal bytes."""
    await compact(run, lambda key: record(bytes(4_000_000), key), 200)


@load(OVER_KAFKA)
async def compact_keys(run: Run) -> None:
    """Compaction of 200 zstd batches, each a key of 4 million bytes."""
    await compact(run, lambda key: record(b"", key * 4_000_000), 200)
