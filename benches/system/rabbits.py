"""The `dws` back end against the floor, on HPE's controllers and on the tests' stand-in for them."""

import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bench import DEADLINE, NODES_PER_RABBIT, XFS, Bench, scratch, thrice, wait_until
from instance import Instance, instance, jobspec, moment
from table import Figure, NotRun, Target, at_least_times, at_most, at_most_times, under

# Gives Fluxion the rabbits, as flux-coral2's own tests do. The arguments are a directory and a kubeconfig.
CORAL2_SET_UP = """
printf '[rabbit]\\nkubeconfig = "%s"\\nmapping = "%s"\\n' "$1" "$0/mapping" | flux config load
flux rabbitmapping --kubeconfig "$1" >"$0/mapping"
flux kvs get resource.R | flux dws2jgf --no-validate "$0/mapping" | flux kvs put --raw resource.R=-
for module in qmanager feasibility resource; do flux module remove -f "sched-fluxion-$module"; done
flux module reload resource monitor-force-up noverify
for module in resource qmanager; do flux module load "sched-fluxion-$module"; done
flux jobtap load dws-jobtap.so
"""


class Burst(NamedTuple):
    """Seconds from the first submission to the median start, and to the last job's being clean."""

    start: float
    clean: float


class Cluster:
    """Speaks to `fixtures cluster`."""

    def __init__(self, bench: Bench, nodes: int, fixture: "subprocess.Popen[str]") -> None:
        self.bench, self.nodes = bench, nodes
        # The milliseconds that each run of the floor took for a job.
        self.floor_cpu: list[float] = []
        assert fixture.stdin and fixture.stdout
        self.requests, self.answers = fixture.stdin, fixture.stdout
        greeting = json.loads(self.answers.readline())
        if "missing" in greeting:
            raise NotRun(greeting["missing"])
        self.table = {"backend": "dws", "kubeconfig": greeting["kubeconfig"]}

    def ask(self, request: str) -> Any:
        print(request, file=self.requests, flush=True)
        return json.loads(self.answers.readline())

    def calls(self) -> int:
        """How many requests there have been, other than watches."""
        return sum(verb != "watch" for verb in self.ask("requests"))

    def floor(self, jobs: int) -> Burst:
        def spent() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        before, arguments = spent(), (self.table["kubeconfig"], f"floor-{len(self.floor_cpu)}-", self.nodes, jobs)
        command = [self.bench.programs / "fixtures", "floor", *map(str, arguments)]
        times = json.loads(subprocess.check_output(command, timeout=DEADLINE))
        self.floor_cpu.append((spent() - before) / jobs * 1e3)
        self.ask("empty")
        return Burst(statistics.median(times["starts"]), max(times["cleans"]))

    def through(self, flux: Instance, jobs: int) -> Burst:
        began = time.time()
        eventlogs = flux.eventlogs(flux.complete(jobspec(XFS), jobs))
        self.ask("empty")
        start = statistics.median(moment(eventlog, "start") for eventlog in eventlogs)
        return Burst(start - began, max(moment(eventlog, "clean") for eventlog in eventlogs) - began)


@contextmanager
def cluster(bench: Bench, rabbits: int, real: bool) -> Iterator[Cluster]:
    if real and "DWS_KUBECONFIG" not in os.environ:
        raise NotRun("it needs real controllers, in DWS_KUBECONFIG")
    environment = {name: value for name, value in os.environ.items() if real or name != "DWS_KUBECONFIG"}
    command, pipe = [str(bench.programs / "fixtures"), "cluster", str(rabbits)], subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as fixture:
        yield Cluster(bench, rabbits * NODES_PER_RABBIT, fixture)


@contextmanager
def flux_coral2(bench: Bench, dws: Cluster) -> Iterator[Instance]:
    """An instance with flux-coral2 in place of Warren, on Fluxion and with its default settings."""
    if not (daemon := shutil.which("coral2_dws.py")):
        raise NotRun("it is not installed")
    with instance(bench, 4 * NODES_PER_RABBIT) as flux, scratch() as home:
        flux.run("sh", "-ec", CORAL2_SET_UP, home, dws.table["kubeconfig"])
        # It logs a traceback for each job, since DWS's stock role does not let it list pods.
        environment, quiet = os.environ | {"FLUX_URI": flux.uri}, subprocess.DEVNULL
        with subprocess.Popen(["flux", "python", daemon], env=environment, stderr=quiet) as service:
            try:
                wait_until("flux-coral2's daemon", lambda: flux.serves("dws.status"))
                yield flux
            finally:
                service.terminate()


