"""The runs of a comparison, as a table and as plots."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import median

from suite.rig import Report

from .workloads import ALONE, BULK, BY_PARTITIONS, Workload

OURS, SPINNING = "Millrace", "Millrace, spinning"
NEAR_FLOOR, NEAR_LIMIT = 1.15, 0.9
# As `curve` in the load generator's latencies.
PERCENTILES = (10, 50, 75, 90, 95, 99, 99.5, 99.9, 99.99)

Series = dict[str, list[tuple[float, float]]]


@dataclass
class Results:
    # By workload, then by broker.
    runs: dict[Workload, dict[str, list[Report]]] = field(default_factory=dict)
    floors: list[Report] = field(default_factory=list)
    # The peers whose acknowledgements mean on disk.
    rivals: list[str] = field(default_factory=list)

    def figures(self, workload: Workload, key: str, inner: str = "") -> dict[str, float]:
        return {
            name: median(run[key][inner] if inner else run[key] for run in runs)
            for name, runs in self.runs[workload].items()
        }

    def floor(self, key: str, inner: str = "") -> float:
        return float(median(it[key][inner] if inner else it[key] for it in self.floors))

    def limit(self, workload: Workload, point: str) -> float:
        """The latency floor; or the disk's bandwidth, unless less would fill the load's core."""
        if point:
            return self.floor("latency_us", point)
        runs = [it for it in self.runs[workload][OURS] if "load" in it]
        full: list[float] = [
            100 * it["megabytes_per_second"] / it["load"]["cpu_percent"] for it in runs
        ]
        return min(self.floor("overwritten_megabytes_per_second"), median(full or [math.inf]))

    def table(self) -> str:
        names = list({name: 0 for runs in self.runs.values() for name in runs})
        lines = [["Work", *names, "Host's limit", "To the best peer", "Target"]]
        lines.append(["---"] * len(lines[0]))
        for workload in self.runs:
            kind = "end_to_end" if workload.rate else "ack"
            points = ("p99", "p99_9") if workload.rate else ("p50", "p99")
            for point in points if workload.is_latency else [""]:
                key = f"{kind}_latency_us" if point else "megabytes_per_second"
                figures, limit = self.figures(workload, key, point), self.limit(workload, point)
                theirs = [figures[name] for name in self.rivals if name in figures]
                label = f"{point.replace('_', '.')}, us" if point else "MB/s"
                cells = [show(figures.get(name)) for name in names] + [show(limit)]
                best = (min if point else max)(theirs, default=None)
                cells += judge(workload, figures[OURS], best, limit) if best else ["-", ""]
                lines.append([f"{workload.name}: {label}", *cells])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def further_targets(self) -> str:
        p50, p99 = (self.figures(ALONE, "ack_latency_us", it) for it in ("p50", "p99"))
        bulk = self.figures(BULK, "megabytes_per_second")[OURS]
        rows = [
            (
                "Spinning: p50 to the floor",
                p50[SPINNING] / self.limit(ALONE, "p50"),
                "<=",
                NEAR_FLOOR,
            ),
            (
                "1 KiB, batched: to the disk",
                bulk / self.floor("overwritten_megabytes_per_second"),
                ">=",
                NEAR_LIMIT,
            ),
            ("p99 to that of Kafka not syncing", p99[OURS] / p99["Kafka, not syncing"], "<=", 1),
        ]
        lines = ["| Work | Ratio | Target |", "|---|---|---|"]
        for work, ratio, sign, bound in rows:
            holds = ratio <= bound if sign == "<=" else ratio >= bound
            lines.append(f"| {work} | {ratio:.3g}x | {bound:g}x: {'met' if holds else 'missed'} |")
        return "\n".join(lines) + "\n"

    def charts(self) -> dict[str, Report]:
        def nines(percent: float) -> float:
            return 100 / (100 - percent)

        by_percentile: Series = {}
        for name, runs in self.runs[ALONE].items():
            latencies = [run["ack_latency_us"] for run in runs]
            curves = [it.get("curve", [it["p50"], it["p99"]]) for it in latencies]
            points = PERCENTILES if "curve" in latencies[0] else (50, 99)
            columns = zip(points, zip(*curves, strict=True), strict=True)
            by_percentile[name] = [(nines(at), median(times)) for at, times in columns]
        by_load: Series = {}
        for workload in sorted((it for it in self.runs if it.rate), key=lambda it: it.rate or 0):
            for name, p99 in self.figures(workload, "end_to_end_latency_us", "p99").items():
                by_load.setdefault(name, []).append(((workload.rate or 0) * 1024 / 1e6, p99))
        by_partitions: Series = {}
        for workload in BY_PARTITIONS:
            for name, rate in self.figures(workload, "megabytes_per_second").items():
                by_partitions.setdefault(name, []).append((workload.partitions, rate))
        ticks = {f"p{at}": nines(at) for at in (50, 90, 99, 99.9, 99.99)}
        return {
            "latency-by-percentile": chart(
                "Ack latency in us, one in flight", by_percentile, ticks
            ),
            "latency-by-load": chart("End-to-end p99 in us, by MB/s offered", by_load),
            "throughput-by-partitions": chart(
                "MB/s in 4 KiB batches, by partitions", by_partitions
            ),
        }


def show(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def judge(workload: Workload, ours: float, best: float, limit: float) -> list[str]:
    """A target beyond the host's limit is met by being ahead of the peer, and at that limit."""
    ratio, target = ours / best, workload.target
    if target is None:
        return [f"{ratio:.3g}x", ""]
    if workload.is_latency:
        holds, is_beyond = ratio <= target, target * best < limit
        is_at_limit = ours < best and ours <= NEAR_FLOOR * limit
    else:
        holds, is_beyond = ratio >= target, target * best > limit
        is_at_limit = ours > best and ours >= NEAR_LIMIT * limit
    verdict = "met" if holds else "met at the limit" if is_beyond and is_at_limit else "missed"
    return [f"{ratio:.3g}x", f"{target:g}x: {verdict}"]


def chart(title: str, series: Series, ticks: dict[str, float] | None = None) -> Report:
    """What `millrace bench --plot` draws. By default each point has a tick."""
    ticks = ticks or {show(x): x for points in series.values() for x, _ in points}
    return {"title": title, "series": series, "ticks": ticks}
