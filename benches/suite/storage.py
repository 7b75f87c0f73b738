"""One node's disk: draining, cleaning, retention and space."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from .rig import (
    BULK,
    FLOOR,
    MIB,
    Broker,
    Rig,
    Row,
    Target,
    UnmeasuredError,
    against_floor,
    interleave,
    percent,
    report,
    share,
    wait_until,
)

# Small segments reach a steady state in seconds, and keep the allowance small beside the data.
SPACE_SEGMENT_MIB = 8
ALLOWANCE_MIB = 16 * SPACE_SEGMENT_MIB + 32
# Records of 100 B, which fill more of the log than its cache can hold.
SCATTERED = 1_000_000


def drain(rig: Rig) -> Iterator[Row]:
    flags = f"{BULK} --consumers 4 --backlog --max-bytes 2GiB {FLOOR}"
    runs = [run | run["consumed"] for run in (rig.bench(flags) for _ in range(3))]
    shares, note = percent(runs, "read"), against_floor(runs, "read")
    yield Row("Draining a backlog: of the disk's reads", shares, "%", at_least=70, note=note)


def scattered_backlog(rig: Rig) -> Callable[[], float]:
    """Fills a broker. What it returns drains that from disk, and gives the records a second."""
    broker = Broker(rig)
    fill = f"--partitions 1000 --in-flight 1024 --max-bytes {100 * SCATTERED} --duration 100s"
    broker.bench(f"--topic t {fill}")

    def drain_once() -> float:
        # A restart empties its caches, and its reads bypass the kernel's.
        broker.restart()
        run = broker.bench("--topic t --producers 0 --consumers 1")
        if run["records"] != SCATTERED or broker.metric("disk_read_bytes") < 90 * SCATTERED:
            raise UnmeasuredError("the backlog did not all come from disk")
        return float(run["records_per_second"])

    return drain_once


def scattered(rig: Rig) -> Iterator[Row]:
    """Each binary has its own load generator, since an earlier broker lacks newer requests."""
    rigs = [rig, rig.another(rig.baseline)] if rig.baseline else [rig]
    ours, *baseline = interleave(*map(scattered_backlog, rigs))
    work = "Draining one-record batches of 1,000 partitions"
    yield Row(work, [rate / 1e3 for rate in ours], " k/s")
    for theirs in baseline:
        ratios = [one / two for one, two in zip(ours, theirs, strict=True)]
        note = f"against {median(theirs):.0f} records/s"
        yield Row("The same: to the baseline", ratios, "x", at_least=3, note=note)


def fifth_of_peak(broker: Broker, peak: float, duration: str) -> Callable[[], float]:
    flags = f"--size 1KiB --batch 256 --partitions 16 --topic paced --rate {peak / 5:.0f}"
    return lambda: float(broker.bench(f"{flags} --duration {duration}")["ack_latency_us"]["p99"])


def disturbance(work: str, calm: list[float], disturbed: list[float]) -> Row:
    ratios = [one / two for one, two in zip(disturbed, calm, strict=True)]
    return Row(work, ratios, "x", 2, note=f"{median(disturbed):.0f} against {median(calm):.0f} us")


def draining(rig: Rig) -> Iterator[Row]:
    broker, calm, disturbed = Broker(rig), [], []
    fill = broker.bench(f"{BULK} --topic t --max-bytes 8GiB --duration 100s")
    p99 = fifth_of_peak(broker, fill["records_per_second"], "1500ms")
    for _ in range(5):
        calm.append(p99())
        before = broker.metric("disk_read_bytes")
        reader = broker.start_bench("--topic t --producers 0 --consumers 4")
        wait_until("it drains", lambda: broker.metric("disk_read_bytes") > before)  # noqa: B023
        # The two loads share a core, and the producer's wait for it is not the broker's doing.
        for thread in Path(f"/proc/{reader.pid}/task").iterdir():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        disturbed.append(p99())
        if reader.poll() is not None:
            raise UnmeasuredError("the backlog ran out before the measurement did")
        reader.kill()
    yield disturbance("Fifth of peak, backlog draining: ack p99 to calm", calm, disturbed)


def cleaning(rig: Rig) -> Iterator[Row]:
    broker, calm, disturbed = Broker(rig), [], []
    peak = broker.bench(f"{BULK} --topic peak --max-bytes 2GiB")["records_per_second"]
    # A slow disk needs longer to leave the cleaner 1.5 GB, and the cleaner to finish an output.
    duration = f"{2000 * max(1, 1_000_000 / peak):.0f}ms"
    p99 = fifth_of_peak(broker, peak, duration)
    for _ in range(3):
        # Two thirds of each segment are deleted, so the cleaner must copy the rest.
        paced = f"{BULK} --duration {duration} --rate"
        kept = broker.start_bench(f"{paced} {peak / 4:.0f} --topic kept")
        broker.bench(f"{paced} {peak / 2:.0f} --topic doomed")
        report(kept)
        calm.append(p99())
        broker.cli("topic delete doomed")
        wait_until("the cleaner runs", lambda: broker.metric("cleaner_debt_bytes") > 512 * MIB)
        before = broker.metric("cleaner_rewritten_bytes")
        disturbed.append(p99())
        if broker.metric("cleaner_rewritten_bytes") == before:
            raise UnmeasuredError("the cleaner copied nothing during the measurement")
        wait_until("the cleaner ends", lambda: broker.metric("cleaner_debt_bytes") == 0)
        time.sleep(0.5)
        os.sync()
    yield disturbance("Fifth of peak, cleaner running: ack p99 to calm", calm, disturbed)


def retention(rig: Rig) -> Iterator[Row]:
    broker, flags = Broker(rig), f"{BULK} --topic t --max-bytes 1TB"
    # Until it writes into segments that it has used before.
    broker.bench(f"{flags} --set retention_bytes=32MiB --duration 6s")
    runs, bare = interleave(
        lambda: broker.bench(f"{flags} --warmup 500ms --duration 1s"),
        lambda: rig.bench(f"--bare {BULK} --duration 1s"),
    )
    yield share("1 KiB, batched, with retention: of the bare server", runs, bare, 95)


def space(rig: Rig, work: str, loads: dict[str, str]) -> Row:
    """The most by which the store's files exceed twice the live data while `loads` run."""
    broker = Broker(rig, f'store.segment_size = "{SPACE_SEGMENT_MIB}MiB"')
    running = [broker.start_bench(f"--topic {t} --duration 10s {f}") for t, f in loads.items()]
    time.sleep(1)
    samples = []
    while all(load.poll() is None for load in running):
        live = sum(each["bytes"] for topic in loads for each in broker.partitions(topic)) / MIB
        disk = broker.disk_mib()
        samples.append((disk - 2 * live, disk, live))
        time.sleep(0.25)
    for load in running:
        report(load)
    excess, disk, live = max(samples)
    written = broker.metric("flushed_bytes") / MIB
    note = f"{disk:.0f} MiB on disk, {live:.0f} live, {written:.0f} written in all"
    return Row(
        f"{work}: disk beyond twice live", [max(excess, 0)], " MiB", ALLOWANCE_MIB, note=note
    )


