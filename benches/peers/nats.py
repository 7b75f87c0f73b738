"""NATS JetStream, under a small load tool that uses its makers' client."""

from __future__ import annotations

import json
import subprocess

from suite.rig import Report, Rig

from .brokers import HERE, Peer, free_port, run
from .workloads import RETAINED_BYTES, Workload

BINARIES = HERE.parents[1] / "target/tmp/nats"
# A stream syncs each message by itself, so a longer queue would only take longer to end.
IN_FLIGHT_MAX = 1024


def build_nats() -> None:
    """The server that `go/go.mod` names, and the load tool."""
    go = ["go", "-C", str(HERE / "go"), "build", "-buildvcs=false", "-o"]
    for name, package in ("nats-server", "github.com/nats-io/nats-server/v2"), ("load", "."):
        subprocess.run([*go, str(BINARIES / name), package], check=True)


class Nats(Peer):
    """A batch is a pipeline of publishes, and a partition a stream. The tool has no open loop."""

    name = "NATS JetStream"
    CONFIG = "sync_interval: always"

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        server, port = str(BINARIES / "nats-server"), free_port()
        self.address = f"127.0.0.1:{port}"
        version = run(rig.load_core, server, "--version").split()[-1]
        self.settings = f"{version}, {self.CONFIG}, streams in files"
        # It listens on every address by default. Its other ports are off.
        config = f'listen: "{self.address}"\njetstream {{ store_dir: ".", {self.CONFIG} }}\n'
        (rig.dir / "nats.conf").write_text(config)
        self.serve(port, server, "--config", "nats.conf")

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        if workload.rate or workload.workers:
            return None
        words = (
            f"-server {self.address} -size {workload.size} -producers {workload.producers} "
            f"-in-flight {min(workload.batch * workload.in_flight, IN_FLIGHT_MAX)} "
            f"-partitions {workload.partitions} -retained {RETAINED_BYTES} "
            f"-warmup {int(warms_up)}s -duration {seconds}s"
        )
        return dict(json.loads(run(self.rig.load_core, str(BINARIES / "load"), *words.split())))
