"""The nodes under test, each in a memory cgroup, and what can be seen of them from outside."""

from __future__ import annotations

import asyncio
import os
import re
import urllib.request
from contextlib import suppress
from pathlib import Path

from suite.cgroup import Cgroup
from suite.nodes import NODES, WIRE, Cluster
from suite.rig import Rig, wait_until

from . import wire
from .grpc import GrpcListener
from .link import BadAnswerError, Listener
from .remoting import RemotingListener

MEMORY_MIB = 256
METRICS, REMOTING, GRPC = 19100, 19876, 18081
LEADING = re.compile(r": leading group=(.*) term=(\d+)")
STALL = re.compile(r"the shard stalled.*? (?:cpu|time)=([\d.]+)([nµm]?s) task=(\S+)")
MILLISECONDS = {"ns": 1e-6, "µs": 1e-3, "ms": 1, "s": 1e3}

Metrics = dict[str, float]


def total(metrics: Metrics, name: str) -> float:
    return sum(it for series, it in metrics.items() if series.split("{")[0] == f"millrace_{name}")


class Nodes(Cluster):
    """The target has the first core and leads every lane. All else shares the other cores."""

    target = 1

    def __init__(self, rig: Rig, count: int, cores: list[int], cap_mib: int) -> None:
        self.cap_mib, self.cgroups = cap_mib, dict[int, Cgroup]()
        self.peak_mib = dict.fromkeys(NODES[:count], 0.0)
        # The nodes' cores, then the good client's and the load's.
        super().__init__(rig, NODES[:count], [cores[0], *(cores[1:] * 4)[:4]])

    def settings(self, node: int) -> dict[str, object]:
        settings = super().settings(node) | {
            "broker.memory": f"{MEMORY_MIB}MiB",
            "broker.rocketmq_listen": self.address(node, REMOTING),
            "broker.rocketmq_grpc_listen": self.address(node, GRPC),
            "observability.metrics_listen": self.address(node, METRICS),
        }
        is_single = len(self.nodes) == 1
        return {key: it for key, it in settings.items() if not (is_single and "cluster." in key)}

    def start(self, node: int) -> None:
        group = Cgroup.make(self.rig, self.cap_mib)
        # A child inherits its parent's cores.
        own = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [self.cores[node - 1]])
        super().start(node)
        os.sched_setaffinity(0, own)
        if group and group.admit(self.processes[node].pid):
            self.cgroups[node] = group

    def settle(self) -> None:
        wait_until("the nodes are writable", lambda: all(map(self.is_writable, self.nodes)))
        if len(self.nodes) > 1:
            wait_until("one node leads every lane", lambda: asyncio.run(self.move_leaders()))

    async def move_leaders(self) -> bool:
        link = await self.listener(WIRE).dial()
        with suppress(BadAnswerError):
            await link.call(wire.create_topic("lanes", len(self.nodes)))
        try:
            for partition in range(len(self.nodes)):
                place = wire.request(
                    wire.ELECT_LEADER, topic="lanes", partition=partition, broker=self.target
                )
                await link.call(place)
        except BadAnswerError:
            return False
        finally:
            link.close()
        return total(self.scrape(self.target), "lane_writable") == len(self.nodes)

    def listener(self, port: int) -> Listener:
        kinds: dict[int, type[Listener]] = {REMOTING: RemotingListener, GRPC: GrpcListener}
        return kinds.get(port, Listener)(
            self.address(self.target).split(":")[0], port, port == WIRE
        )

    def scrape(self, node: int) -> Metrics:
        """Nothing, if the node does not answer."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{self.address(node, METRICS)}/metrics"
        with suppress(OSError), direct.open(url, timeout=10) as reply:
            lines = (it.rsplit(" ", 1) for it in reply.read().decode().splitlines() if it[0] != "#")
            return {series: float(value) for series, value in lines}
        return {}

    def leaders(self) -> dict[str, tuple[int, int]]:
        """The last term in which each lane and the catalog had a leader, and that node."""
        found: dict[str, tuple[int, int]] = {}
        for node in self.nodes:
            for group, term in LEADING.findall(self.log(node)):
                found[group] = max(found.get(group, (0, 0)), (int(term), node))
        return found

    def terms(self) -> int:
        """The sum over the lanes and the catalog. Only the log has the catalog's."""
        terms = {group: term for group, (term, _) in self.leaders().items()}
        for node in self.nodes:
            for series, term in self.scrape(node).items():
                if lane := re.fullmatch(r'millrace_lane_term\{lane="(\d+)"\}', series):
                    terms[f"lane {lane[1]}"] = max(terms.get(f"lane {lane[1]}", 0), int(term))
        return sum(terms.values())

    def longest_turns_ms(self) -> dict[int, float]:
        """Of the last 30 s at least. A node that lacks the gauge is left out."""
        turns = ((it, total(self.scrape(it), "longest_turn_microseconds")) for it in self.nodes)
        return {node: turn / 1000 for node, turn in turns if turn}

    def note_memory(self) -> None:
        """The kernel forgets a process's peak when it ends, so call this often."""
        for node, process in self.processes.items():
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                self.peak_mib[node] = int(status.split("VmHWM:")[1].split()[0]) / 1024

    def stalls(self) -> list[str]:
        """The longest logged stall of each task on each node, in CPU time, the longest first."""
        longest: dict[str, float] = {}
        for node in self.nodes:
            for time, unit, task in STALL.findall(self.log(node)):
                place = f"node {node}, in {task}"
                longest[place] = max(longest.get(place, 0), float(time) * MILLISECONDS[unit])
        worst = sorted(longest.items(), key=lambda it: -it[1])
        return [f"a stall of {time:.1f} ms on {place}" for place, time in worst if time >= 1]

    def ended(self) -> list[str]:
        return [
            f"node {node} ended with {process.returncode}"
            + (f": {self.log(node)[-500:]}" if process.returncode != -9 else "")
            for node, process in self.processes.items()
            if process.poll() is not None
        ]
