"""Cgroups below our own, of either version."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .rig import MIB, Rig


def own_cgroups() -> dict[str, str]:
    """By controller. That of version 2 has no name."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {kind: path for _, kinds, path in lines for kind in kinds.split(",")}


def make_limited(rig: Rig, controller: str, file: str, limit: str) -> Path | None:
    """The rig removes it, so make it before its process."""
    with suppress(OSError, KeyError):
        name = f"millrace-{os.getpid()}-{time.time_ns()}"
        path = Path(f"/sys/fs/cgroup/{controller}/{own_cgroups()[controller]}/{name}")
        path.mkdir()
        rig.callback(path.rmdir)
        with (path / file).open("r+") as setting:
            setting.write(limit)
        return path
    return None


def cpu_quota(rig: Rig, percent: int) -> list[str] | None:
    """The words that start a command with `percent` of a core in each default period of 100 ms."""
    controller, file = ("cpu", "cpu.cfs_quota_us") if "cpu" in own_cgroups() else ("", "cpu.max")
    path = make_limited(rig, controller, file, str(1000 * percent))
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', f"{path}/cgroup.procs"] if path else None


@dataclass
class Cgroup:
    """One that limits memory."""

    path: Path
    events: str

    @staticmethod
    def make(rig: Rig, limit_mib: int) -> Cgroup | None:
        """The rig removes it, so make it before its process."""
        controller, file, events = (
            ("memory", "memory.limit_in_bytes", "memory.oom_control")
            if "memory" in own_cgroups()
            else ("", "memory.max", "memory.events")
        )
        path = make_limited(rig, controller, file, str(limit_mib * MIB))
        return Cgroup(path, events) if path else None

    def admit(self, pid: int) -> bool:
        with suppress(OSError):
            (self.path / "cgroup.procs").write_text(str(pid))
            return True
        return False

    def kills(self) -> int:
        counts = dict(line.split() for line in (self.path / self.events).read_text().splitlines())
        return int(counts.get("oom_kill", 0))
