"""What the benchmarks share: rows of results, processes that end with their target, a broker."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

MIB = 1 << 20
BULK = "--size 1KiB --batch 256 --in-flight 16 --partitions 16"
FLOOR = "--floor-time 500ms"
PAIRS = 10
PATIENCE_SECONDS = 120

Process = subprocess.Popen[str]
Report = dict[str, Any]


class UnmeasuredError(Exception):
    """A run failed, or did not do what its row needs."""


@dataclass
class Row:
    """One figure, which is the median of its samples, and the bound on it."""

    work: str
    samples: list[float]
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    def holds(self) -> bool:
        figure = median(self.samples)
        return (self.at_most is None or figure <= self.at_most) and (
            self.at_least is None or figure >= self.at_least
        )

    def __str__(self) -> str:
        def show(value: float) -> str:
            return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

        bounds = ((">=", self.at_least), ("<=", self.at_most))
        bound = "".join(f"{sign} {it:g}{self.unit}" for sign, it in bounds if it is not None)
        verdict = "" if not bound else "met" if self.holds() else "MISSED"
        spread = f"{show(min(self.samples))}-{show(max(self.samples))} in {len(self.samples)} runs"
        notes = [spread if len(self.samples) > 1 else "", self.note]
        return (
            f"{self.work:<54}{show(median(self.samples)) + self.unit:>10}{bound:>13}  "
            f"{verdict:<8}{'; '.join(filter(None, notes))}"
        )


class Rig(ExitStack):
    """The processes and files of one target, which end when it does."""

    def __init__(self, binary: Path, parent: Path) -> None:
        super().__init__()
        self.binary = binary
        self.callback(os.sync)
        self.dir = Path(self.enter_context(tempfile.TemporaryDirectory("", "targets-", parent)))
        self.broker_core, self.load_core = sorted(os.sched_getaffinity(0))[:2]

    def spawn(self, *arguments: str) -> Process:
        pipe = subprocess.PIPE
        process = subprocess.Popen([self.binary, *arguments], stdout=pipe, stderr=pipe, text=True)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_bench(self, flags: str) -> Process:
        place = f"--broker-cores {self.broker_core} --cores {self.load_core}"
        return self.spawn("bench", "--json", "--dir", str(self.dir), *f"{place} {flags}".split())

    def bench(self, flags: str) -> Report:
        # The file system frees the last run's blocks now, and not during this one.
        os.sync()
        return report(self.start_bench(flags))


def output(process: Process) -> str:
    out, errors = process.communicate(timeout=PATIENCE_SECONDS)
    if process.returncode != 0:
        raise UnmeasuredError(f"{process.args!r} ended with {process.returncode}: {errors}")
    return out


def report(process: Process) -> Report:
    return dict(json.loads(output(process)))


def wait_until(what: str, reached: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not reached():
        if time.monotonic() > deadline:
            raise UnmeasuredError(f"gave up waiting until {what}")
        time.sleep(0.05)


class Broker:
    """`millrace serve` on one core, on its defaults but for `settings`."""

    def __init__(self, rig: Rig, *settings: str, cores: list[int] | None = None) -> None:
        self.rig, self.config, self.data = rig, rig.dir / "millrace.toml", rig.dir / "log"
        fixed = [
            'broker.listen = "127.0.0.1:0"',
            'broker.kafka_listen = "off"',
            f"broker.metadata_dir = {json.dumps(str(rig.dir / 'metadata'))}",
            f"store.data_dir = {json.dumps(str(self.data))}",
            f"runtime.cores = {cores or [rig.broker_core]}",
            'logging.level = "error"',
            'observability.health_listen = "off"',
            'observability.metrics_listen = "127.0.0.1:0"',
        ]
        self.config.write_text("\n".join([*fixed, *settings]))
        self.start()

    def start(self) -> None:
        self.process = self.rig.spawn("serve", "--config", str(self.config))
        self.addresses: dict[str, str] = {}
        for line in self.process.stdout or []:
            match line.split():
                case ["millrace", "listening", name, address]:
                    self.addresses[name] = address
                case ["millrace", "ready"]:
                    return
        raise UnmeasuredError(f"the broker did not start: {output(self.process)}")

    def start_bench(self, flags: str) -> Process:
        return self.rig.start_bench(f"--server {self.addresses['wire']} --no-floor --keep {flags}")

    def bench(self, flags: str) -> Report:
        return report(self.start_bench(flags))

    def cli(self, words: str) -> str:
        return output(self.rig.spawn(*words.split(), "--server", self.addresses["wire"], "--json"))

    def partitions(self, topic: str) -> list[Report]:
        return list(json.loads(self.cli(f"topic describe {topic}"))["partitions"])

    def metric(self, name: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.addresses['metrics']}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        found = [float(line.split()[-1]) for line in lines if line.startswith(f"millrace_{name}")]
        if not found:
            raise UnmeasuredError(f"there is no metric {name}")
        return sum(found)

    def proc(self) -> Path:
        if self.process.poll() is not None:
            raise UnmeasuredError(f"the broker has ended: {output(self.process)}")
        return Path(f"/proc/{self.process.pid}")

    def memory_kib(self, field: str = "VmRSS") -> int:
        return int((self.proc() / "status").read_text().split(f"{field}:")[1].split()[0])

    def peak_memory_mib(self) -> float:
        return self.memory_kib("VmHWM") / 1024

    def cpu_seconds(self) -> float:
        threads = self.proc().glob("task/*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def disk_mib(self) -> float:
        blocks = 0
        for file in self.data.rglob("*"):
            with suppress(FileNotFoundError):
                blocks += file.stat().st_blocks
        return blocks * 512 / MIB


def column(runs: list[Report], key: str, inner: str = "") -> list[float]:
    return [run[key][inner] if inner else run[key] for run in runs]


def percent(runs: list[Report], ratio: str) -> list[float]:
    return [100 * value for value in column(runs, "ratios", ratio)]


def against_floor(runs: list[Report], floor: str) -> str:
    ours = median(column(runs, "megabytes_per_second"))
    return (
        f"{ours:.0f} of {median(column(runs, 'floor', floor + '_megabytes_per_second')):.0f} MB/s"
    )


def pairs(rig: Rig, base: str, other: str, *key: str) -> tuple[list[float], str]:
    """The ratio of `other` to `base` in each pair of runs. They take turns to go first."""
    runs: dict[str, list[Report]] = {base: [], other: []}
    for pair in range(PAIRS):
        for flags in (base, other) if pair % 2 else (other, base):
            runs[flags].append(rig.bench(f"--no-floor {flags}"))
    ours, theirs = column(runs[other], *key), column(runs[base], *key)
    ratios = [one / two for one, two in zip(ours, theirs, strict=True)]
    return ratios, f"{median(ours):.0f} against {median(theirs):.0f}"


def bulk_pairs(rig: Rig, work: str, other: str, at_least: float) -> Row:
    size = "--max-bytes 1GiB"
    ratios, note = pairs(rig, f"{BULK} {size}", f"{other} {size}", "megabytes_per_second")
    return Row(work, [100 * ratio for ratio in ratios], "%", at_least=at_least, note=f"{note} MB/s")


Target = Callable[[Rig], Iterator[Row]]
