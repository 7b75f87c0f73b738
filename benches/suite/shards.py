"""What a second shard costs. Two cores cannot show scaling, so these count CPU for each record."""

from __future__ import annotations

from collections.abc import Iterator

from .rig import Broker, Rig, Row, Target


def shard_costs(rig: Rig) -> Iterator[Row]:
    """Both shards are on the broker's core, so a hop costs a context switch as well."""
    core = rig.broker_core
    for work, cores, partitions in (
        ("One shard", [core], 2),
        ("Two shards, the connection moved to its owner", [core, core], 1),
        ("Two shards, half of the writes crossing", [core, core], 2),
    ):
        with Rig(rig.binary, rig.dir) as fresh:
            broker = Broker(fresh, cores=cores)
            for shape, flags in ("alone", ""), ("batched", "--batch 1000 --in-flight 16"):
                costs = []
                for _ in range(3):
                    before = broker.cpu_seconds()
                    run = broker.bench(f"--partitions {partitions} --duration 500ms {flags}")
                    costs.append(1e6 * (broker.cpu_seconds() - before) / run["records"])
                yield Row(f"{work}, {shape}", costs, " us")


TARGETS: list[Target] = [shard_costs]