def space_mixed(rig: Rig) -> Iterator[Row]:
    paced = "--size 1KiB --batch 64 --partitions 4 --rate"
    year, second = f"{paced} 10000 --set retention=365d", f"{paced} 100000 --set retention=1s"
    yield space(rig, "Mixed retention", {"year": year, "second": second})


def space_small(rig: Rig) -> Iterator[Row]:
    yield space(rig, "100 B, one in flight", {"small": ""})


def wide(rig: Rig) -> Iterator[Row]:
    broker = Broker(rig)
    broker.bench(
        "--size 1KiB --batch 64 --in-flight 64 --partitions 10000 --consumers 2 --duration 2s"
    )
    files, descriptors = list(broker.data.rglob("*")), list(broker.proc().glob("fd/*"))
    yield Row("10,000 partitions: peak memory", [broker.peak_memory_mib()], " MiB", 1024)
    yield Row("10,000 partitions: files", [len(files)], "", 100)
    yield Row("10,000 partitions: descriptors", [len(descriptors)], "", 100)


def compaction(rig: Rig) -> Iterator[Row]:
    broker, keys, repeats, began = Broker(rig), 10_000_000, 1_000_000, time.monotonic()
    flags = (
        f"--size 16 --batch 1000 --in-flight 16 --keys {keys} --max-bytes {(keys + repeats) * 16}"
    )
    eager = "--set segment.ms=1000 --set min.cleanable.dirty.ratio=0"
    broker.bench(f"{flags} --set cleanup_policy=compact {eager} --duration 100s")
    wait_until("each key has one record", lambda: broker.metric("compacted_records") >= repeats)
    note = f"11 million records to 10 million in {time.monotonic() - began:.0f} s"
    peak = [broker.peak_memory_mib()]
    yield Row("Compacting 10 million keys: peak memory", peak, " MiB", 1024, note=note)


TARGETS: list[Target] = [
    drain,
    scattered,
    draining,
    cleaning,
    retention,
    space_mixed,
    space_small,
    wide,
    compaction,
]
