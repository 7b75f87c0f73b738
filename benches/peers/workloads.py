"""The fixed set of workloads, and what is asked of Millrace on each."""

from __future__ import annotations

from dataclasses import dataclass, replace

RETAINED_BYTES = 1 << 30


@dataclass(frozen=True)
class Workload:
    name: str
    size: int = 100
    batch: int = 1
    in_flight: int = 1
    producers: int = 1
    partitions: int = 1
    # Records a second, sent on a schedule and read by a consumer. Without it, as fast as answered.
    rate: int | None = None
    # If there are any, they POP and ACK a backlog, and it is their throughput that counts.
    workers: int = 0
    # If so, the stock Java client sends one record at a time, and times it to a waiting consumer.
    is_java: bool = False
    # Times the best syncing peer's throughput; or for latency, a share of its times.
    target: float | None = None
    is_latency: bool = False


ALONE = Workload("100 B, one in flight", target=0.65, is_latency=True)
CROWD = Workload("64 connections, one in flight on each", producers=64, target=3)
SMALL = Workload("100 B, batched", batch=1000, in_flight=16, partitions=16, target=2)
BULK = Workload("1 KiB, batched, 16 partitions", 1024, 256, 16, partitions=16, target=1)
WIDE = Workload("1 KiB, small batches, 1,000 partitions", 1024, 4, 64, partitions=1000, target=5)
BY_PARTITIONS = [
    replace(WIDE, name=f"1 KiB, small batches, {label}", partitions=count, target=None)
    for count, label in ((1, "1 partition"), (32, "32 partitions"))
] + [WIDE]
# A POP of RocketMQ's takes 32 messages at most.
QUEUE = Workload("Queue: POP and ACK, 100 B, 32 at a time", batch=32, partitions=16, workers=16)
END_TO_END = [
    Workload(f"Java client, end to end, {label}", partitions=count, is_java=True, is_latency=True)
    for count, label in ((1, "1 partition"), (100, "100 partitions"), (1000, "1,000 partitions"))
]
CLOSED_LOOP = [ALONE, CROWD, SMALL, BULK, *BY_PARTITIONS, QUEUE, *END_TO_END]


def fixed_load(share: float, peak: float, whose: str) -> Workload:
    """BULK's batches, at a share of one peer's peak."""
    name = f"Fixed load, {share:.0%} of {whose}'s peak"
    rate, target = round(share * peak), 0.5 if share == 0.5 else None
    return replace(BULK, name=name, in_flight=1024, rate=rate, target=target, is_latency=True)
