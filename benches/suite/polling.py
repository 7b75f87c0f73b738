"""That the default `runtime.spin = "auto"` is never much slower than not polling."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from functools import partial

from .cgroup import cpu_quota
from .rig import NEVER_POLL, Broker, Rig, Row, Target, UnmeasuredError, interleave, share

LOADS = {"one in flight": "", "64 connections": "--producers 64"}
QUOTA_PERCENT = 40


def to_not_polling(where: str, default: Broker, never: Broker) -> Iterator[Row]:
    """By throughput, which counts the rare long waits that a median would hide."""
    for name, load in LOADS.items():
        flags = f"{load} --topic t --duration 600ms"
        runs, base = interleave(partial(default.bench, flags), partial(never.bench, flags))
        yield share(f"{where}, {name}: of not polling", runs, base, 95, is_bulk=False)


def shared_core(rig: Rig) -> Iterator[Row]:
    default, never = Broker(rig).warm(), Broker(rig.another(), NEVER_POLL).warm()
    busy = ["taskset", "-c", str(rig.broker_core), "sh", "-c", "while :; do :; done"]
    rig.callback(rig.enter_context(subprocess.Popen(busy)).kill)
    yield from to_not_polling("Beside a busy process", default, never)


def cpu_limit(rig: Rig) -> Iterator[Row]:
    def limited(own: Rig, *settings: str) -> Broker:
        if not (launcher := cpu_quota(own, QUOTA_PERCENT)):
            raise UnmeasuredError("no cgroup with a CPU quota could be made")
        return Broker(own, *settings, launcher=launcher).warm()

    where = f"A quota of {QUOTA_PERCENT}%"
    yield from to_not_polling(where, limited(rig), limited(rig.another(), NEVER_POLL))


TARGETS: list[Target] = [shared_core, cpu_limit]
