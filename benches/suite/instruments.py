"""What the timing of each write's stages costs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from statistics import median

from .rig import Broker, Rig, Row, Target, interleave


def cost(broker: Broker, flags: str) -> float:
    """The broker's CPU time for each record, in us."""
    before = broker.cpu_seconds()
    run = broker.bench(f"{flags} --topic t --duration 500ms")
    return float(1e6 * (broker.cpu_seconds() - before) / run["records"])


def stage_timing(rig: Rig) -> Iterator[Row]:
    """On lone records in a pipeline, which is the most writes that a core can be made to time."""
    brokers = [
        Broker(rig.another(), f"observability.write_stages = {it}") for it in ("true", "false")
    ]
    for name, flags in ("pipelined", "--in-flight 256"), ("64 connections", "--producers 64"):
        costs = interleave(*(partial(cost, broker, flags) for broker in brokers))
        shares = [100 * (timed / plain - 1) for timed, plain in zip(*costs, strict=True)]
        note = f"{median(costs[0]):.2f} against {median(costs[1]):.2f} us"
        yield Row(f"Timing the stages, {name}: more CPU", shares, "%", 2, note=note)


TARGETS: list[Target] = [stage_timing]
