"""What Warren costs slurmctld, and the jobs without directives, against a Slurm that does not load it."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from bench import XFS, Bench, megabytes, timed, wait_until
from slurm import Slurm, started
from table import Figure

WARRENS_KEYS = re.compile(r"^(BurstBufferType|JobSubmitPlugins|TaskProlog)=.*\n", re.MULTILINE)


class Survey(NamedTuple):
    """slurmctld's size, and the rate of jobs without directives, before and after the storage jobs are queued."""

    idle_size: float
    idle_rate: float
    queued_size: float
    queued_rate: float
    reconcile_seconds: float


@contextmanager
def restarted(bench: Bench, bare: bool) -> Iterator[Slurm]:
    """The sandbox, under a new slurmctld that has room for a long queue."""
    with ExitStack() as afterwards, started(bench) as slurm:
        conf, old, quiet = Path(slurm.environment["SLURM_CONF"]), slurm.controller(), subprocess.DEVNULL
        subprocess.run(["scontrol", "shutdown", "slurmctld"], env=slurm.environment, check=True)
        wait_until("slurmctld to stop", lambda: not old.exists())
        conf.write_text("MaxJobCount=50000\n" + (WARRENS_KEYS.sub("", conf.read_text()) if bare else conf.read_text()))
        if bare:
            # The sandbox's timer would go on reading the queue.
            command = Path(slurm.environment["WARREN_COMMAND"])
            command.unlink()
            command.symlink_to("/bin/true")
        environment = slurm.environment | {"PATH": slurm.environment["PATH"] + os.pathsep + "/usr/sbin"}
        controller = afterwards.enter_context(subprocess.Popen(["slurmctld", "-D"], env=environment, stderr=quiet))
        afterwards.callback(controller.terminate)
        wait_until("the nodes", lambda: slurm.run("sinfo", "--noheader", "--format=%T").split() == ["idle"])
        yield slurm


def plain_rate(slurm: Slurm, jobs: int) -> float:
    def run_all() -> None:
        for _ in range(jobs):
            slurm.run("sbatch", "--job-name=plain", "--output=/dev/null", "--wrap=true")
        wait_until("the jobs to end", lambda: not slurm.run("squeue", "--noheader", "--name=plain"), pause=0.25)

    return jobs / timed(run_all)


def survey(bench: Bench, queued: int, bare: bool) -> Survey:
    with restarted(bench, bare) as slurm:

        def is_every_job_placed() -> bool:
            return slurm.run("squeue", "--noheader", "--format=%k").count("warren:") == queued

        # One core of every node, so that the storage jobs wait.
        slurm.run("sbatch", "--nodes=4", "--wrap=sleep infinity")
        idle = megabytes(slurm.controller()), plain_rate(slurm, bench.sized(200))
        for _ in range(queued):
            slurm.run("sbatch", "-N1", "--exclusive", "--nice=1000000", script=f"#!/bin/sh\n{XFS}\ntrue\n")
        wait_until("Warren to place the queue", lambda: bare or is_every_job_placed(), pause=2, patience=3600)
        behind = megabytes(slurm.controller()), plain_rate(slurm, bench.sized(200))
        seconds = timed(lambda: subprocess.run(["warren", "reconcile"], env=slurm.environment, check=True))
        return Survey(*idle, *behind, seconds)


def long_queue(bench: Bench) -> Iterator[Figure]:
    """slurmctld's memory and the rate of plain jobs, idle and with 10,000 storage jobs queued"""
    queued = bench.sized(10_000)
    runs = bench.alternate(3, lambda: survey(bench, queued, bare=False), lambda: survey(bench, queued, bare=True))
    idle_sizes, idle_rates, sizes, rates, passes = zip(*runs[0])
    bare_idle_sizes, bare_idle_rates, bare_sizes, bare_rates, _ = zip(*runs[1])
    what = f"Slurm, {queued:,} queued"
    yield Figure("Slurm, idle: slurmctld's memory", "MB", idle_sizes, None, ("bare Slurm", bare_idle_sizes))
    yield Figure("Slurm, idle: jobs without directives", "jobs/s", idle_rates, None, ("bare Slurm", bare_idle_rates))
    yield Figure(f"{what}: slurmctld's memory", "MB", sizes, None, ("bare Slurm", bare_sizes))
    yield Figure(f"{what}: jobs without directives", "jobs/s", rates, None, ("bare Slurm", bare_rates))
    yield Figure(f"{what}: one `warren reconcile`", "s", passes)
