"""The brokers that are compared. Each has the broker's core, and its load has the other."""

from __future__ import annotations

import csv
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from suite.rig import (
    PATIENCE_SECONDS,
    Broker,
    Process,
    Report,
    Rig,
    UnmeasuredError,
    report,
    wait_until,
)

from .workloads import ALONE, BULK, CROWD, RETAINED_BYTES, Workload

HERE = Path(__file__).resolve().parent
SYNC_SECONDS = 1


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def run(core: int, *command: str) -> str:
    pinned = ["taskset", "-c", str(core), *command]
    done = subprocess.run(pinned, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    if done.returncode:
        raise UnmeasuredError(f"{command[0]} failed: {(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def fetch_libraries(name: str) -> Path:
    """The directory of jars that `java/NAME.xml` asks for."""
    jars = HERE.parents[1] / "target/tmp" / name
    if not jars.is_dir():
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
        maven = ["mvn", "--quiet", "--batch-mode", "--file", str(HERE / f"java/{name}.xml")]
        subprocess.run([*maven, *goal], check=True)
    return jars


class Peer:
    """A running broker. Between its turns it is stopped, so that it takes nothing from others."""

    name: str
    settings: str
    syncs = True
    process: Process

    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    def serve(self, port: int, *command: str) -> None:
        pinned = ["taskset", "-c", str(self.rig.broker_core), *command]
        with (self.rig.dir / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                pinned, cwd=self.rig.dir, stdout=log, stderr=log, text=True
            )
        self.rig.enter_context(self.process)
        self.rig.callback(self.process.kill)

        def has_started() -> bool:
            if self.process.poll() is not None:
                raise UnmeasuredError(f"{self.name} has ended: {self.said()[-2000:]}")
            return is_listening(port)

        wait_until(f"{self.name} listens", has_started)

    def said(self) -> str:
        return (self.rig.dir / "log.txt").read_text()

    def wait_for_line(self, words: str) -> None:
        wait_until(f"{self.name} says {words}", lambda: words in self.said())

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGCONT)
        yield
        self.process.send_signal(signal.SIGSTOP)
        os.sync()

    def warm(self, seconds: float) -> None:
        """Gets past what only a new broker does, in `seconds` at most."""

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        """In the form of `millrace bench --json`. None if the peer cannot run the workload."""
        raise NotImplementedError

    def syncs_for_each_ack(self) -> float:
        """The cache flushes that the disk completed, by its own count, for each lone record."""
        device = os.stat(self.rig.dir).st_dev
        block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
        stat = (block.parent if (block / "partition").exists() else block) / "stat"
        # A disk with no volatile cache is never flushed, so count its writes.
        has_cache = (stat.parent / "queue/write_cache").read_text().strip() == "write back"
        has_fua = (stat.parent / "queue/fua").read_text().strip() == "1"
        field = 15 if has_cache and not has_fua else 4
        before = int(stat.read_text().split()[field])
        acks = (self.measure(ALONE, SYNC_SECONDS, warms_up=False) or {})["records"]
        return float((int(stat.read_text().split()[field]) - before) / acks)


def bench_flags(workload: Workload, seconds: float, warms_up: bool) -> str:
    flags = (
        f"--size {workload.size} --batch {workload.batch} --in-flight {workload.in_flight} "
        f"--producers {workload.producers} --partitions {workload.partitions} --acks all "
        f"--warmup {int(warms_up)}s --duration {seconds * 1000:.0f}ms "
        "--max-bytes 100TB --no-floor"
    )
    return flags + (f" --rate {workload.rate} --consumers 1" if workload.rate else "")


def finish(load: Process, seconds: float) -> Report:
    load.wait(seconds + PATIENCE_SECONDS)
    return report(load)


class Millrace(Peer):
    name, settings = "Millrace", "its defaults"

    def __init__(self, rig: Rig, *settings: str) -> None:
        super().__init__(rig)
        self.broker = Broker(rig, *settings)
        self.process = self.broker.process

    def warm(self, seconds: float) -> None:
        self.measure(ALONE, seconds / 6, warms_up=False)

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report:
        if workload.workers:
            shape = f"--size {workload.size} --batch {workload.batch} --in-flight 64"
            shape += f" --partitions {workload.partitions} --consumers {workload.workers}"
            flags = f"--queue --backlog {shape} --max-bytes {seconds * 30:.0f}MB --no-floor"
            flags += f" --server {self.broker.addresses['wire']}"
            return dict(finish(self.rig.start_bench(flags), seconds)["consumed"])
        retention = f"--set retention_bytes={RETAINED_BYTES // workload.partitions}"
        flags = f"--server {self.broker.addresses['wire']} {retention}"
        flags += f" {bench_flags(workload, seconds, warms_up)}"
        return finish(self.rig.start_bench(flags), seconds)


class Kafka(Peer):
    name = "Kafka"
    CONFIG = (
        "num.network.threads=2 num.io.threads=8 socket.receive.buffer.bytes=-1 "
        "socket.send.buffer.bytes=-1 log.retention.check.interval.ms=1000 "
        "log.initial.task.delay.ms=0 log.segment.delete.delay.ms=0 log.cleaner.threads=1 "
        "log.index.size.max.bytes=262144"
    )
    JAVA = "-Xms2g -Xmx2g -XX:+UseG1GC -XX:MaxGCPauseMillis=20"

    def __init__(self, rig: Rig, syncs: bool) -> None:
        super().__init__(rig)
        self.syncs, self.name = syncs, "Kafka" if syncs else "Kafka, not syncing"
        self.flush = "flush.messages=1" if syncs else ""
        self.settings = f"4.4.0, {self.flush or 'no flush'}, {self.CONFIG}, {self.JAVA}"
        self.libraries = fetch_libraries("kafka")
        self.port, control = free_port(), free_port()
        lines = (
            "process.roles=broker,controller node.id=1 controller.listener.names=CONTROLLER "
            f"listeners=PLAINTEXT://127.0.0.1:{self.port},CONTROLLER://127.0.0.1:{control} "
            f"controller.quorum.voters=1@127.0.0.1:{control} log.dirs={rig.dir}/kafka "
            f"offsets.topic.replication.factor=1 {self.CONFIG}"
        )
        config = rig.dir / "kafka.properties"
        config.write_text("\n".join(lines.split()))
        store = ["format", "--cluster-id", "A" * 21 + "w", "--config", str(config)]
        run(rig.broker_core, *self.java("kafka.tools.StorageTool"), *store)
        self.serve(self.port, *self.java(*self.JAVA.split(), "kafka.Kafka"), str(config))

    def java(self, *arguments: str) -> list[str]:
        errors_only = "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"
        return ["java", "-cp", f"{self.libraries}/*", errors_only, *arguments]

    def warm(self, seconds: float) -> None:
        for workload in CROWD, BULK, ALONE:
            self.measure(workload, seconds / 3)

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        if workload.workers:
            return None
        retained = RETAINED_BYTES // workload.partitions
        segment = max(retained // 2, 1 << 20)
        topic = f"{self.flush} retention.bytes={retained} segment.bytes={segment}".split()
        flags = f"--protocol kafka --server 127.0.0.1:{self.port} --set {' --set '.join(topic)}"
        flags += f" {bench_flags(workload, seconds, warms_up)}"
        result = finish(self.rig.start_bench(flags), seconds)
        # It deletes the topic in the background, which must not run into its next turn.
        data = self.rig.dir / "kafka"
        wait_until("Kafka has deleted the topic", lambda: not any(data.glob("bench-*")))
        return result

    def own_tool(self, records: int) -> float:
        """Megabytes a second of Kafka's own producer, with BULK's records and batches."""
        self.rig.bench(
            f"--protocol kafka --server 127.0.0.1:{self.port} --topic own --keep --partitions 16 "
            f"--max-bytes 100 --no-floor --set {self.flush or 'retention.ms=-1'}"
        )
        words = (
            f"--topic own --num-records {records} --record-size 1024 --throughput -1 "
            f"--warmup-records {records // 2} --command-property acks=all batch.size=262144 "
            f"linger.ms=20 enable.idempotence=false bootstrap.servers=127.0.0.1:{self.port}"
        )
        tool = self.java("org.apache.kafka.tools.ProducerPerformance")
        said = run(self.rig.load_core, *tool, *words.split())
        return float(re.findall(r"([\d.]+) records/sec", said)[-1]) * 1024 / 1e6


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

    def load(self, workload: Workload, records: int) -> dict[str, str]:
        pipeline = min(workload.batch * workload.in_flight, 4096)
        # The tool may give up at its very end if the last pipeline overshoots the count.
        records += -records % pipeline
        words = (
            f"--csv -n {records} -c {workload.producers} -r {workload.partitions} "
            f"-P {pipeline} XADD s:__rand_int__ MAXLEN ~ "
            f"{self.ENTRIES_MAX // workload.partitions} * v {'x' * workload.size}"
        )
        return next(csv.DictReader(self.call("redis-benchmark", *words.split()).splitlines()))

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        if workload.rate or workload.workers:
            return None
        records = 2000
        if warms_up:
            trial = min(20 * workload.batch * workload.in_flight * workload.producers, 80_000)
            records = round(float(self.load(workload, max(trial, 500))["rps"]) * seconds)
        row = self.load(workload, records)
        self.call("redis-cli", "flushall")
        self.call("redis-cli", "bgrewriteaof")
        time.sleep(0.3)
        latency = {it: 1000 * float(row[f"{it}_latency_ms"]) for it in ("p50", "p99")}
        return {
            "records": records,
            "records_per_second": float(row["rps"]),
            "megabytes_per_second": float(row["rps"]) * workload.size / 1e6,
            "ack_latency_us": latency,
        }
