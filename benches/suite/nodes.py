"""Three nodes on this machine, and producers that time each of their records."""

from __future__ import annotations

import json
import os
import secrets
import signal
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from .rig import PATIENCE_SECONDS, Process, Report, Rig, UnmeasuredError, output, report, wait_until

NODES = (1, 2, 3)
WIRE, INTERNAL, KAFKA, HEALTH = 19000, 19001, 19092, 19080
TICK_SECONDS = 0.005


class Cluster:
    """Nodes of one shard each, on their defaults. They and the load take the cores in turn."""

    def __init__(self, rig: Rig, nodes: tuple[int, ...] = NODES, cores: Sequence[int] = ()) -> None:
        self.rig, self.nodes, self.processes = rig, nodes, dict[int, Process]()
        self.cores = cores or (sorted(os.sched_getaffinity(0)) * 4)[:4]
        self.network = f"127.255.{os.getpid() % 256}"
        (rig.dir / "token").write_text(secrets.token_hex())
        for node in nodes:
            lines = (f"{key} = {json.dumps(value)}\n" for key, value in self.settings(node).items())
            (rig.dir / f"node{node}.toml").write_text("".join(lines))
            self.start(node)
        self.settle()

    def settings(self, node: int) -> dict[str, object]:
        return {
            "broker.listen": self.address(node),
            "broker.kafka_listen": self.address(node, KAFKA),
            "broker.metadata_dir": str(self.rig.dir / f"metadata{node}"),
            "store.data_dir": str(self.rig.dir / f"log{node}"),
            "runtime.cores": [self.cores[node - 1]],
            "observability.health_listen": self.address(node, HEALTH),
            "observability.metrics_listen": "off",
            "cluster.node_id": node,
            "cluster.listen": self.address(node, INTERNAL),
            "cluster.peers": [f"{peer}@{self.address(peer, INTERNAL)}" for peer in self.nodes],
            "cluster.token_file": str(self.rig.dir / "token"),
        }

    def address(self, node: int, port: int = WIRE) -> str:
        return f"{self.network}.{node}:{port}"

    def addresses(self, port: int = WIRE) -> str:
        return ",".join(self.address(node, port) for node in self.nodes)

    def start(self, node: int) -> None:
        command = [str(self.rig.binary), "serve", "--config", f"node{node}.toml"]
        with (self.rig.dir / f"node{node}.log").open("a") as log:
            process = subprocess.Popen(command, cwd=self.rig.dir, stdout=log, stderr=log, text=True)
        self.processes[node] = self.rig.enter_context(process)
        self.rig.callback(process.kill)

    def end(self, node: int, how: signal.Signals) -> None:
        self.processes[node].send_signal(how)
        status = self.processes[node].wait(PATIENCE_SECONDS)
        if status not in (0, -how):
            raise UnmeasuredError(f"node {node} ended with {status}: {self.log(node)[-2000:]}")

    def log(self, node: int) -> str:
        return (self.rig.dir / f"node{node}.log").read_text()

    def elections(self) -> int:
        """How often a node has begun to lead a lane or the catalog."""
        return sum(self.log(node).count(": leading ") for node in self.nodes)

    def cli(self, words: str) -> Report:
        arguments = [*words.split(), "--server", self.addresses(), "--json"]
        return dict(json.loads(output(self.rig.spawn(*arguments))))

    def is_writable(self, node: int) -> bool:
        if self.processes[node].poll() is not None:
            raise UnmeasuredError(f"node {node} has ended: {self.log(node)[-2000:]}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://{self.address(node, HEALTH)}/writable"):
            return True
        return False

    def settle(self) -> None:
        def is_settled() -> bool:
            status = self.cli("cluster status --wait 1m")
            return all(it["lanes_led"] == 1 for it in status["nodes"])

        wait_until("the nodes are writable", lambda: all(map(self.is_writable, self.nodes)))
        wait_until("each node leads a lane", is_settled)

    def start_bench(self, flags: str) -> Process:
        place = ["--dir", str(self.rig.dir), "--cores", str(self.cores[3])]
        return self.rig.spawn(
            "bench", "--json", "--server", self.address(1), *place, *flags.split()
        )

    def bench(self, flags: str) -> Report:
        return report(self.start_bench(flags))


