"""The runs of a comparison, as a table and as plots."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median

from suite.rig import Report

from .workloads import ALONE, BULK, BY_PARTITIONS, CROWD, END_TO_END, Workload

OURS, UNSYNCED, LIMIT = "Millrace", "Kafka, not syncing", "Bare server"
NEAR_FLOOR, NEAR_LIMIT = 1.25, 0.85
# As `curve` in the load generator's latencies.
PERCENTILES = (10, 50, 75, 90, 95, 99, 99.5, 99.9, 99.99)

Series = dict[str, list[tuple[float, float]]]


@dataclass
class Results:
    # By workload, then by broker.
    runs: dict[Workload, dict[str, list[Report]]] = field(default_factory=dict)
    # The peers whose acknowledgements mean on disk.
    rivals: list[str] = field(default_factory=list)

    def figures(self, workload: Workload, key: str, inner: str = "") -> dict[str, float]:
        return {
            name: median(run[key][inner] if inner else run[key] for run in runs)
            for name, runs in self.runs[workload].items()
        }

    def point(self, workload: Workload, point: str = "") -> dict[str, float]:
        """Each broker's latency at a percentile, or without one its throughput."""
        if not point:
            return self.figures(workload, "megabytes_per_second")
        # The bare server has no readers, and no record could reach one before its ack.
        return {
            name: median(
                (run.get("end_to_end_latency_us") or run["ack_latency_us"])[point] for run in runs
            )
            for name, runs in self.runs[workload].items()
        }

    def table(self) -> str:
        names = [*{name: 0 for runs in self.runs.values() for name in runs if name != LIMIT}, LIMIT]
        lines = [["Work", *names, f"To {UNSYNCED}", "To the best peer", "Target"]]
        lines.append(["---"] * len(lines[0]))
        for workload in self.runs:
            points = ("p99", "p99_9") if workload.rate else ("p50", "p99")
            for point in points if workload.is_latency else [""]:
                figures = self.point(workload, point)
                theirs = [figures[name] for name in self.rivals if name in figures]
                best = (min if point else max)(theirs, default=None)
                label = f"{point.replace('_', '.')}, us" if point else "MB/s"
                cells = [show(figures.get(name)) for name in names]
                cells += [times(figures[OURS], other) for other in (figures.get(UNSYNCED), best)]
                # The lone record's p99 has a target only against the bare server.
                is_judged = (workload, point) != (ALONE, "p99")
                cells.append(judge(workload, figures, best) if best and is_judged else "")
                lines.append([f"{workload.name}: {label}", *cells])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def further_targets(self) -> str:
        def ratio(workload: Workload, point: str = "", other: str = LIMIT) -> float:
            figures = self.point(workload, point)
            return figures[OURS] / figures[other]

        rows = [
            ("One in flight: p50 to the bare server", ratio(ALONE, "p50"), "<=", NEAR_FLOOR),
            ("One in flight: p99 to the bare server", ratio(ALONE, "p99"), "<=", 1.5),
            ("64 connections: to the bare server", ratio(CROWD), ">=", NEAR_LIMIT),
            ("1 KiB, batched: to the bare server", ratio(BULK), ">=", 0.95),
        ]
        if UNSYNCED in self.runs[ALONE]:
            rows.append(
                (f"One in flight: p99 to {UNSYNCED}", ratio(ALONE, "p99", UNSYNCED), "<=", 1)
            )
        lines = ["| Work | Ratio | Target |", "|---|---|---|"]
        for work, figure, sign, bound in rows:
            holds = figure <= bound if sign == "<=" else figure >= bound
            lines.append(f"| {work} | {figure:.3g}x | {bound:g}x: {'met' if holds else 'missed'} |")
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
            for name, p99 in self.point(workload, "p99").items():
                by_load.setdefault(name, []).append(((workload.rate or 0) * 1024 / 1e6, p99))
        by_partitions: Series = {}
        for workload in BY_PARTITIONS:
            for name, rate in self.figures(workload, "megabytes_per_second").items():
                by_partitions.setdefault(name, []).append((workload.partitions, rate))
        java: Series = {}
        for workload in END_TO_END:
            for name, p50 in self.point(workload, "p50").items():
                java.setdefault(name, []).append((workload.partitions, p50))
        ticks = {f"p{at}": nines(at) for at in (50, 90, 99, 99.9, 99.99)}
        return {
            "latency-by-percentile": chart(
                "Ack latency in us, one in flight", by_percentile, ticks
            ),
            "latency-by-load": chart("End-to-end p99 in us, by MB/s offered", by_load),
            "throughput-by-partitions": chart(
                "MB/s in 4 KiB batches, by partitions", by_partitions
            ),
            "latency-by-partitions": chart(
                "Java client: end-to-end p50 in us, by partitions", java
            ),
        }


def show(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def times(ours: float, theirs: float | None) -> str:
    return f"{show(ours / theirs)}x" if theirs else "-"


def judge(workload: Workload, figures: dict[str, float], best: float) -> str:
    """A target beyond the host's limit is met by being ahead of the peer, and at that limit."""
    if (target := workload.target) is None:
        return ""
    ours, limit = figures[OURS], figures[LIMIT]
    if workload.is_latency:
        holds, is_beyond = ours <= target * best, target * best < limit
        is_at_limit = ours < best and ours <= NEAR_FLOOR * limit
    else:
        holds, is_beyond = ours >= target * best, target * best > limit
        is_at_limit = ours > best and ours >= NEAR_LIMIT * limit
    verdict = "met" if holds else "met at the limit" if is_beyond and is_at_limit else "missed"
    return f"{target:g}x: {verdict}"


def chart(title: str, series: Series, ticks: dict[str, float] | None = None) -> Report:
    """What `millrace bench --plot` draws. By default each point has a tick."""
    ticks = ticks or {show(x): x for points in series.values() for x, _ in points}
    return {"title": title, "series": series, "ticks": ticks}
