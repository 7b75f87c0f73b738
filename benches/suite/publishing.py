"""Publishing to one node: latency, throughput, restart and memory."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator

from .rig import (
    BULK,
    KAFKA,
    MIB,
    Broker,
    Rig,
    Row,
    Target,
    UnmeasuredError,
    acks,
    column,
    interleave,
    on_new_brokers,
    report,
    share,
    times,
    wait_until,
)


def latency(rig: Rig) -> Iterator[Row]:
    broker, flags = Broker(rig).warm(), "--topic t --warmup 100ms --duration 600ms"
    wire, bare, kafka = interleave(
        lambda: broker.bench(flags),
        lambda: rig.bench("--bare --duration 600ms"),
        lambda: broker.bench(f"{flags} {KAFKA}"),
    )
    for name, runs in ("Wire v2", wire), ("Kafka", kafka):
        for point, at_most in ("p50", 1.25), ("p99", 1.5):
            work = f"One in flight, {name}: ack {point} to the bare server"
            yield times(work, acks(runs, point), acks(bare, point), at_most)


def crowd(rig: Rig) -> Iterator[Row]:
    shape = "--producers 64 --duration 600ms"
    broker, flags = Broker(rig).warm("--producers 64"), f"{shape} --topic t --warmup 100ms"
    wire, bare, kafka = interleave(
        lambda: broker.bench(flags),
        lambda: rig.bench(f"--bare {shape}"),
        lambda: broker.bench(f"{flags} {KAFKA}"),
    )
    for name, runs in ("Wire v2", wire), ("Kafka", kafka):
        yield share(f"64 connections, {name}: of the bare server", runs, bare, 85, is_bulk=False)


def batches(rig: Rig) -> Iterator[Row]:
    plain = f"{BULK} --max-bytes 512MiB"
    many = plain.replace("--partitions 16", "--partitions 1000")
    wide, base, checked, kafka = on_new_brokers(
        rig, many, plain, f"{plain} --idempotent", f"{plain} {KAFKA}"
    )
    yield share("1,000 partitions: of 16 partitions", wide, base, 90)
    yield share("Idempotent: of plain throughput", checked, base, 95)
    yield share("Kafka: of Wire v2's throughput", kafka, base, 100)


def small(rig: Rig) -> Iterator[Row]:
    flags = "--batch 1000 --in-flight 16 --partitions 16 --duration 1s --no-floor"
    rates = [rig.bench(flags)["records_per_second"] / 1e6 for _ in range(3)]
    yield Row("100 B, batched: records a second", rates, " M", at_least=2)


def long_poll(rig: Rig) -> Iterator[Row]:
    runs = [rig.bench("--consumers 1 --duration 1s --no-floor") for _ in range(3)]
    whole = column(runs, "end_to_end_latency_us", "p50")
    yield times("Long poll: end-to-end p50 to ack p50", whole, acks(runs), 1.5)


def restart(rig: Rig) -> Iterator[Row]:
    broker, seconds = Broker(rig), []
    broker.bench(f"{BULK} --topic t --max-bytes 10GB --duration 100s")
    for _ in range(3):
        before = broker.metric("appended_bytes")
        load = broker.start_bench(f"{BULK} --topic t")
        wait_until("it is loaded", lambda: broker.metric("appended_bytes") > before + 200 * MIB)  # noqa: B023
        killed = time.monotonic()
        broker.process.kill()
        broker.process.wait()
        broker.start()
        last = broker.partitions("t")[0]["end"] - 1
        broker.cli("produce t --partition 0 --key k --null")
        records = broker.cli(f"consume t --partition 0 --from {last}").splitlines()
        seconds.append(time.monotonic() - killed)
        load.wait()
        if [json.loads(record)["offset"] for record in records] != [last, last + 1]:
            raise UnmeasuredError("the last records did not come back")
    yield Row("SIGKILL under load, 10 GB stored: to ack and read", seconds, " s", 1)


def idle(rig: Rig) -> Iterator[Row]:
    broker = Broker(rig)
    broker.bench("--max-bytes 100")
    time.sleep(1)
    busy = broker.cpu_percent(5)
    yield Row("Idle shard: memory", [broker.peak_memory_mib()], " MiB", 64)
    yield Row("Idle shard: CPU", [busy], "%", 1)


def trickle(rig: Rig) -> Iterator[Row]:
    broker = Broker(rig).warm()
    load = broker.start_bench("--topic t --rate 100 --duration 7s")
    time.sleep(1)
    busy = broker.cpu_percent(5)
    report(load)
    yield Row("100 requests a second: CPU", [busy], "%", 5)


def backlog(rig: Rig) -> Iterator[Row]:
    broker = Broker(rig, 'broker.memory = "256MiB"')
    broker.bench(
        f"{BULK} --producers 8 --consumers 16 --backlog --max-bytes 2560MiB --duration 60s"
    )
    yield Row("Backlog of ten times memory: peak memory", [broker.peak_memory_mib()], " MiB", 256)


TARGETS: list[Target] = [latency, crowd, batches, small, long_poll, restart, idle, trickle, backlog]
