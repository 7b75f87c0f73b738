"""Publishing to one node: latency, throughput, restart and memory."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from statistics import median

from .rig import (
    BULK,
    FLOOR,
    MIB,
    PAIRS,
    Broker,
    Rig,
    Row,
    Target,
    UnmeasuredError,
    against_floor,
    bulk_pairs,
    column,
    pairs,
    percent,
    wait_until,
)


def latency(rig: Rig) -> Iterator[Row]:
    runs = [rig.bench(f"--duration 1s {FLOOR}") for _ in range(5)]
    for name, at_most in ("p50", 1.4), ("p99", 2):
        floor = median(run["floor"]["latency_us"][name] for run in runs)
        note = f"{median(column(runs, 'ack_latency_us', name)):.0f} against {floor:.0f} us"
        ratios = column(runs, "ratios", f"ack_{name}")
        yield Row(f"100 B, one in flight: ack {name} to the floor", ratios, "x", at_most, note=note)


def spinning(rig: Rig) -> Iterator[Row]:
    broker = Broker(rig, 'runtime.spin = "200us"')
    broker.bench("--duration 2s")
    flags = f"--server {broker.addresses['wire']} --duration 700ms --floor-time 300ms"
    runs = [rig.bench(flags) for _ in range(PAIRS)]
    floor = median(run["floor"]["latency_us"]["p50"] for run in runs)
    note = f"{median(column(runs, 'ack_latency_us', 'p50')):.0f} against {floor:.0f} us"
    ratios = column(runs, "ratios", "ack_p50")
    yield Row("The latency profile: ack p50 to the floor", ratios, "x", 1.15, note=note)


def bandwidth(rig: Rig) -> Iterator[Row]:
    runs = [rig.bench(f"{BULK} --max-bytes 2GiB {FLOOR}") for _ in range(5)]
    shares, note = percent(runs, "write_preallocated"), against_floor(runs, "preallocated")
    yield Row("1 KiB, batched: of the disk, preallocated", shares, "%", at_least=80, note=note)


def partitions(rig: Rig) -> Iterator[Row]:
    many = BULK.replace("--partitions 16", "--partitions 1000")
    yield bulk_pairs(rig, "1,000 partitions: of 16 partitions", many, 90)


def small(rig: Rig) -> Iterator[Row]:
    flags = "--batch 1000 --in-flight 16 --partitions 16 --duration 1s --no-floor"
    rates = [rig.bench(flags)["records_per_second"] / 1e6 for _ in range(3)]
    yield Row("100 B, batched: records a second", rates, " M", at_least=2)


def long_poll(rig: Rig) -> Iterator[Row]:
    runs = [rig.bench("--consumers 1 --duration 1s --no-floor") for _ in range(3)]
    whole, acks = (
        column(runs, "end_to_end_latency_us", "p50"),
        column(runs, "ack_latency_us", "p50"),
    )
    ratios = [one / two for one, two in zip(whole, acks, strict=True)]
    note = f"{median(whole):.0f} against {median(acks):.0f} us"
    yield Row("Long poll: end-to-end p50 to ack p50", ratios, "x", 1.5, note=note)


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
    before, seconds = broker.cpu_seconds(), 5
    time.sleep(seconds)
    yield Row("Idle shard: memory", [broker.peak_memory_mib()], " MiB", 64)
    yield Row("Idle shard: CPU", [100 * (broker.cpu_seconds() - before) / seconds], "%", 1)


def backlog(rig: Rig) -> Iterator[Row]:
    broker = Broker(rig, 'broker.memory = "256MiB"')
    broker.bench(
        f"{BULK} --producers 8 --consumers 16 --backlog --max-bytes 2560MiB --duration 60s"
    )
    yield Row("Backlog of ten times memory: peak memory", [broker.peak_memory_mib()], " MiB", 256)


def idempotent(rig: Rig) -> Iterator[Row]:
    yield bulk_pairs(rig, "Idempotent: of plain throughput", f"{BULK} --idempotent", 95)


def kafka(rig: Rig) -> Iterator[Row]:
    yield bulk_pairs(rig, "Kafka: of Wire v2's throughput", f"{BULK} --protocol kafka", 100)


def kafka_latency(rig: Rig) -> Iterator[Row]:
    flags = "--duration 400ms"
    ratios, note = pairs(rig, flags, f"{flags} --protocol kafka", "ack_latency_us", "p50")
    yield Row("Kafka: ack p50 to Wire v2's", ratios, "x", 1.1, note=f"{note} us")


TARGETS: list[Target] = [
    latency,
    spinning,
    bandwidth,
    partitions,
    small,
    long_poll,
    restart,
    idle,
    backlog,
    idempotent,
    kafka,
    kafka_latency,
]