def against_the_floor(
    bench: Bench, dws: Cluster, what: str, jobs: int, runs: int, through: Callable[[int], Burst]
) -> list[Figure]:
    """A figure for each field of `Burst`. `through` runs so many jobs."""
    bursts, floor = bench.alternate(runs, lambda: through(jobs), lambda: dws.floor(jobs))
    return [
        Figure(f"{what}: to {event}", "s", times, None, ("floor", baseline))
        for event, times, baseline in zip(Burst._fields, zip(*bursts), zip(*floor))
    ]


def race(bench: Bench, what: str, jobs: int, runs: int, targets: dict[str, Target]) -> Iterator[Figure]:
    """Warren, and then flux-coral2, each against the floor. `targets` is keyed by the fields of `Burst`."""
    with cluster(bench, 4, real=True) as dws:
        with instance(bench, 4 * NODES_PER_RABBIT, dws.table) as flux:
            ours = against_the_floor(bench, dws, what, jobs, runs, partial(dws.through, flux))
        try:
            with flux_coral2(bench, dws) as flux:
                # Its runs are slow, and the gap is wide.
                figures = against_the_floor(bench, dws, what, jobs, min(runs, 9), partial(dws.through, flux))
            theirs = [figure.in_brief() for figure in figures]
        except NotRun as reason:
            theirs = [f"not run: {reason}"] * len(ours)
    for event, figure, cell in zip(Burst._fields, ours, theirs):
        yield replace(figure, target=targets.get(event), flux_coral2=cell)


def one_job(bench: Bench) -> Iterator[Figure]:
    """one job on real controllers, beside flux-coral2"""
    targets = dict.fromkeys(Burst._fields, at_most_times(1.1))
    # The controllers now and then skip a timer of 1 or 2 s, which tips the median of a few runs either way.
    return race(bench, "One job, real controllers", jobs=1, runs=41, targets=targets)


def fifty_jobs(bench: Bench) -> Iterator[Figure]:
    """50 jobs at once on real controllers, beside flux-coral2"""
    jobs = min(50, bench.sized(50))
    return race(bench, f"{jobs} jobs, real controllers", jobs, runs=3, targets={"clean": at_most_times(1.05)})


def burst(bench: Bench) -> Iterator[Figure]:
    """2,000 jobs at once on stand-in controllers: rate, requests, CPU and the job manager's thread"""
    jobs = bench.sized(2000)
    rabbits = math.ceil(jobs / NODES_PER_RABBIT)
    nodes, requests, cpu = rabbits * NODES_PER_RABBIT, [], []
    with instance(bench, nodes) as bare:
        bare_rates = [bare.rate(jobspec(), jobs) for _ in bench.runs(1)]
    with cluster(bench, rabbits, real=False) as dws:

        def with_warren() -> tuple[float, float]:
            # A new instance each time, so that its watches cost the floor nothing.
            with instance(bench, nodes, dws.table) as flux:
                calls, spent = dws.calls(), flux.warren_cpu()
                rate = jobs / dws.through(flux, jobs).clean
                cpu.append((flux.warren_cpu() - spent) / jobs * 1e3)
                requests.append((dws.calls() - calls) / jobs)
                return rate, flux.plugin()["call_microseconds"]["p99"] / 1e3

        ours, floor = bench.alternate(3, with_warren, lambda: (jobs / dws.floor(jobs).clean, 0.0))
    rates, holds = zip(*ours)
    baselines = [("floor", [rate for rate, _ in floor]), ("bare Flux", bare_rates)]
    slower = min(baselines, key=lambda baseline: statistics.median(baseline[1]))
    what = f"{jobs:,} jobs, stand-in controllers"
    yield Figure(f"{what}: rate, with none failed", "jobs/s", rates, at_least_times(0.9), slower)
    yield Figure(f"{what}: API requests per job", "", requests, at_most(11))
    yield Figure(f"{what}: Warren's CPU per job", "ms", cpu, at_most_times(1.5), ("the floor's", dws.floor_cpu))
    yield Figure(f"{what}: job manager held, p99", "ms", holds, under(2, "ms"))


@thrice
def idle(bench: Bench) -> Iterator[Figure]:
    """requests and memory with no jobs, on stand-in controllers"""
    seconds, nodes = bench.sized(15), 4 * NODES_PER_RABBIT
    with cluster(bench, 4, real=False) as dws, instance(bench, nodes, dws.table) as flux, instance(bench, nodes) as bare:
        calls = dws.calls()
        time.sleep(seconds)
        yield Figure(f"Idle for {seconds} s: API requests other than watches", "", [dws.calls() - calls], at_most(0))
        added = flux.megabytes() - bare.megabytes()
        yield Figure(f"Idle, dws, {nodes} nodes: memory added", "MB", [added], at_most(20, "MB"))
