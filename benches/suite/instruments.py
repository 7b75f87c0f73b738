"""What the timing of each write's stages costs."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from .rig import PAIRS, Broker, Rig, Row, Target


def stage_timing(rig: Rig) -> Iterator[Row]:
    """On lone records in a pipeline, which is the most writes that a core can be made to time."""
    brokers = [
        Broker(rig.enter_context(Rig(rig.binary, rig.dir)), f"observability.write_stages = {it}")
        for it in ("true", "false")
    ]
    for name, flags in ("pipelined", "--in-flight 256"), ("64 connections", "--producers 64"):
        costs: list[list[float]] = [[], []]
        for pair in range(PAIRS):
            for at in (0, 1) if pair % 2 else (1, 0):
                before = brokers[at].cpu_seconds()
                run = brokers[at].bench(f"{flags} --topic t --warmup 0s --duration 700ms")
                costs[at].append(1e6 * (brokers[at].cpu_seconds() - before) / run["records"])
        shares = [100 * (timed / plain - 1) for timed, plain in zip(*costs, strict=True)]
        note = f"{median(costs[0]):.2f} against {median(costs[1]):.2f} us"
        yield Row(f"Timing the stages, {name}: more CPU", shares, "%", 2, note=note)


TARGETS: list[Target] = [stage_timing]
