"""A memory cgroup below our own, of either version."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .rig import MIB, Rig


@dataclass
class Cgroup:
    path: Path
    events: str

    @staticmethod
    def make(rig: Rig, limit_mib: int) -> Cgroup | None:
        """The rig removes it, so make it before its process."""
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = {kind: path for _, kind, path in lines}
        kind, limit, events = (
            ("memory", "memory.limit_in_bytes", "memory.oom_control")
            if "memory" in own
            else ("", "memory.max", "memory.events")
        )
        with suppress(OSError, KeyError):
            path = Path(
                f"/sys/fs/cgroup/{kind}/{own[kind]}/millrace-{os.getpid()}-{time.time_ns()}"
            )
            path.mkdir()
            rig.callback(path.rmdir)
            with (path / limit).open("r+") as file:
                file.write(str(limit_mib * MIB))
            return Cgroup(path, events)
        return None

    def admit(self, pid: int) -> bool:
        with suppress(OSError):
            (self.path / "cgroup.procs").write_text(str(pid))
            return True
        return False

    def kills(self) -> int:
        counts = dict(line.split() for line in (self.path / self.events).read_text().splitlines())
        return int(counts.get("oom_kill", 0))
