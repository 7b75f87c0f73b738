"""Queues on one broker core: POP and ACK, the latency to a waiting worker, and idle waiters."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from .raw import HELLO, POP, allow_descriptors, dial, fields, frame
from .rig import Broker, Rig, Row, Target, UnmeasuredError, column, wait_until

WAITERS = 10_000


def pop_and_ack(rig: Rig) -> Iterator[Row]:
    flags = "--queue --batch 100 --in-flight 64 --consumers 16 --backlog --max-bytes 200MB"
    runs = [rig.bench(f"{flags} --no-floor") for _ in range(3)]
    rates = [rate / 1e3 for rate in column(runs, "consumed", "records_per_second")]
    yield Row("POP and ACK, 100 B in hundreds: messages a second", rates, " k", at_least=500)


def waiting_worker(rig: Rig) -> Iterator[Row]:
    """Both latencies count from the schedule, so the load's own lateness is taken off both."""

    def p50(flags: str, key: str) -> float:
        run = rig.bench(f"--rate 500 --warmup 200ms --duration 2s --no-floor {flags}")
        return float(run[key]["p50"] - run["send_delay_us"]["p50"])

    runs = [
        (p50("--queue --consumers 1", "end_to_end_latency_us"), p50("", "ack_latency_us"))
        for _ in range(3)
    ]
    whole, acks = zip(*runs, strict=True)
    note = f"{median(whole):.0f} against {median(acks):.0f} us"
    ratios = [one / two for one, two in runs]
    yield Row("Publish to a waiting worker: p50 to a plain ack's", ratios, "x", 3, note=note)


def idle_waiters(rig: Rig) -> Iterator[Row]:
    allow_descriptors(WAITERS)
    broker = Broker(rig)
    broker.cli("topic create t")
    broker.cli("pop t --group g")
    hello = HELLO + frame(POP, fields(topic="t", group="g", wait_ms="300000"))
    for _ in range(WAITERS):
        rig.enter_context(dial(broker)).sendall(hello)
    wait_until("they all wait", lambda: broker.metric("queue_waiters") == WAITERS)
    share = broker.cpu_percent(10)
    if broker.metric("queue_waiters") != WAITERS:
        raise UnmeasuredError("some waiters have left")
    note = f"{broker.peak_memory_mib():.0f} MiB"
    yield Row("10,000 idle waiters: CPU", [share], "%", 1, note=note)


TARGETS: list[Target] = [pop_and_ack, waiting_worker, idle_waiters]
