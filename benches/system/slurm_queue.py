"""What Warren costs slurmctld, and the jobs without directives, against a Slurm that does not load it."""

import json
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from backlog import NODES, RABBITS, during_an_outage
from bench import XFS, Bench, megabytes, timed, wait_until
from rabbits import Cluster, cluster
from slurm import NOBODY, Plugin, Slurm, cpu_seconds, started
from table import Figure, Target, at_least_times, at_most, at_most_times, under

CALLERS = 50


def plain_rate(slurm: Slurm, jobs: int) -> float:
    def run_all() -> None:
        for _ in range(jobs):
            slurm.run("sbatch", "--job-name=plain", "--output=/dev/null", "--wrap=true")
        wait_until("the jobs to end", lambda: not slurm.run("squeue", "--noheader", "--name=plain"), pause=0.25)

    return jobs / timed(run_all)


def enqueue(slurm: Slurm, jobs: int) -> None:
    def is_every_job_placed() -> bool:
        return slurm.run("squeue", "--noheader", "--Format=admin_comment:20").count("warren:") == jobs

    # `sh` starts them more cheaply than Python does.
    submit = f"sbatch -N1 --exclusive --nice=1000000 <<'END'\n#!/bin/sh\n{XFS}\ntrue\nEND\n"
    slurm.run("sh", "-ec", f"for _ in $(seq {jobs}); do {submit}done")
    if slurm.plugin is Plugin.WARREN:
        wait_until("Warren to place the queue", is_every_job_placed, pause=2, timeout=3600)


def requests_by_users(slurm: Slurm) -> int:
    found = re.search(rf"\( *{NOBODY}\) count:(\d+)", slurm.run("sdiag", user=0))
    return int(found[1]) if found else 0


def questions(bench: Bench, slurm: Slurm, what: str) -> Iterator[Figure]:
    """Each caller asks once a second, so that the machine has time to start their processes."""
    job, rounds = slurm.run("squeue", "--noheader", "--format=%i", "--sort=-i", "--states=pending").split()[0], 10

    def call(number: int) -> list[float]:
        began, times = time.monotonic() + number / CALLERS, []
        for second in range(rounds):
            time.sleep(max(0, began + second - time.monotonic()))
            times.append(timed(lambda: slurm.run("warren", "why", job)) * 1e3)
        return times

    def all_at_once() -> float:
        command = ["sh", "-ec", f"for _ in $(seq {CALLERS}); do warren why {job} & done; wait"]
        return timed(lambda: slurm.run(*command)) * 1e3 / CALLERS

    def to_start(is_asked: bool) -> float:
        with ThreadPoolExecutor(CALLERS) as pool:
            calls = [pool.submit(call, number) for number in range(CALLERS * is_asked)]
            delays = []
            while len(delays) < 3 or not all(asked.done() for asked in calls):
                delays.append(timed(lambda: slurm.run("srun", "--quiet", "--bb", XFS, "-n1", "true")))
            latencies.extend(took for asked in calls for took in asked.result())
            return statistics.median(delays)

    before = requests_by_users(slurm)
    each = [all_at_once() for _ in bench.runs(5)]
    yield Figure(f"{what}: slurmctld's RPCs for `warren why`", "", [requests_by_users(slurm) - before], at_most(0))
    yield Figure(f"{what}: `warren why`, {CALLERS} started together: each one's share", "ms", each)
    latencies: list[float] = []
    asked, alone = bench.alternate(3, partial(to_start, True), partial(to_start, False))
    yield Figure(f"{what}: `warren why`, {CALLERS} callers", "ms", latencies, at_most(50, "ms"))
    yield Figure(f"{what}: an xfs job meanwhile", "s", asked, at_most_times(1.1), ("no callers", alone))


def marks(slurm: Slurm) -> set[str]:
    """All that Warren writes in each waiting job."""
    return set(slurm.run("squeue", "--noheader", "--states=pending", "--Format=JobID,admin_comment:500").splitlines())


