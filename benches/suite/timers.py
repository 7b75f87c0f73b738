"""Timers on one node: how late they fire, and what ten million pending ones cost."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from .rig import Broker, Report, Rig, Row, Target, UnmeasuredError, column, wait_until

STEADY = "--delay 1s --delay-spread 1s --rate 10000 --consumers 1"
PENDING = 10_000_000
DEFAULT_MEMORY_MIB = 1024


def lateness(runs: list[Report], work: str) -> Iterator[Row]:
    p99 = [us / 1000 for us in column(runs, "lateness_us", "p99")]
    note = f"p50 {median(column(runs, 'lateness_us', 'p50')) / 1000:.1f} ms"
    yield Row(f"{work}: lateness p99", p99, " ms", at_most=5, note=note)
    yield Row(f"{work}: early", column(runs, "early"), "", at_most=0)


def timer_lateness(rig: Rig) -> Iterator[Row]:
    runs = [rig.bench(f"{STEADY} --duration 4s") for _ in range(3)]
    yield from lateness(runs, "10,000 timers a second")


def timer_backlog(rig: Rig) -> Iterator[Row]:
    broker, seconds = Broker(rig), []
    far = "--topic t --delay 1d --delay-spread 360d"
    filled = broker.bench(f"{far} --max-bytes {100 * PENDING} --duration 100s")
    if broker.metric("timers_pending") != PENDING:
        raise UnmeasuredError(f"only {filled['scheduled']} timers were scheduled in time")
    note = f"{filled['records_per_second']:.0f} a second, {broker.disk_mib():.0f} MiB on disk"
    peak = [broker.peak_memory_mib()]
    yield Row("10 million timers: peak memory", peak, " MiB", DEFAULT_MEMORY_MIB, note=note)

    for _ in range(3):
        before = broker.metric("timers_scheduled")
        load = broker.start_bench(far)
        wait_until("it is loaded", lambda: broker.metric("timers_scheduled") > before + 100_000)  # noqa: B023
        killed = time.monotonic()
        broker.process.kill()
        load.kill()
        broker.process.wait()
        broker.start()
        end = broker.partitions("t")[0]["end"]
        broker.cli("produce t --null --delay 1ms")
        broker.cli(f"consume t --from {end} --follow --count 1")
        seconds.append(time.monotonic() - killed)
        if broker.metric("timers_pending") < PENDING:
            raise UnmeasuredError("timers were lost in a restart")
    yield Row("10 million timers: SIGKILL under load, to a new firing", seconds, " s", 2)
    yield from lateness([broker.bench(f"--topic t {STEADY} --duration 4s")], "Beside 10 million")


TARGETS: list[Target] = [timer_lateness, timer_backlog]
