"""Figures, and the table that they are printed in."""

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


class NotRun(Exception):
    """A row cannot be measured here. The text says what it needs."""


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[[float], bool]
    is_ratio: bool = False


def at_most(limit: float, unit: str = "") -> Target:
    return Target(f"at most {limit:g} {unit}".strip(), lambda value: value <= limit)


def under(limit: float, unit: str) -> Target:
    return Target(f"under {limit:,g} {unit}".strip(), lambda value: value < limit)


def at_most_times(limit: float) -> Target:
    return Target(f"at most {limit:g}x", lambda ratio: ratio <= limit, is_ratio=True)


def at_least_times(limit: float) -> Target:
    return Target(f"at least {limit:g}x", lambda ratio: ratio >= limit, is_ratio=True)


@dataclass
class Figure:
    """One line of the table. Each series has a value for every run, and shows its median."""

    what: str
    unit: str
    values: Sequence[float]
    target: Target | None = None
    baseline: tuple[str, Sequence[float]] | None = None
    flux_coral2: str = ""
    load: float = field(default_factory=lambda: os.getloadavg()[0])

    def show(self, series: Sequence[float]) -> str:
        value = statistics.median(series)
        return f"{value:,.0f} {self.unit}".strip() if abs(value) >= 100 else f"{value:.3g} {self.unit}".strip()

    def ratio(self) -> float | None:
        return statistics.median(self.values) / statistics.median(self.baseline[1]) if self.baseline else None

    def in_brief(self) -> str:
        """As one cell of another figure's line."""
        return self.show(self.values) + ("" if self.ratio() is None else f", {self.ratio():.2f}x")

    def cells(self) -> list[str]:
        ratio, verdict = self.ratio(), ""
        if self.target:
            compared = ratio if self.target.is_ratio and ratio is not None else statistics.median(self.values)
            verdict = f"{self.target.text}: {'met' if self.target.holds(compared) else 'MISSED'}"
        baseline = f"{self.show(self.baseline[1])}, {self.baseline[0]}" if self.baseline else ""
        times, runs, load = "" if ratio is None else f"{ratio:.2f}", str(len(self.values)), f"{self.load:.1f}"
        return [self.what, self.show(self.values), baseline, times, verdict, self.flux_coral2, runs, load]


HEADINGS = ["What", "Measured", "Baseline", "Ratio", "Target", "flux-coral2", "Runs", "Load"]


def markdown(lines: list[list[str]]) -> str:
    lines = [line + [""] * (len(HEADINGS) - len(line)) for line in [HEADINGS, *lines]]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