class Probe:
    """Feeds a producer `burst` lines every tick, and notes how long each waits for its ack."""

    def __init__(
        self,
        rig: Rig,
        command: list[str],
        line: Callable[[int], str],
        acknowledged: Callable[[str], int | None],
        burst: int = 1,
    ) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )
        rig.enter_context(self.process)
        rig.callback(self.process.kill)
        self.due: list[float] = []
        self.waits: list[float] = []
        self.failures, self.read, self.is_feeding = 0, 0, True
        self.threads = [
            threading.Thread(target=self.feed, args=(line, burst), daemon=True),
            threading.Thread(target=self.listen, args=(acknowledged,), daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def feed(self, line: Callable[[int], str], burst: int) -> None:
        # Records are timed from their place in the schedule, so a full pipe counts as waiting.
        due, stdin = time.monotonic(), self.process.stdin
        with suppress(OSError, ValueError):
            while stdin and self.is_feeding:
                first = len(self.due)
                self.due += [due] * burst
                stdin.write("".join(map(line, range(first, first + burst))))
                stdin.flush()
                due += TICK_SECONDS
                time.sleep(max(due - time.monotonic(), 0))

    def listen(self, acknowledged: Callable[[str], int | None]) -> None:
        with suppress(ValueError):
            for answer in self.process.stdout or []:
                if (number := acknowledged(answer)) is None:
                    self.failures += 1
                else:
                    self.waits.append(time.monotonic() - self.due[number])

    def longest_wait(self) -> float:
        """Since the last call, once the producer has caught up."""
        sent = len(self.due)

        def has_caught_up() -> bool:
            if self.process.poll() is not None:
                raise UnmeasuredError(f"{self.process.args!r} has ended; {self.failures} failed")
            # Partitions answer out of order, so count on no more than a few ticks being in flight.
            answered = len(self.waits) + self.failures
            return answered >= sent and self.due[max(answered - 1, 0)] > time.monotonic() - 0.05

        wait_until("the records are answered", has_caught_up)
        first, self.read = self.read, len(self.waits)
        return max(self.waits[first : self.read], default=0)

    def finish(self) -> int:
        """How many records were not acknowledged."""
        self.is_feeding = False
        self.threads[0].join(PATIENCE_SECONDS)
        if self.process.stdin:
            self.process.stdin.close()
        self.threads[1].join(PATIENCE_SECONDS)
        return len(self.due) - len(self.waits)


def rust_probe(cluster: Cluster, burst: int = 1) -> Probe:
    """`millrace produce`, which is the Rust client on its defaults, with lines of 1 KiB."""
    cluster.cli("topic create rust --partitions 3")
    command = [str(cluster.rig.binary), "produce", "rust", "--json"]
    value = secrets.token_hex(512) + "\n"

    def acknowledged(answer: str) -> int | None:
        receipt = json.loads(answer)
        return int(receipt["line"]) - 1 if "offset" in receipt else None

    command += ["--server", cluster.addresses()]
    return Probe(cluster.rig, command, lambda _: value, acknowledged, burst)


def librdkafka_probe(cluster: Cluster) -> Probe:
    """The tests' driver: an idempotent producer that reconnects promptly."""
    root = Path(__file__).resolve().parents[2]
    home = root / "target/tmp/clients/librdkafka"
    if subprocess.run([root / "tests/clients/install.sh", "librdkafka", home]).returncode:
        raise UnmeasuredError("librdkafka cannot be installed")
    cluster.cli("topic create kafka --partitions 3")
    command = [str(home / "driver"), "produce", cluster.addresses(KAFKA), "kafka"]

    def acknowledged(answer: str) -> int | None:
        kind, number, *_ = answer.split("\t")
        return int(number) if kind == "ack" else None

    command += ["enable.idempotence=true", "reconnect.backoff.max.ms=500"]
    return Probe(cluster.rig, command, lambda number: f"1\t{number}\tvalue\t\n", acknowledged)
