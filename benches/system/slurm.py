"""Slurm's figures, to set beside Flux's."""

import ctypes
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from bench import XFS, Bench, is_root, scratch, wait_until
from local import Environment, mkfs_and_mount, sandbox
from rabbits import Burst, Cluster, against_the_floor, cluster
from table import Figure, NotRun, under

NOBODY = 65534


class Slurm:
    def __init__(self, environment: Environment, home: Path) -> None:
        self.environment, self.home = environment, home

    def run(self, *command: str, script: str = "") -> str:
        environment = self.environment
        return subprocess.check_output(command, input=script, env=environment, cwd=self.home, user=NOBODY, text=True)

    def starts(self, dw: str, jobs: int) -> list[float]:
        """Submits jobs, and gives the time at which each began to run."""
        stamps = self.home / "stamps"
        stamps.write_text("")
        stamps.chmod(0o666)
        for _ in range(jobs):
            self.run("sbatch", "-N1", "--exclusive", script=f"#!/bin/sh\n{dw}\ndate +%s.%N >>stamps\n")
        wait_until("the jobs to start", lambda: stamps.read_text().count("\n") == jobs)
        return [float(line) for line in stamps.read_text().split()]

    def drain(self) -> None:
        wait_until("the jobs to end", lambda: not self.run("squeue", "--noheader"), pause=0.25)

    def through(self, dws: Cluster, jobs: int) -> Burst:
        began = time.time()
        start = statistics.median(self.starts(XFS, jobs))
        dws.ask("empty")
        clean = time.time()
        self.drain()
        return Burst(start - began, clean - began)

    def controller(self) -> Path:
        """slurmctld's directory in /proc."""
        return Path("/proc", Path(self.environment["SLURM_CONF"]).with_name("slurmctld.pid").read_text().strip())

    def hooks_cpu(self) -> float:
        """That of the hooks that have ended, which are children of slurmctld's one child."""
        controller = self.controller()
        (runner,) = Path(controller, "task", controller.name, "children").read_text().split()
        fields = Path("/proc", runner, "stat").read_text().rpartition(")")[2].split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def started(bench: Bench, dws: Cluster | None = None) -> Iterator[Slurm]:
    if not (is_root() and shutil.which("sbatch")):
        raise NotRun("it needs Slurm, and root")
    with scratch() as home:
        os.chown(home, NOBODY, NOBODY)
        (home / "site.toml").write_text(f"[rabbit]\nkubeconfig = '{dws.table['kubeconfig']}'\n" if dws else "")
        with sandbox(bench, "slurm", f"--config={home}/site.toml" if dws else "--rabbits=1") as environment:
            yield Slurm(environment, home)


def start(bench: Bench) -> Iterator[Figure]:
    """submit to start of an xfs job on the local back end, under Slurm"""
    with started(bench) as slurm:

        def to_start(dw: str) -> float:
            began = time.time()
            (stamp,) = slurm.starts(dw, 1)
            slurm.drain()
            return (stamp - began) * 1e3

        ours, baseline = bench.alternate(7, lambda: to_start(XFS), lambda: to_start("") + mkfs_and_mount() * 1e3)
    yield Figure("Local xfs job, Slurm: to start", "ms", ours, None, ("plain job, mkfs and mount", baseline))


def on_controllers(bench: Bench) -> Iterator[Figure]:
    """one job, and 50 at once, on real controllers under Slurm"""
    with cluster(bench, 4, real=True) as dws, started(bench, dws) as slurm:
        for jobs, runs in [(1, 5), (min(50, bench.sized(50)), 3)]:
            yield from against_the_floor(bench, dws, f"Slurm, {jobs} at once", jobs, runs, partial(slurm.through, dws))


def burst(bench: Bench) -> Iterator[Figure]:
    """64 jobs at once on stand-in controllers under Slurm: rate, requests and CPU"""
    jobs, requests, cpu = min(64, bench.sized(64)), [], []
    with cluster(bench, 4, real=False) as dws, started(bench, dws) as slurm:

        def with_warren() -> float:
            calls, spent = dws.calls(), slurm.hooks_cpu()
            rate = jobs / slurm.through(dws, jobs).clean
            requests.append((dws.calls() - calls) / jobs)
            cpu.append((slurm.hooks_cpu() - spent) / jobs * 1e3)
            return rate

        rates, floor = bench.alternate(3, with_warren, lambda: jobs / dws.floor(jobs).clean)
    what = f"Slurm, {jobs} jobs, stand-in controllers"
    yield Figure(f"{what}: rate", "jobs/s", rates, None, ("floor", floor))
    yield Figure(f"{what}: API requests per job", "", requests)
    yield Figure(f"{what}: the hooks' CPU per job", "ms", cpu)


def submission(bench: Bench) -> Iterator[Figure]:
    """how long a submission holds slurmctld, on 11,136 nodes with 1,000 volumes"""
    library, reply = ctypes.CDLL(str(bench.programs / "libwarren.so")), ctypes.c_char_p()

    def milliseconds(dw: str, nodes: int) -> float:
        """Of one call, made as job_submit.lua makes it."""
        words = [f"#!/bin/sh\n{dw}\ntrue\n", "", str(NOBODY), "", str(nodes), str(nodes), "", "", "", "", ""]
        count, arguments = ctypes.c_size_t(len(words)), (ctypes.c_char_p * len(words))(*map(str.encode, words))
        began = time.perf_counter()
        if library.warren_call(b"slurm.submit", count, arguments, ctypes.byref(reply)):
            raise RuntimeError(f"slurm.submit refused the job: {reply.value!r}")
        seconds = time.perf_counter() - began
        library.warren_free(reply)
        return seconds * 1e3

    with scratch() as home, mock.patch.dict(os.environ, WARREN_CONFIG=f"{home}/warren.toml"):
        (home / "warren.toml").write_text(f"[rabbit]\nstate_dir = '{home}/state'\n")

        def first_after_a_change() -> float:
            (home / "state/records/snapshot.json").unlink(missing_ok=True)
            subprocess.run([bench.programs / "placement", home / "state"], check=True)
            return milliseconds(XFS, 1)

        firsts = [first_after_a_change() for _ in bench.runs(5)]
        for kind, dw, nodes in [("a plain job", "", 1), ("an xfs job", XFS, 1), ("one of 1,000 nodes", XFS, 1000)]:
            runs = [[milliseconds(dw, nodes) for _ in range(1000)] for _ in bench.runs(5)]
            tails = [statistics.quantiles(run, n=100)[-1] for run in runs]
            yield Figure(f"slurmctld held by {kind}, p99", "ms", tails, under(2, "ms"))
        yield Figure("slurmctld held by the first after the volumes change", "ms", firsts)
