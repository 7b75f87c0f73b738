"""Kafka transactions on one node: the wait for a commit, and what they cost in throughput."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from .rig import Rig, Row, Target, column, pairs

KAFKA = "--protocol kafka --acks all"


def commit(rig: Rig) -> Iterator[Row]:
    flags = f"{KAFKA} --partitions 2 --duration 500ms --no-floor"
    runs = [(rig.bench(flags), rig.bench(f"{flags} --transaction 2")) for _ in range(7)]
    acks = column([plain for plain, _ in runs], "ack_latency_us", "p50")
    commits = column([other for _, other in runs], "commit_latency_us", "p50")
    ratios = [one / two for one, two in zip(commits, acks, strict=True)]
    note = f"{median(commits):.0f} against {median(acks):.0f} us"
    yield Row("Commit over two partitions: p50 to a plain ack's", ratios, "x", 4, note=note)


def transactions(rig: Rig) -> Iterator[Row]:
    load = "--size 1KiB --batch 250 --in-flight 4 --producers 8 --partitions 16 --max-bytes 1GiB"
    plain = f"{KAFKA} {load}"
    ratios, note = pairs(rig, plain, f"{plain} --transaction 4", "megabytes_per_second")
    shares = [100 * ratio for ratio in ratios]
    work = "Transactions of 1,000 x 1 KiB: of plain throughput"
    yield Row(work, shares, "%", at_least=80, note=f"{note} MB/s")


TARGETS: list[Target] = [commit, transactions]
