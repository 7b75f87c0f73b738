"""Apache Iggy, under its own load tool, from binaries that were built elsewhere."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import urllib.request
from pathlib import Path
from typing import Any

from suite.rig import Report, Rig, wait_until

from .brokers import Peer, free_port, run
from .workloads import RETAINED_BYTES, Workload

STREAM = "bench-stream-1"
# With the first alone, it acknowledges from memory.
SYNCED = {"enforce_fsync": "true", "messages_required_to_save": "1"}


class Iggy(Peer):
    """Its tool has one request in flight on a connection, so it gets a connection for each."""

    name = "Iggy"

    def __init__(self, rig: Rig, binaries: Path) -> None:
        super().__init__(rig)
        self.tool, self.password = str(binaries / "iggy-bench"), secrets.token_hex()
        self.port, self.http, self.token = free_port(), free_port(), ""
        self.rates: dict[Workload, float] = {}
        variables = {
            "ROOT_USERNAME": "iggy",
            "ROOT_PASSWORD": self.password,
            "TCP_ADDRESS": f"127.0.0.1:{self.port}",
            "HTTP_ADDRESS": f"127.0.0.1:{self.http}",
            "QUIC_ENABLED": "false",
            "WEBSOCKET_ENABLED": "false",
            "HEARTBEAT_ENABLED": "false",
            "SYSTEM_SHARDING_CPU_ALLOCATION": "1",
            "SYSTEM_SHARDING_PIN_CORES": "false",
            "SYSTEM_LOGGING_LEVEL": "warn",
            "DATA_MAINTENANCE_MESSAGES_INTERVAL": "1s",
            "PARTITION_PREPARE_QUEUE_DEPTH": "64",
            "SYSTEM_SHARDING_INBOX_CAPACITY": "16384",
        }
        server = str(binaries / "iggy-server")
        version = run(rig.load_core, server, "--version").split()[-1]
        self.settings = f"{version}, one shard, {SYNCED}, TCP with no delay"
        self.serve(self.http, "env", *(f"IGGY_{k}={v}" for k, v in variables.items()), server)
        login = self.call("POST", "users/login", {"username": "iggy", "password": self.password})
        self.token = login["access_token"]["token"]

    def call(self, method: str, route: str, body: object = None) -> Any:  # noqa: ANN401
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.token}"}
        url = f"http://127.0.0.1:{self.http}/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read() or "null")

    def create(self, partitions: int) -> None:
        segment = max(RETAINED_BYTES // partitions // 2, 1 << 20) // 512 * 512
        topic = {
            "name": "topic-1",
            "partitions_count": partitions,
            "compression_algorithm": "none",
            "message_expiry": 0,
            "max_topic_size": RETAINED_BYTES,
            "options": SYNCED | {"segment_size": str(segment)},
        }
        self.call("POST", "streams", {"name": STREAM})
        self.call("POST", f"streams/{STREAM}/topics", topic)

    def holds_a_topic(self) -> bool:
        # Unlike rglob, this passes over a directory that goes meanwhile.
        names = (name for _, _, names in os.walk(self.rig.dir) for name in names)
        return any(name.endswith(".index") for name in names)

    def load(self, workload: Workload, batches: int, warms_up: bool) -> dict[str, float]:
        """`batches` on each connection."""
        connections, out = workload.producers * workload.in_flight, self.rig.dir / "reports"
        # Its partitions are then the topic's own, but the tool insists on two.
        kind = f"balanced-producer --partitions {max(workload.partitions, 2)}"
        # Each login hashes a password on the shard, which must not fall in the measurement.
        warmup_ms = 40 * connections * warms_up
        words = (
            f"--warmup-time {warmup_ms}ms "
            f"--reuse-streams --password {self.password} --message-size {workload.size} "
            f"--messages-per-batch {workload.batch} --message-batches {batches} "
            f"{kind if connections > 1 else 'pinned-producer'} --streams 1 "
            f"--producers {connections} tcp --nodelay --server-address 127.0.0.1:{self.port} "
            f"output --output-dir {out}"
        )
        run(self.rig.load_core, "env", "--chdir", str(self.rig.dir), self.tool, *words.split())
        report = json.loads(next(out.glob("*/report.json")).read_text())
        shutil.rmtree(out)
        # The tool's own rate rounds to whole messages in each 10 ms, and skips the empty ones.
        producers = [it["summary"] for it in report["individual_metrics"]]
        # They share one count of batches, so one that starts late may get none.
        senders = [it for it in producers if it["total_messages"]]
        rate = sum(it["total_messages"] / it["total_time_secs"] for it in senders)
        return {**report["group_metrics"][0]["summary"], "rate": rate}

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        # Its tool times a request from when it leaves, so it has no open loop.
        if workload.rate or workload.workers:
            return None
        self.create(workload.partitions)
        in_flight, batches = workload.producers * workload.in_flight * workload.batch, 2000
        if warms_up:
            if workload not in self.rates:
                trial = self.load(workload, 500 if in_flight == 1 else 10, warms_up)
                self.rates[workload] = trial["rate"]
            batches = max(round(self.rates[workload] * seconds / in_flight), 10)
        summary = self.load(workload, batches, warms_up)
        self.call("DELETE", f"streams/{STREAM}")
        wait_until("Iggy has deleted the topic", lambda: not self.holds_a_topic())
        rate = summary["rate"]
        latency = {it: 1000 * summary[f"average_{it}_latency_ms"] for it in ("p50", "p99")}
        return {
            "records": batches * in_flight,
            "records_per_second": rate,
            "megabytes_per_second": rate * workload.size / 1e6,
            "ack_latency_us": latency,
        }
