"""One trial: fresh nodes, the good client undisturbed, and then beside one load or a mix."""

from __future__ import annotations

import asyncio
import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from suite.rig import Rig, UnmeasuredError

from .good_client import GoodClient
from .link import BadAnswerError, Link
from .load import Load, Outcome, Protocol, Run
from .nodes import Nodes
from .result import Latency, Result

CALM_SECONDS = 2
# For a load's preparation and its last answers together.
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Options:
    binary: Path
    directory: Path
    nodes: int
    seed: int
    seconds: float
    cap_mib: int
    protocol: Protocol
    cores: list[int]
    is_short: bool
    # Whether loads run only while their core has nothing else to do.
    is_load_idle: bool


class Trial:
    def __init__(self, rig: Rig, options: Options) -> None:
        self.rig, self.options = rig, options
        self.nodes = Nodes(rig, options.nodes, options.cores, options.cap_mib)
        self.turns: dict[int, float] = {}
        self.turns_read_at = time.monotonic()

    def fork(self, core: int, work: Callable[..., None], *arguments: object) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()

        def child() -> None:
            os.sched_setaffinity(0, [core])
            gc.disable()
            work(theirs, *arguments)

        process = context.Process(target=child)
        process.start()
        theirs.close()
        self.rig.callback(process.join)
        self.rig.callback(process.kill)
        return ours

    def good_client(self, parent: Connection) -> None:
        client = GoodClient(self.nodes, self.options.protocol, self.options.seed)
        asyncio.run(client.serve(parent))

    def neighbour(self, parent: Connection, load: Load) -> None:
        """Tells the parent when it is ready, is told when to end, and sends its outcome."""
        options = self.options

        def start() -> float:
            parent.send(None)
            return float(parent.recv())

        async def work() -> None:
            try:
                async with asyncio.timeout(options.seconds + PATIENCE_SECONDS):
                    await load.body(run)
            except TimeoutError:
                run.outcome.fail(BadAnswerError("requests were still unanswered"))
            except (BadAnswerError, OSError) as error:
                run.outcome.fail(error)
            await run.begin()

        run = Run(load, self.nodes, options.seed, options.is_short, start)
        if options.is_load_idle:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        asyncio.run(work())
        run.outcome.answered = Link.answered
        parent.send(run.outcome)

    def receive(self, child: Connection) -> Any:  # noqa: ANN401
        """Watches the nodes meanwhile."""
        while not child.poll(0.2):
            self.nodes.note_memory()
            if time.monotonic() > self.turns_read_at + 20:
                self.note_turns()
        try:
            return child.recv()
        except EOFError:
            raise UnmeasuredError("a client has crashed") from None

    def note_turns(self) -> None:
        self.turns_read_at = time.monotonic()
        for node, turn in self.nodes.longest_turns_ms().items():
            self.turns[node] = max(self.turns.get(node, 0), turn)

    def measure(self, loads: list[Load]) -> Result:
        nodes, options, began = self.nodes, self.options, time.monotonic()
        good = self.fork(nodes.cores[3], self.good_client)
        self.receive(good)
        good.send(True)
        warming = self.receive(good)
        time.sleep(0.3 if options.is_short else CALM_SECONDS)
        good.send(True)
        calm = self.receive(good)
        terms, calm_turns = nodes.terms(), nodes.longest_turns_ms()

        neighbours = [self.fork(nodes.cores[4], self.neighbour, load) for load in loads]
        for neighbour in neighbours:
            self.receive(neighbour)
        good.send(True)
        preparing = self.receive(good)
        for neighbour in neighbours:
            neighbour.send(time.monotonic() + options.seconds)
        outcomes: list[Outcome] = [self.receive(neighbour) for neighbour in neighbours]
        good.send(False)
        loud = self.receive(good)

        self.note_turns()
        nodes.note_memory()
        return Result(
            name="+".join(load.name for load in loads),
            seconds=time.monotonic() - began,
            elections=nodes.terms() - terms,
            turn_ms=self.turns,
            calm_turn_ms=calm_turns,
            peak_mib=nodes.peak_mib,
            oom_kills=sum(it.kills() for it in nodes.cgroups.values()) if nodes.cgroups else None,
            ended=nodes.ended(),
            stalls=nodes.stalls(),
            ack=Latency.of(calm.ack, loud.ack, max(load.ack_ratio for load in loads)),
            tail=Latency.of(calm.tail, loud.tail),
            fetch=Latency.of(calm.fetch, loud.fetch),
            good_failures=[it for on in (warming, calm, preparing, loud) for it in on.failures],
            loads={load.name: it for load, it in zip(loads, outcomes, strict=True)},
        )