def disturbances(slurm: Slurm, dws: Cluster, what: str) -> Iterator[Figure]:
    def answers(*question: str) -> bool:
        quiet = subprocess.DEVNULL
        return subprocess.call(["warren", *question], env=slurm.environment, stdout=quiet, stderr=quiet) == 0

    def spent() -> float:
        return sum(cpu_seconds(slurm.service())) + cpu_seconds(slurm.controller())[0]

    yield Figure(f"{what}: Kubernetes objects", "", [dws.ask("objects")], under(3000, ""))
    before, touched = marks(slurm), set()
    during_an_outage(dws, lambda: not answers("rabbits"), lambda: touched.update(marks(slurm) - before))
    wait_until("the queue to be as it was", lambda: marks(slurm) == before, 1)
    yield Figure(f"{what}: the API server is away for a minute: jobs touched", "", [len(touched)], under(200, ""))

    # The sandbox starts it again. A job is listed once the queue has been read and the engine has decided on it.
    old, last = slurm.service(), max(int(line.split()[0]) for line in before)
    os.kill(int(old.name), signal.SIGKILL)
    wait_until("the service to end", lambda: not old.exists(), 0.01)
    wait_until("the service to start", lambda: answers("why", str(last)), 0.01)
    wait_until("the queue to be read", lambda: "Waiting" in slurm.run("scontrol", "show", "bbstat", str(last)), 0.05)
    began = int((slurm.service() / "stat").read_text().split()[-31]) / os.sysconf("SC_CLK_TCK")
    yield Figure(f"{what}: restart", "s", [time.clock_gettime(time.CLOCK_BOOTTIME) - began], under(2, "s"))

    each = json.loads(slurm.run("warren", "rabbits", "--json"))[0]["capacity_bytes"] // 2 // 2**30 - 20
    directive, cpu = f"#DW create_persistent type=raw capacity={each}GiB name=data", spent()
    slurm.run("srun", "--quiet", "--bb", directive, "--nodes=2", "--nodelist=compute[0-1]", "true")
    cpu = spent() - cpu
    yield Figure(f"{what}: a volume fills a rabbit: jobs rewritten", "", [len(marks(slurm) - before)], under(200, ""))
    yield Figure(f"{what}: a volume fills a rabbit: the service's and slurmctld's CPU", "s", [cpu], under(2, "s"))


def long_queue(bench: Bench) -> Iterator[Figure]:
    """slurmctld's memory, plain jobs, `warren why`, a restart and an outage, with 10,000 storage jobs queued"""
    with cluster(bench, RABBITS, real=False) as dws, started(bench, dws) as ours, started(bench, dws, Plugin.NONE) as bare:

        def compare(what: str, memory: Target | None) -> Iterator[Figure]:
            size, bare_size = ([megabytes(slurm.controller())] for slurm in (ours, bare))
            yield Figure(f"{what}: slurmctld's memory", "MB", size, memory, ("bare Slurm", bare_size))
            rates, baseline = bench.alternate(5, *(partial(plain_rate, it, bench.sized(200)) for it in (ours, bare)))
            target = at_least_times(0.97)
            yield Figure(f"{what}: jobs without directives", "jobs/s", rates, target, ("bare Slurm", baseline))

        for slurm in (ours, bare):
            # One core of every node, so that the storage jobs wait.
            slurm.run("sbatch", f"--nodes={NODES}", "--wrap=sleep infinity")
        yield from compare("Slurm, idle", None)
        queued = bench.sized(10_000)
        for slurm in (bare, ours):
            enqueue(slurm, queued)
        yield from compare(f"Slurm, {queued:,} queued", at_most_times(1.3))
        yield from questions(bench, ours, f"Slurm, {queued:,} queued")
        yield from disturbances(ours, dws, f"Slurm, {queued:,} queued")
