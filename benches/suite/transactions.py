"""Kafka transactions on one node: the wait for a commit, and what they cost in throughput."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from .rig import KAFKA, Rig, Row, Target, column, on_new_brokers, share


def commit(rig: Rig) -> Iterator[Row]:
    flags = f"{KAFKA} --acks all --partitions 2 --duration 500ms --no-floor"
    runs = [(rig.bench(flags), rig.bench(f"{flags} --transaction 2")) for _ in range(7)]
    acks = column([plain for plain, _ in runs], "ack_latency_us", "p50")
    commits = column([other for _, other in runs], "commit_latency_us", "p50")
    ratios = [one / two for one, two in zip(commits, acks, strict=True)]
    note = f"{median(commits):.0f} against {median(acks):.0f} us"
    yield Row("Commit over two partitions: p50 to a plain ack's", ratios, "x", 4, note=note)


def transactions(rig: Rig) -> Iterator[Row]:
    load = "--size 1KiB --batch 250 --in-flight 4 --producers 8 --partitions 16 --max-bytes 1GiB"
    plain = f"{KAFKA} --acks all {load}"
    base, runs = on_new_brokers(rig, plain, f"{plain} --transaction 4")
    yield share("Transactions of 1,000 x 1 KiB: of plain throughput", runs, base, 80)


TARGETS: list[Target] = [commit, transactions]
