"""Real jobs in the sandbox, and copies."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import flux.job

from bench import XFS, Bench, is_root, scratch, timed
from instance import Instance
from table import Figure, NotRun, at_most_times

Environment = dict[str, str]

MKFS = "mkfs.xfs -q -K -l size=64m -m reflink=0,rmapbt=0,finobt=0"


@contextmanager
def sandbox(bench: Bench, scheduler: str, *options: str) -> Iterator[Environment]:
    """The environment of a command inside it."""
    command = [str(bench.programs / "warren"), "sandbox", f"--wlm={scheduler}", *options, "--"]
    command += ["sh", "-c", "env | grep -E '^(PATH|FLUX_|SLURM_|WARREN_)'; echo; read -r _; exit 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        lines = iter(lambda: process.stdout.readline().strip(), "")
        yield os.environ | dict(line.split("=", 1) for line in lines)


def mkfs_and_mount() -> float:
    with scratch() as home:
        script = f"truncate -s 10G image && {MKFS} image && mkdir point && mount -o loop image point"
        seconds = timed(lambda: subprocess.run(["sh", "-c", script], cwd=home, check=True))
        subprocess.run(["umount", home / "point"], check=True)
        return seconds


def flux_start(bench: Bench) -> Iterator[Figure]:
    """submit to start of an xfs job on the local back end, under Flux"""
    if not is_root():
        raise NotRun("it needs root, to mount")
    with sandbox(bench, "flux", "--rabbits=1") as environment, scratch() as home:
        inside, stamp = Instance(bench, environment["FLUX_URI"]), home / "stamp"

        def to_start(dw: str | None) -> float:
            spec = flux.job.JobspecV1.from_command(["sh", "-c", f"date +%s.%N >{stamp}"], num_nodes=1)
            spec.environment = environment
            if dw:
                spec.setattr("system.dw", dw)
            began = time.time()
            inside.complete(spec.dumps())
            inside.settle()
            return (float(stamp.read_text()) - began) * 1e3

        ours, baseline = bench.alternate(11, lambda: to_start(XFS), lambda: to_start(None) + mkfs_and_mount() * 1e3)
    what = "Local xfs job, Flux: to start"
    yield Figure(what, "ms", ours, at_most_times(1.25), ("plain job, mkfs and mount", baseline))


def copies(bench: Bench) -> Iterator[Figure]:
    """one 2 GiB file, and 100,000 small ones, against cp -a"""
    mebibytes, files, block = bench.sized(2048), bench.sized(100_000), os.urandom(1 << 20)
    with scratch() as home:
        with open(home / "large", "wb") as large:
            large.writelines(block for _ in range(mebibytes))
        for number in range(files):
            directory = home / "small" / str(number // 1000)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / str(number)).write_bytes(block[:1024])

        def copy(source: str, *command: str | Path) -> float:
            # Copies stay until the end: ext4 is slow to reuse the inodes of files that have just been removed.
            destination = Path(tempfile.mkdtemp(dir=home), "copy")
            os.sync()
            seconds = timed(lambda: subprocess.run([*command, home / source, destination], check=True))
            if destination.is_file():
                destination.unlink()
            return seconds

        for source, what in [("large", f"one file of {mebibytes:,} MiB"), ("small", f"{files:,} files of 1 KiB")]:
            ours, baseline = bench.alternate(
                5, lambda: copy(source, bench.programs / "fixtures", "copy"), lambda: copy(source, "cp", "-a")
            )
            yield Figure(f"Copy of {what}", "s", ours, at_most_times(1), ("cp -a", baseline))


def copy_to_slices(bench: Bench) -> Iterator[Figure]:
    """a mixed tree to 8 directories, against a dcp or a cp -a for each"""
    slices, block = 8, os.urandom(1 << 20)
    dcp = shutil.which("dcp")
    name, command = ("dcp", [dcp, "--quiet", "--preserve"]) if dcp else ("cp -a", ["cp", "-a"])
    with scratch() as home:
        source = home / "tree"
        for count, size in (bench.sized(5000), 4 << 10), (bench.sized(100), 1 << 20), (2, 64 << 20):
            for number in range(count):
                directory = source / f"{size}-{number // 100}"
                directory.mkdir(parents=True, exist_ok=True)
                (directory / str(number)).write_bytes(block[:size] * max(1, size >> 20))

        def copy(commands: Callable[[list[str]], list[list[str | Path]]]) -> float:
            destinations = [tempfile.mkdtemp(dir=home) for _ in range(slices)]
            os.sync()
            began = time.perf_counter()
            statuses = [process.wait() for process in [*map(subprocess.Popen, commands(destinations))]]
            seconds = time.perf_counter() - began
            if any(statuses):
                raise RuntimeError(f"a copy ended with {max(statuses)}")
            for large in home.glob("tmp*/tree/[16]*/*"):
                large.unlink()
            return seconds

        ours, baseline = bench.alternate(
            5,
            lambda: copy(lambda all: [[bench.programs / "fixtures", "copy", source, *all]]),
            lambda: copy(lambda all: [[*command, source, each] for each in all]),
        )
    yield Figure(f"Copy of a mixed tree to {slices} slices", "s", ours, at_most_times(1), (f"{name}, side by side", baseline))
