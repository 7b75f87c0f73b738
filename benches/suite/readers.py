"""What idle partitions add to the cost of each record that reaches a waiting reader."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from .rig import (
    KAFKA,
    NEVER_POLL,
    Broker,
    Rig,
    Row,
    Target,
    UnmeasuredError,
    interleave,
    report,
    times,
    wait_until,
)

RATE = 1000
SESSIONLESS_PARTITIONS = 1000


class Topic:
    """A broker with one topic, each of whose partitions has been written to."""

    def __init__(self, rig: Rig, partitions: int, *settings: str) -> None:
        self.partitions = partitions
        self.broker = Broker(rig.another(), *settings).warm(
            f"--partitions {partitions} --in-flight 4"
        )

    def cost(self, flags: str) -> float:
        """The broker's CPU time for each record, in us, once the reader's first request is over."""
        broker = self.broker
        # A new queue group would begin with the records of earlier runs.
        topic = f"q{time.time_ns()}" if "--queue" in flags else "t"
        before = broker.metric("appended_records")
        load = broker.start_bench(
            f"--topic {topic} --partitions {self.partitions} --rate {RATE} --consumers 1 "
            f"--duration 900ms {flags}"
        )
        wait_until(
            "records flow",
            lambda: load.poll() is not None or broker.metric("appended_records") > before,
        )
        time.sleep(0.1)
        busy = broker.cpu_percent(0.6)
        if report(load)["consumed"]["records_per_second"] < 0.8 * RATE:
            raise UnmeasuredError("the reader did not keep up")
        if topic != "t":
            broker.cli(f"topic delete {topic}")
        return 1e4 * busy / RATE


def waiting_readers(rig: Rig, *settings: str) -> Iterator[Row]:
    topics = Topic(rig, 5000, *settings), Topic(rig, 1, *settings)
    for name, flags in ("Wire v2", ""), ("POP", "--queue"), ("Kafka", KAFKA):
        many, one = interleave(*(partial(topic.cost, flags) for topic in topics))
        yield times(f"Waiting reader, {name}: CPU, 5,000 partitions to 1", many, one, 1.3)


def sessionless(rig: Rig, *settings: str) -> Iterator[Row]:
    """Few enough partitions that each record still gets a fetch of its own."""
    topics = Topic(rig, SESSIONLESS_PARTITIONS, *settings), Topic(rig, 1, *settings)
    flags, metric = f"{KAFKA} --no-fetch-sessions", topics[0].broker.metric
    before = metric("appended_records")
    many, one = interleave(*(partial(topic.cost, flags) for topic in topics))
    # Each record is one Produce, and nearly all other requests are fetches.
    fetches = metric("kafka_requests") / (metric("appended_records") - before) - 1
    idle = (SESSIONLESS_PARTITIONS - 1) * min(fetches, 1)
    each = [1000 * (wide - narrow) / idle for wide, narrow in zip(many, one, strict=True)]
    note = f"{median(many):.0f} against {median(one):.0f} us; {fetches:.2f} fetches for each record"
    yield Row("Kafka without sessions: CPU for each idle partition", each, " ns", 60, note=note)


def unpolled_readers(rig: Rig) -> Iterator[Row]:
    """Polling adds the same time to both sides, and work can hide in it. This shows the work."""
    for target in waiting_readers, sessionless:
        with Rig(rig.binary, rig.dir) as own:
            yield from target(own, NEVER_POLL)


TARGETS: list[Target] = [waiting_readers, sessionless, unpolled_readers]
