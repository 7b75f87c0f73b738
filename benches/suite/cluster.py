"""The targets of a cluster: three nodes on this machine, on the shipped timeouts."""

from __future__ import annotations

import os
import random
import signal
import time
from collections.abc import Iterator
from statistics import median

from .nodes import NODES, Cluster, Probe, librdkafka_probe, rust_probe
from .rig import BULK, FLOOR, Broker, Rig, Row, Target, UnmeasuredError, column, percent, report

KILLS = 20
ROLLING_ROUNDS = 2
# 1 KiB records in each 5 ms: 20 MB/s.
ROLLING_BURST = 100
ENDURANCE_SECONDS = 600


def pauses(
    cluster: Cluster, probes: list[Probe], how: signal.Signals, count: int
) -> list[list[float]]:
    """Ends and starts each node in turn. Gives each probe's longest wait in each round, in ms."""
    time.sleep(1)
    rounds = [[probe.longest_wait() for probe in probes]]
    for number in range(count):
        node = NODES[number % len(NODES)]
        # Off the beat of the nodes' timers.
        time.sleep(0.2 + random.random() / 10)
        cluster.end(node, how)
        time.sleep(0.1)
        # The node stays down until writes flow without it.
        without = [probe.longest_wait() for probe in probes]
        cluster.start(node)
        cluster.settle()
        time.sleep(0.1)
        rounds.append(
            [max(wait, it.longest_wait()) for wait, it in zip(without, probes, strict=True)]
        )
    return [[1000 * wait for wait in waits] for waits in zip(*rounds[1:], strict=True)]


def spread(waits: list[float]) -> str:
    return f"median {median(waits):.0f}, worst {max(waits):.0f} ms"


def failover(rig: Rig) -> Iterator[Row]:
    cluster = Cluster(rig)
    probes = [rust_probe(cluster), librdkafka_probe(cluster)]
    rust, kafka = pauses(cluster, probes, signal.SIGKILL, KILLS)
    if failed := sum(probe.finish() for probe in probes):
        raise UnmeasuredError(f"{failed} writes failed")
    note = f"{spread(rust)}; librdkafka: {spread(kafka)}"
    yield Row(
        f"SIGKILL of a leader: longest ack of {KILLS} kills", [max(rust)], " ms", 1000, note=note
    )


def rolling_restart(rig: Rig) -> Iterator[Row]:
    cluster = Cluster(rig)
    probes = [rust_probe(cluster, ROLLING_BURST), librdkafka_probe(cluster)]
    rust, kafka = pauses(cluster, probes, signal.SIGTERM, ROLLING_ROUNDS * len(NODES))
    failed, sent = sum(it.finish() for it in probes), sum(len(it.due) for it in probes)
    yield Row("Rolling restart: failed writes", [failed], "", 0, note=f"of {sent}")
    note = f"{spread(rust)}; librdkafka: {spread(kafka)}"
    yield Row("Rolling restart: longest ack", [max(rust)], " ms", 200, note=note)


def cluster_latency(rig: Rig) -> Iterator[Row]:
    cluster, single, flags = Cluster(rig), Broker(rig), "--duration 700ms"
    # A new log zeroes its first segments, which holds up every write to the disk.
    single.bench("--duration 2s")
    cluster.bench("--duration 4s --partitions 3 --no-floor --keep")
    alone, replicated = [], []
    for number in range(2 * len(NODES)):
        alone.append(single.bench(flags))
        # Topics that are kept take the lanes, and so the leaders, in turn.
        replicated.append(cluster.bench(f"{flags} --no-floor --keep --topic t{number}"))
    ours, theirs = (column(runs, "ack_latency_us", "p50") for runs in (replicated, alone))
    ratios = [one / two for one, two in zip(ours, theirs, strict=True)]
    note = f"{median(ours):.0f} against {median(theirs):.0f} us"
    yield Row("Three nodes, one in flight: ack p50 to one node's", ratios, "x", 3, note=note)


def cluster_bandwidth(rig: Rig) -> Iterator[Row]:
    runs = []
    for _ in range(3):
        # Fresh nodes, so that no run writes into segments that an earlier one left.
        with Rig(rig.binary, rig.dir) as fresh:
            cluster = Cluster(fresh)
            os.sync()
            runs.append(cluster.bench(f"{BULK} --max-bytes 1GiB --keep {FLOOR}"))
    shares = [len(NODES) * share for share in percent(runs, "write_preallocated")]
    disk = median(column(runs, "floor", "preallocated_megabytes_per_second"))
    note = f"{median(column(runs, 'megabytes_per_second')):.0f} MB/s; the disk {disk:.0f}"
    yield Row("Three nodes, batched: of a third of the disk", shares, "%", at_least=70, note=note)


def endurance(rig: Rig, seconds: int = ENDURANCE_SECONDS) -> Iterator[Row]:
    cluster = Cluster(rig)
    before = cluster.elections()
    if before == 0:
        raise UnmeasuredError("the logs do not show the first elections")
    flags = f"--set retention_bytes=32MiB --duration {seconds}s --max-bytes 100TB --no-floor"
    load = cluster.start_bench(f"{BULK} {flags}")
    load.wait(2 * seconds)
    elections = cluster.elections() - before
    if load.returncode:
        lines = [line for node in NODES for line in cluster.log(node).splitlines()]
        news = sorted(it for it in lines if " INFO " in it or "stuck" in it or "silent" in it)
        raise UnmeasuredError("\n".join([load.communicate()[1], *news[-20:]]))
    run = report(load)
    if run["stopped_by"] != "duration":
        raise UnmeasuredError(f"the load was stopped by {run['stopped_by']}")
    rate, longest = run["megabytes_per_second"], run["ack_latency_us"]["max"] / 1000
    note = f"{rate:.0f} MB/s; longest ack {longest:.0f} ms"
    yield Row(f"{seconds} s at full load, with retention: elections", [elections], "", 0, note=note)


TARGETS: list[Target] = [failover, rolling_restart, cluster_latency, cluster_bandwidth, endurance]
