"""What every row is given: the programs under test, and how much work to do."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from table import Figure

T = TypeVar("T")

PROGRAMS = ("warren", "libwarren.so", "placement", "fixtures", "agents")
XFS = "#DW jobdw type=xfs capacity=10GiB name=scratch"
NODES_PER_RABBIT = 16
# The seconds that any one wait may take.
DEADLINE = 1800


@dataclass(frozen=True)
class Bench:
    programs: Path
    most_runs: int | None
    scale: float

    def runs(self, usual: int) -> range:
        return range(min(usual, self.most_runs or usual))

    def sized(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def alternate(self, usual: int, *trials: Callable[[], T]) -> list[list[T]]:
        """Each trial's results. They take turns, in changing order, so that a passing load favours none."""
        results: list[list[T]] = [[] for _ in trials]
        for run in self.runs(usual):
            for position in sorted(range(len(trials)), reverse=run % 2 == 1):
                results[position].append(trials[position]())
        return results


def thrice(row: Callable[[Bench], Iterator[Figure]]) -> Callable[[Bench], Iterator[Figure]]:
    """For a row whose every run needs an instance of its own."""

    @functools.wraps(row)
    def repeated(bench: Bench) -> Iterator[Figure]:
        for runs in zip(*[list(row(bench)) for _ in bench.runs(3)]):
            yield replace(runs[0], values=[value for figure in runs for value in figure.values])

    return repeated


def build(into: Path) -> None:
    """Copies the programs, so that a later build cannot change them in the middle of a run."""
    command = "cargo build --release --lib --bins --bench placement --bench fixtures --bench agents"
    command += " --message-format=json-render-diagnostics"
    for line in subprocess.run(command.split(), check=True, stdout=subprocess.PIPE).stdout.splitlines():
        for path in map(Path, json.loads(line).get("filenames", [])):
            if (name := path.name.partition("-")[0]) in PROGRAMS and path.is_file():
                shutil.copy(path, into / name)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="warren-bench-") as directory:
        yield Path(directory)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def wait_until(what: str, holds: Callable[[], object], pause: float = 0.05, timeout: float = DEADLINE) -> None:
    deadline = time.monotonic() + timeout
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)


def megabytes(process: Path) -> float:
    """The resident size of a process, given its directory in /proc."""
    return int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def is_root() -> bool:
    return os.geteuid() == 0
