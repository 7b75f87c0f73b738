"""Millrace beside RocketMQ, both under RocketMQ's Java remoting client."""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from suite.rig import Report, Rig, Row, UnmeasuredError, column, times

from .brokers import Millrace, Peer, compile_java
from .lone_send import SIZE, lone_send
from .rocketmq import RocketMQ

QUEUES = 16
# A JVM goes on compiling and indexing after a run. The next waits for that, but no longer.
QUIET_SECONDS_MAX = 1.5
WARM_RUN_SECONDS = 1


@dataclass(frozen=True)
class Work:
    name: str
    # As RemotingLoad.java names it.
    kind: str
    # Both brokers get the same number: this many for each of --seconds.
    messages: int
    batch: int = 1
    in_flight: int = 1
    # Times RocketMQ's throughput; or for sync sends, a share of its p50.
    target: float | None = None


WORKS = [
    Work("Sync send", "sync", 1_000, target=0.5),
    Work("Sends, 256 in flight", "async", 8_000, in_flight=256, target=3),
    Work("Sends in batches of 32, 16 in flight", "async", 30_000, batch=32, in_flight=16),
    Work("POP and ack, 16 workers", "pop", 6_000, batch=32, in_flight=16, target=3),
]

# By work, then by broker.
Runs = dict[str, dict[str, list[Report]]]


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def compiler_seconds(pid: int) -> float:
    """Of a JVM's just-in-time compilers."""
    total = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            if "Compiler" in (thread / "comm").read_text():
                total += int((thread / "schedstat").read_text().split()[0])
    return total / 1e9


class RemotingClient:
    """One JVM for both brokers, so that it is warmed up once and is the same for both."""

    def __init__(self, rig: Rig) -> None:
        self.log = rig.dir / "client.txt"
        command = compile_java(rig, "rocketmq-client", "RemotingLoad")
        command += ["-Xms1g", "-Xmx1g", f"-Duser.home={rig.dir}", "RemotingLoad"]
        with self.log.open("w") as log:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        rig.callback(rig.enter_context(self.process).kill)

    def next_line(self) -> str:
        """The client bounds each of its own waits, and ends if one runs out."""
        if not (self.process.stdout and (line := self.process.stdout.readline())):
            raise UnmeasuredError(f"the Java client failed: {self.log.read_text()[-2000:]}")
        return line

    def measure(self, peer: Peer, work: Work, seconds: float) -> Report:
        def counters() -> dict[str, float]:
            return {
                "broker_cpu": cpu_seconds(peer.process.pid),
                "client_cpu": cpu_seconds(self.process.pid),
                "broker_compiler": compiler_seconds(peer.process.pid),
                "client_compiler": compiler_seconds(self.process.pid),
                "flushes": peer.disk_flushes(),
            }

        shape = QUEUES, round(work.messages * seconds), SIZE, work.batch, work.in_flight
        topic = f"work{WORKS.index(work)}"
        print(peer.name_server, work.kind, topic, *shape, file=self.process.stdin, flush=True)
        self.next_line()
        before = counters()
        self.next_line()
        used = {name: it - before[name] for name, it in counters().items()}
        figures = json.loads(self.next_line())
        return dict(figures | used | {"per_second": figures["messages"] / figures["seconds"]})

    def wait_for_quiet(self, peer: Peer) -> None:
        def used() -> float:
            return cpu_seconds(peer.process.pid) + cpu_seconds(self.process.pid)

        for _ in range(round(QUIET_SECONDS_MAX / 0.15)):
            before = used()
            time.sleep(0.15)
            if used() - before < 0.025:
                return


def warm(client: RemotingClient, peers: list[Peer], seconds: float) -> None:
    """Neither broker is stopped meanwhile, so RocketMQ compiles during Millrace's turns too."""
    end = time.monotonic() + seconds
    while True:
        for work in WORKS:
            for peer in peers:
                client.measure(peer, work, min(WARM_RUN_SECONDS, seconds))
        if time.monotonic() > end:
            return


def measure_pairs(
    client: RemotingClient, peers: list[Peer], work: Work, pairs: int, seconds: float
) -> dict[str, list[Report]]:
    runs: dict[str, list[Report]] = {peer.name: [] for peer in peers}
    for number in range(pairs):
        for peer in reversed(peers) if number % 2 else peers:
            with peer.turn():
                runs[peer.name].append(figures := client.measure(peer, work, seconds))
                client.wait_for_quiet(peer)
            if work.kind == "sync" and figures["flushes"] < 0.95 * figures["messages"]:
                raise UnmeasuredError(f"{peer.name} does not sync each lone message")
    return runs


def verdict(work: Work, ours: list[Report], theirs: list[Report]) -> Row:
    if work.kind == "sync" and work.target:
        waits = column(ours, "p50_us"), column(theirs, "p50_us")
        return times(f"{work.name}: p50, to RocketMQ's", *waits, work.target)
    rates, others = column(ours, "per_second"), column(theirs, "per_second")
    ratios = [one / two for one, two in zip(rates, others, strict=True)]
    note = f"{median(rates):.0f} against {median(others):.0f} messages/s"
    return Row(f"{work.name}, to RocketMQ's", ratios, "x", at_least=work.target, note=note)


def cpu_table(runs: Runs) -> str:
    def line(work: str, broker: str, *cells: str) -> str:
        return f"{work:<38}{broker:<10}" + "".join(f"{it:>12}" for it in cells)

    def cells(reports: list[Report], side: str) -> list[str]:
        seconds, messages, cpu, compiler = (
            sum(column(reports, it))
            for it in ("seconds", "messages", f"{side}_cpu", f"{side}_compiler")
        )
        return [f"{cpu / seconds:.0%}", f"{compiler / seconds:.0%}", f"{1e6 * cpu / messages:.1f}"]

    rest = "compiling", "us/message"
    lines = [line("CPU, of one core", "", "Broker", *rest, "Client", *rest)]
    for work, by_broker in runs.items():
        for broker, reports in by_broker.items():
            lines.append(line(work, broker, *cells(reports, "broker"), *cells(reports, "client")))
    return "\n".join(lines)


def compare_remoting(
    rig: Rig, out: Path, pairs: int, seconds: float, warm_seconds: float, say: Callable[[str], None]
) -> None:
    client = RemotingClient(rig)
    millrace = Millrace(rig.another(), 'broker.rocketmq_listen = "127.0.0.1:0"')
    peers: list[Peer] = [millrace, RocketMQ(rig.another())]
    say("warming up")
    warm(client, peers, warm_seconds)
    for peer in peers:
        with peer.turn():
            client.wait_for_quiet(peer)
    runs: Runs = {}
    for work in WORKS:
        say(work.name)
        runs[work.name] = measure_pairs(client, peers, work, pairs, seconds)
        print(verdict(work, *runs[work.name].values()), flush=True)
    with millrace.turn():
        lone = lone_send(millrace.broker)
    print(lone, "", cpu_table(runs), sep="\n")
    out.mkdir(parents=True, exist_ok=True)
    settings = {peer.name: peer.settings for peer in peers}
    whole = {"brokers": settings, "runs": runs, "lone_send_to_wire": lone.samples}
    (out / "remoting.json").write_text(json.dumps(whole, indent=1))
