"""The event store on one node: the latency of an append, and ten million streams."""

from __future__ import annotations

import json
from collections.abc import Iterator
from statistics import median

from .rig import Broker, Report, Rig, Row, Target, UnmeasuredError, column

FILL_SECONDS = 1200
DEFAULT_MEMORY_MIB = 1024


def stream_append(rig: Rig) -> Iterator[Row]:
    runs = [rig.bench("--streams 100 --duration 1s") for _ in range(5)]
    appends, acks = column(runs, "append_latency_us", "p50"), column(runs, "ack_latency_us", "p50")
    ratios = [one / two for one, two in zip(appends, acks, strict=True)]
    note = f"{median(appends):.0f} against {median(acks):.0f} us"
    yield Row("Stream append, head cached: p50 to a plain ack", ratios, "x", 1.2, note=note)


def fill(broker: Broker, flags: str) -> Report:
    out, errors = broker.start_bench(flags).communicate(timeout=FILL_SECONDS)
    if not out:
        raise UnmeasuredError(f"the fill failed: {errors}")
    return dict(json.loads(out))


def cold_reads(rig: Rig, streams: int) -> tuple[list[float], float, float]:
    """The p50 of reads after each of three restarts, the peak memory, and the rate of the fill."""
    with Rig(rig.binary, rig.dir) as own:
        broker, flags = Broker(own), f"--streams {streams} --topic t --duration 1ms"
        rate = fill(broker, flags)["filled_events_per_second"]
        peak, reads = broker.peak_memory_mib(), []
        for _ in range(3):
            broker.restart()
            reads.append(broker.bench(flags)["read_latency_us"]["p50"])
            peak = max(peak, broker.peak_memory_mib())
        return reads, peak, rate


def many_streams(rig: Rig) -> Iterator[Row]:
    few, _, _ = cold_reads(rig, 1_000_000)
    many, peak, rate = cold_reads(rig, 10_000_000)
    note = f"filled at {rate:.0f} events/s"
    yield Row("10 million streams: peak memory", [peak], " MiB", DEFAULT_MEMORY_MIB, note=note)
    ratios = [one / median(few) for one in many]
    note = f"{median(many):.0f} against {median(few):.0f} us"
    yield Row("Cold read of 10 events: 10 million streams to 1", ratios, "x", 2, note=note)


TARGETS: list[Target] = [stream_append, many_streams]
