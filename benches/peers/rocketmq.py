"""Apache RocketMQ, for the queue workload, under its own client."""

from __future__ import annotations

from suite.rig import Report, Rig

from .brokers import HERE, Peer, fetch_libraries, free_port, run
from .network import require_isolation
from .workloads import QUEUE, Workload


class RocketMQ(Peer):
    name = "RocketMQ"
    CONFIG = (
        "flushDiskType=SYNC_FLUSH defaultMessageRequestMode=POP defaultTopicQueueNums=16 "
        "waitTimeMillsInSendQueue=60000 waitTimeMillsInAckQueue=60000 syncFlushTimeout=60000 "
        "mappedFileSizeCommitLog=268435456"
    )
    JAVA = "-Xms2g -Xmx2g -XX:+UseG1GC"
    RECORDS_FOR_EACH_SECOND = 16_000

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        # Its replication port ignores bindAddress.
        require_isolation()
        self.unbound_ports.append(free_port())
        self.settings = f"5.5.0, {self.CONFIG}, {self.JAVA}"
        classes = f"{fetch_libraries('rocketmq')}/*"
        source = str(HERE / "java/QueueLoad.java")
        run(rig.load_core, "javac", "-cp", classes, "-d", str(rig.dir), source)
        opened = ("java.nio", "sun.nio.ch", "jdk.internal.ref", "jdk.internal.misc")
        self.java = ["java", "-cp", f"{classes}:{rig.dir}", f"-Duser.home={rig.dir}"]
        self.java += [f"--add-opens=java.base/{it}=ALL-UNNAMED" for it in opened]
        self.java += [f"-Drocketmq.home.dir={rig.dir}"]
        names = free_port()
        self.name_server = f"127.0.0.1:{names}"
        self.start("namesrv.NamesrvStartup", "-Xmx256m", names, "")
        settings = f"namesrvAddr={self.name_server} brokerIP1=127.0.0.1 brokerIP2=127.0.0.1"
        settings += f" haListenPort={self.unbound_ports[0]} {self.CONFIG}"
        self.start("broker.BrokerStartup", self.JAVA, free_port(), settings)

    def start(self, main: str, flags: str, port: int, settings: str) -> None:
        config = self.rig.dir / f"{main}.properties"
        config.write_text("\n".join(f"bindAddress=127.0.0.1 listenPort={port} {settings}".split()))
        self.serve(
            port, *self.java, *flags.split(), f"org.apache.rocketmq.{main}", "-c", str(config)
        )
        self.wait_for_line("boot success")

    def warm(self, seconds: float) -> None:
        self.measure(QUEUE, seconds / 6)

    def measure(self, workload: Workload, seconds: float, warms_up: bool = True) -> Report | None:
        # Lone records are sent only to count its syncs.
        if warms_up and not workload.workers:
            return None
        records = round(seconds * self.RECORDS_FOR_EACH_SECOND) if workload.workers else 1000
        shape = (records, workload.size, workload.batch, workload.partitions, workload.workers)
        said = run(self.rig.load_core, *self.java, "QueueLoad", self.name_server, *map(str, shape))
        rate = float(said.split()[-1]) if workload.workers else 0
        return {"records": records, "megabytes_per_second": rate * workload.size / 1e6}
