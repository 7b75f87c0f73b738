"""What idle partitions add to the cost of each record that reaches a waiting reader."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from .rig import (
    KAFKA,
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

    def __init__(self, rig: Rig, partitions: int) -> None:
        self.partitions = partitions
        self.broker = Broker(rig.another()).warm(f"--partitions {partitions} --in-flight 4")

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


def waiting_readers(rig: Rig) -> Iterator[Row]:
    topics = Topic(rig, 5000), Topic(rig, 1)
    for name, flags in ("Wire v2", ""), ("POP", "--queue"), ("Kafka", KAFKA):
        many, one = interleave(*(partial(topic.cost, flags) for topic in topics))
        yield times(f"CPU to a waiting reader, {name}: 5,000 partitions to 1", many, one, 1.3)


def sessionless(rig: Rig) -> Iterator[Row]:
    """Few enough partitions that each record still gets a fetch of its own."""
    topics, flags = (
        (Topic(rig, SESSIONLESS_PARTITIONS), Topic(rig, 1)),
        f"{KAFKA} --no-fetch-sessions",
    )
    many, one = interleave(*(partial(topic.cost, flags) for topic in topics))
    idle = SESSIONLESS_PARTITIONS - 1
    each = [1000 * (wide - narrow) / idle for wide, narrow in zip(many, one, strict=True)]
    note = f"{median(many):.0f} against {median(one):.0f} us"
    yield Row("Kafka without sessions: CPU for each idle partition", each, " ns", 60, note=note)


TARGETS: list[Target] = [waiting_readers, sessionless]
