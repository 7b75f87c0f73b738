"""What the benchmarks share: rows of results, processes that end with their target, a broker."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

MIB = 1 << 20
BULK = "--size 1KiB --batch 256 --in-flight 16 --partitions 16"
FLOOR = "--floor-time 500ms"
KAFKA = "--protocol kafka"
NEVER_POLL = 'runtime.spin = "0s"'
PAIRS = 10
PATIENCE_SECONDS = 120

Process = subprocess.Popen[str]
Report = dict[str, Any]
Result = TypeVar("Result")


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

    def __init__(self, binary: Path, parent: Path, baseline: Path | None = None) -> None:
        super().__init__()
        self.binary, self.baseline = binary, baseline
        self.callback(os.sync)
        self.dir = Path(self.enter_context(tempfile.TemporaryDirectory("", "targets-", parent)))
        self.broker_core, self.load_core = sorted(os.sched_getaffinity(0))[:2]

    def another(self, binary: Path | None = None) -> Rig:
        """For a further broker. It ends with this one."""
        return self.enter_context(Rig(binary or self.binary, self.dir))

    def spawn(self, *arguments: str, launcher: Sequence[str] = ()) -> Process:
        command, pipe = [*launcher, str(self.binary), *arguments], subprocess.PIPE
        process = subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True)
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

    def __init__(
        self, rig: Rig, *settings: str, cores: list[int] | None = None, launcher: Sequence[str] = ()
    ) -> None:
        self.launcher = launcher
        self.rig, self.config, self.data = rig, rig.dir / "millrace.toml", rig.dir / "log"
        fixed = [
            'broker.listen = "127.0.0.1:0"',
            'broker.kafka_listen = "127.0.0.1:0"',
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
        self.process = self.rig.spawn("serve", "--config", str(self.config), launcher=self.launcher)
        self.addresses: dict[str, str] = {}
        for line in self.process.stdout or []:
            match line.split():
                case ["millrace", "listening", name, address]:
                    self.addresses[name] = address
                case ["millrace", "ready"]:
                    return
        raise UnmeasuredError(f"the broker did not start: {output(self.process)}")

    def restart(self) -> None:
        self.process.terminate()
        self.process.wait()
        self.start()

    def start_bench(self, flags: str) -> Process:
        server = self.addresses["kafka" if KAFKA in flags else "wire"]
        return self.rig.start_bench(f"--server {server} --no-floor --keep {flags}")

    def warm(self, flags: str = "") -> Broker:
        """Gets past the zeroing ahead of a new log, which holds up every write to the disk."""
        self.bench(f"--topic t --duration 3s {flags}")
        return self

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

    def cpu_percent(self, seconds: float) -> float:
        """Of one core, over the next `seconds`."""
        before, began = self.cpu_seconds(), time.monotonic()
        time.sleep(seconds)
        return 100 * (self.cpu_seconds() - before) / (time.monotonic() - began)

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


def interleave(*takes: Callable[[], Result]) -> list[list[Result]]:
    """The results of each of `takes`, in `PAIRS` rounds. Every other round goes backwards."""
    results: list[list[Result]] = [[] for _ in takes]
    for number in range(PAIRS):
        for at in sorted(range(len(takes)), reverse=number % 2 == 1):
            results[at].append(takes[at]())
    return results


def times(
    work: str, ours: list[float], theirs: list[float], at_most: float, unit: str = "us"
) -> Row:
    """The ratio in each pair, of a figure that should be low."""
    ratios = [one / two for one, two in zip(ours, theirs, strict=True)]
    note = f"{median(ours):.0f} against {median(theirs):.0f} {unit}"
    return Row(work, ratios, "x", at_most, note=note)


def share(
    work: str, ours: list[Report], theirs: list[Report], at_least: float, is_bulk: bool = True
) -> Row:
    """The ratio in each pair, of throughput."""
    key, unit = ("megabytes_per_second", "MB/s") if is_bulk else ("records_per_second", "records/s")
    rates, others = column(ours, key), column(theirs, key)
    shares = [100 * one / two for one, two in zip(rates, others, strict=True)]
    note = f"{median(rates):.0f} against {median(others):.0f} {unit}"
    return Row(work, shares, "%", at_least=at_least, note=note)


def acks(runs: list[Report], point: str = "p50") -> list[float]:
    return column(runs, "ack_latency_us", point)


def on_new_brokers(rig: Rig, *loads: str) -> list[list[Report]]:
    """Interleaves `loads`, each run on a broker of its own."""
    return interleave(*(partial(rig.bench, f"--no-floor {flags}") for flags in loads))


Target = Callable[[Rig], Iterator[Row]]
