"""Redis Streams, which syncs before each acknowledgement."""

from __future__ import annotations

import csv
import re
import shutil
import time
from collections.abc import Iterator

from suite.rig import (
    Broker,
    Report,
    Rig,
    Row,
    UnmeasuredError,
    acks,
    interleave,
    times,
)

from .brokers import Peer, free_port, run
from .workloads import ALONE, Workload


class Redis(Peer):
    """Under its own load tool, which has no open loop. A batch is a pipeline of XADDs."""

    name = "Redis Streams"
    CONFIG = "--appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0"
    ENTRIES_MAX = 100_000

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        if not shutil.which("redis-server"):
            raise UnmeasuredError("redis-server is not installed")
        version = re.findall(r"v=(\S+)", run(rig.load_core, "redis-server", "--version"))[0]
        self.settings = f"{version}, {self.CONFIG}, no snapshots, {self.ENTRIES_MAX} entries kept"
        self.port = free_port()
        place = f"--bind 127.0.0.1 --port {self.port} {self.CONFIG}"
        self.serve(self.port, "redis-server", *place.split(), "--save", "")

    def call(self, tool: str, *words: str) -> str:
        return run(self.rig.load_core, tool, "-h", "127.0.0.1", "-p", str(self.port), *words)

    def load(self, workload: Workload, records: int) -> Report:
        pipeline = min(workload.batch * workload.in_flight, 4096)
        # The tool may give up at its very end if the last pipeline overshoots the count.
        records += -records % pipeline
        words = (
            f"--csv -n {records} -c {workload.producers} -r {workload.partitions} "
            f"-P {pipeline} XADD s:__rand_int__ MAXLEN ~ "
            f"{self.ENTRIES_MAX // workload.partitions} * v {'x' * workload.size}"
        )
        row = next(csv.DictReader(self.call("redis-benchmark", *words.split()).splitlines()))
        latency = {it: 1000 * float(row[f"{it}_latency_ms"]) for it in ("p50", "p99")}
        return {
            "records": records,
            "records_per_second": float(row["rps"]),
            "megabytes_per_second": float(row["rps"]) * workload.size / 1e6,
            "ack_latency_us": latency,
        }

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        if workload.rate or workload.workers:
            return None
        records = 2000
        if warms_up:
            trial = min(20 * workload.batch * workload.in_flight * workload.producers, 80_000)
            records = round(self.load(workload, max(trial, 500))["records_per_second"] * seconds)
        result = self.load(workload, records)
        self.call("redis-cli", "flushall")
        self.call("redis-cli", "bgrewriteaof")
        time.sleep(0.3)
        return result


def redis(rig: Rig) -> Iterator[Row]:
    """The row of `benches/targets` that needs a peer."""
    broker, peer = Broker(rig).warm(), Redis(rig.another())
    runs, theirs = interleave(
        lambda: broker.bench("--topic t --warmup 100ms --duration 500ms"),
        lambda: peer.load(ALONE, 1500),
    )
    yield times("One in flight: ack p50 to Redis's", acks(runs), acks(theirs), 0.65)
