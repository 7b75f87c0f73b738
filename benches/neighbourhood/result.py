"""A trial's figures, and the verdict on them."""

from __future__ import annotations

from dataclasses import dataclass

from .load import Outcome
from .nodes import MEMORY_MIB

TURN_MS = 5
HEADING = (
    f"{'Load':<26}{'Elections':>9}{'Turn ms':>9}{'Peak MiB':>9}"
    f"{'Ack p99 ms':>16}{'Tail p99 ms':>16}{'Fetch p99 ms':>16}{'Answers':>9}{'Took':>6}  Verdict"
)


def p99_ms(waits: list[float]) -> float:
    return 1000 * sorted(waits)[len(waits) * 99 // 100] if waits else 0


@dataclass
class Latency:
    calm_p99_ms: float
    p99_ms: float
    longest_ms: float
    ratio: float | None
    ratio_max: float

    @staticmethod
    def of(calm: list[float], loud: list[float], ratio_max: float = 3) -> Latency:
        ratio = p99_ms(loud) / p99_ms(calm) if calm and loud else None
        return Latency(p99_ms(calm), p99_ms(loud), 1000 * max(loud, default=0), ratio, ratio_max)

    def holds(self) -> bool:
        return self.ratio is not None and self.ratio <= self.ratio_max

    def __str__(self) -> str:
        return "-" if self.ratio is None else f"{self.p99_ms:.1f} ({self.ratio:.1f}x)"


@dataclass
class Result:
    """Turns and peaks are by node. Without cgroups, `oom_kills` is unknown."""

    name: str
    seconds: float
    elections: int
    turn_ms: dict[int, float]
    calm_turn_ms: dict[int, float]
    peak_mib: dict[int, float]
    oom_kills: int | None
    ended: list[str]
    stalls: list[str]
    ack: Latency
    tail: Latency
    fetch: Latency
    good_failures: list[str]
    loads: dict[str, Outcome]

    def misses(self, is_timed: bool) -> list[str]:
        outcomes = self.loads.values()
        missed = {
            "elections": self.elections > 0,
            "memory": max(self.peak_mib.values()) > MEMORY_MIB or self.oom_kills,
            "crash": self.ended and not self.oom_kills,
            "answers": any(it.failed for it in outcomes),
            "good client": self.good_failures,
        }
        if is_timed:
            missed |= {
                "turn": max(self.turn_ms.values(), default=0) > TURN_MS,
                "ack": not self.ack.holds(),
                "tail": not self.tail.holds(),
                "fetch": not self.fetch.holds(),
                "time": any(it.misses for it in outcomes),
            }
        return [target for target, is_missed in missed.items() if is_missed]

    def details(self, is_timed: bool) -> list[str]:
        lines = [f"{self.oom_kills} killed for want of memory"] if self.oom_kills else []
        lines += self.ended + [f"the good client failed: {it}" for it in self.good_failures]
        for name, outcome in self.loads.items():
            if outcome.failed:
                lines.append(f"{name}: {outcome.failed} failed, first: {outcome.first_failure}")
            lines += [f"{name}: {it}" for it in outcome.notes + outcome.misses]
        if "memory" in self.misses(is_timed):
            lines.append(f"peaks by node: {by_node(self.peak_mib)} MiB")
        if "turn" in self.misses(is_timed):
            before = by_node(self.calm_turn_ms)
            lines.append(f"turns by node: {by_node(self.turn_ms)} ms; before the load: {before}")
        if self.elections or "turn" in self.misses(is_timed) or not self.turn_ms:
            lines += self.stalls[:3]
        return lines

    def show(self, is_timed: bool) -> str:
        turn = f"{max(self.turn_ms.values()):.1f}" if self.turn_ms else "-"
        misses = self.misses(is_timed)
        name = self.name if len(self.name) < 26 else f"{self.name}\n{'':<26}"
        row = (
            f"{name:<26}{self.elections:>9}{turn:>9}{max(self.peak_mib.values()):>9.0f}"
            f"{self.ack!s:>16}{self.tail!s:>16}{self.fetch!s:>16}"
            f"{sum(it.answered for it in self.loads.values()):>9}{self.seconds:>5.0f}s  "
            + (f"MISSED {', '.join(misses)}" if misses else "met")
        )
        return "\n    ".join([row, *self.details(is_timed)])


def by_node(figures: dict[int, float]) -> str:
    return ", ".join(f"{it:.1f}" for _, it in sorted(figures.items()))
