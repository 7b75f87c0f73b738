"""End-to-end latency under Kafka's stock Java client."""

from __future__ import annotations

import json
import select
import subprocess

from suite.rig import PATIENCE_SECONDS, Report, Rig, UnmeasuredError

from .brokers import Peer, compile_java
from .workloads import Workload


class JavaClient:
    """One JVM for every broker, so that it is warmed up once and is the same for all."""

    def __init__(self, rig: Rig) -> None:
        self.log = rig.dir / "java-client.txt"
        command = compile_java(rig, "kafka", "EndToEnd")
        # On one core, the optimizing compiler's time slices would be most of the figure.
        command += ["-Xms512m", "-XX:TieredStopAtLevel=1"]
        command += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "EndToEnd"]
        self.rig, self.command = rig, command
        self.process = self.start()

    def start(self) -> subprocess.Popen[str]:
        with self.log.open("w") as log:
            pipe = subprocess.PIPE
            process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        self.rig.callback(self.rig.enter_context(process).kill)
        return process

    def measure(self, peer: Peer, workload: Workload, seconds: float) -> Report | None:
        if not peer.kafka_address:
            return None
        orders, answers = self.process.stdin, self.process.stdout
        assert orders and answers
        shape = f"{workload.partitions} {workload.size} {seconds * 1000:.0f}"
        print(peer.kafka_address, shape, peer.flush, file=orders, flush=True)
        ready, _, _ = select.select([answers], [], [], seconds + PATIENCE_SECONDS)
        if not ready or not (answer := answers.readline()):
            said = self.log.read_text()[-2000:]
            self.process.kill()
            self.process = self.start()
            raise UnmeasuredError(f"the Java client failed: {said}")
        peer.settle()
        return dict(json.loads(answer))
