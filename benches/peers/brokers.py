"""What every broker in the comparison does, and Millrace.

Each has the broker's core, and its load has the other.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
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

from .network import listeners_off_loopback
from .workloads import ALONE, RETAINED_BYTES, Workload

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


def compile_java(rig: Rig, libraries: str, name: str) -> list[str]:
    """Compiles `java/NAME.java`, and gives the start of a command for it on the load's core."""
    classes, source = f"{fetch_libraries(libraries)}/*", str(HERE / f"java/{name}.java")
    run(rig.load_core, "javac", "-proc:none", "-cp", classes, "-d", str(rig.dir), source)
    return ["taskset", "-c", str(rig.load_core), "java", "-cp", f"{classes}:{rig.dir}"]


class Peer:
    """A running broker. Between its turns it is stopped, so that it takes nothing from others."""

    name: str
    settings: str
    syncs = True
    # Its address, if it speaks Kafka's protocol, and what a topic needs there.
    kafka_address = ""
    flush = ""
    # Its address, if it speaks RocketMQ's remoting protocol.
    name_server = ""
    process: Process

    def __init__(self, rig: Rig) -> None:
        self.rig, self.pids = rig, list[int]()
        # Ports that it cannot be told to bind to loopback, and that only a namespace confines.
        self.unbound_ports: list[int] = []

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
        self.pids.append(self.process.pid)
        self.check_listeners()

    def check_listeners(self) -> None:
        for pid in self.pids:
            if strays := [it for it in listeners_off_loopback(pid) if it not in self.unbound_ports]:
                raise UnmeasuredError(f"{self.name} listens beyond loopback, on ports {strays}")

    def said(self) -> str:
        return (self.rig.dir / "log.txt").read_text()

    def wait_for_line(self, words: str) -> None:
        wait_until(f"{self.name} says {words}", lambda: words in self.said())

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGCONT)
        yield
        self.check_listeners()
        self.process.send_signal(signal.SIGSTOP)
        os.sync()

    def warm(self, seconds: float) -> None:
        """Gets past what only a new broker does, in `seconds` at most."""

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        """In the form of `millrace bench --json`. None if the peer cannot run the workload."""
        raise NotImplementedError

    def settle(self) -> None:
        """Waits until a topic that was deleted takes nothing more from its next turn."""

    def disk_flushes(self) -> int:
        """The cache flushes that the disk has completed, by its own count."""
        device = os.stat(self.rig.dir).st_dev
        block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
        stat = (block.parent if (block / "partition").exists() else block) / "stat"
        # A disk with no volatile cache is never flushed, so count its writes.
        has_cache = (stat.parent / "queue/write_cache").read_text().strip() == "write back"
        has_fua = (stat.parent / "queue/fua").read_text().strip() == "1"
        return int(stat.read_text().split()[15 if has_cache and not has_fua else 4])

    def syncs_for_each_ack(self) -> float:
        before = self.disk_flushes()
        acks = (self.measure(ALONE, SYNC_SECONDS, warms_up=False) or {})["records"]
        return float((self.disk_flushes() - before) / acks)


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


def bare(rig: Rig, workload: Workload, seconds: float) -> Report:
    """The bare server in the shape of `workload`, which is the host's limit."""
    flags = bench_flags(workload, seconds, warms_up=False).replace("--no-floor", "--bare")
    return rig.bench(flags)


class Millrace(Peer):
    name, settings = "Millrace", "its defaults"

    def __init__(self, rig: Rig, *settings: str) -> None:
        super().__init__(rig)
        self.broker = Broker(rig, *settings)
        self.name_server = self.broker.addresses.get("rocketmq", "")
        self.process, self.kafka_address = self.broker.process, self.broker.addresses["kafka"]
        self.pids.append(self.process.pid)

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
