"""Apache Kafka, with and without a sync before each acknowledgement."""

from __future__ import annotations

import re

from suite.rig import (
    Report,
    Rig,
    wait_until,
)

from .brokers import Peer, bench_flags, fetch_libraries, finish, free_port, run
from .workloads import ALONE, BULK, CROWD, RETAINED_BYTES, Workload


class Kafka(Peer):
    name = "Kafka"
    CONFIG = (
        "num.network.threads=2 num.io.threads=8 socket.receive.buffer.bytes=-1 "
        "socket.send.buffer.bytes=-1 log.retention.check.interval.ms=1000 "
        "log.initial.task.delay.ms=0 log.segment.delete.delay.ms=0 log.cleaner.threads=1 "
        "log.index.size.max.bytes=262144 "
        # Or its controller would fence it for having been stopped between its turns.
        "broker.session.timeout.ms=3600000"
    )
    JAVA = "-Xms2g -Xmx2g -XX:+UseG1GC -XX:MaxGCPauseMillis=20"

    def __init__(self, rig: Rig, syncs: bool) -> None:
        super().__init__(rig)
        self.syncs, self.name = syncs, "Kafka" if syncs else "Kafka, not syncing"
        self.flush = "flush.messages=1" if syncs else ""
        self.settings = f"4.4.0, {self.flush or 'no flush'}, {self.CONFIG}, {self.JAVA}"
        self.libraries = fetch_libraries("kafka")
        self.port, control = free_port(), free_port()
        self.kafka_address = f"127.0.0.1:{self.port}"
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
        flags = f"--protocol kafka --server {self.kafka_address} --set {' --set '.join(topic)}"
        flags += f" {bench_flags(workload, seconds, warms_up)}"
        result = finish(self.rig.start_bench(flags), seconds)
        self.settle()
        return result

    def settle(self) -> None:
        data = self.rig.dir / "kafka"
        wait_until("Kafka has deleted the topic", lambda: not any(data.glob("bench-*")))

    def own_tool(self, records: int) -> float:
        """Megabytes a second of Kafka's own producer, with BULK's records and batches."""
        self.rig.bench(
            f"--protocol kafka --server {self.kafka_address} --topic own --keep --partitions 16 "
            f"--max-bytes 100 --no-floor --set {self.flush or 'retention.ms=-1'}"
        )
        words = (
            f"--topic own --num-records {records} --record-size 1024 --throughput -1 "
            f"--warmup-records {records // 2} --command-property acks=all batch.size=262144 "
            f"linger.ms=20 enable.idempotence=false bootstrap.servers={self.kafka_address}"
        )
        tool = self.java("org.apache.kafka.tools.ProducerPerformance")
        said = run(self.rig.load_core, *tool, *words.split())
        return float(re.findall(r"([\d.]+) records/sec", said)[-1]) * 1024 / 1e6
