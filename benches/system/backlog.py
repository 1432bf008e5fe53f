"""A deep queue under Flux, on the stand-in for HPE's controllers."""

import time
from collections.abc import Callable, Iterator

from bench import NODES_PER_RABBIT, XFS, Bench, thrice, wait_until
from instance import URGENT, instance, jobspec
from rabbits import Cluster, cluster
from table import Figure, at_least_times, at_most, at_most_times, under

RABBITS = 4
NODES = RABBITS * NODES_PER_RABBIT
OUTAGE = 60


def during_an_outage(dws: Cluster, is_noticed: Callable[[], bool], look: Callable[[], object] = lambda: None) -> None:
    """Takes the API server away for a minute, and has a `look` just before it comes back."""
    dws.ask("stop")
    began = time.monotonic()
    wait_until("Warren to notice the outage", is_noticed, 1)
    time.sleep(max(0, began + OUTAGE - time.monotonic()))
    look()
    dws.ask("start")
    wait_until("Warren to see the API server again", lambda: not is_noticed(), 1)


@thrice
def ten_thousand(bench: Bench) -> Iterator[Figure]:
    """objects, memory, a reload and an outage with 10,000 jobs queued, on stand-in controllers"""
    count = bench.sized(10_000)
    what = f"{count:,} queued, dws, {NODES} nodes"
    with cluster(bench, RABBITS, real=False) as dws, instance(bench, NODES, dws.table) as flux:
        with instance(bench, NODES) as bare:
            for each in (bare, flux):
                each.block(NODES)
                jobs = each.enqueue(jobspec(XFS), count)
            yield Figure(f"{what}: memory added", "MB", [flux.megabytes() - bare.megabytes()], at_most(100, "MB"))
        yield Figure(f"{what}: Warren's own heap", "MB", [flux.heap()], under(30, "MB"))
        yield Figure(f"{what}: Kubernetes objects", "", [dws.ask("objects")], under(3000, ""))
        yield Figure(f"{what}: reload", "s", [flux.reload(count)], under(2, "s"))
        flux.settle()
        began = time.time()
        during_an_outage(dws, lambda: not flux.sees_its_storage())
        flux.settle()
        touched = sum(eventlog[-1]["timestamp"] > began for eventlog in flux.eventlogs(jobs))
        yield Figure(f"{what}: the API server is away for a minute: jobs touched", "", [touched], under(200, ""))


def hundred_thousand(bench: Bench) -> Iterator[Figure]:
    """time and memory for each job with 100,000 queued, against 10,000, and the rate of plain jobs"""
    few, many, plain = bench.sized(10_000), bench.sized(100_000), jobspec(whole=False)
    what = f"{many:,} queued, dws, {NODES} nodes"
    with cluster(bench, RABBITS, real=False) as dws, instance(bench, NODES, dws.table) as flux:
        flux.block(NODES)
        idle_cpu, idle_heap = flux.warren_cpu(), flux.heap()

        def per_job(queued: int, total: int) -> list[float]:
            flux.enqueue(jobspec(XFS), total - queued)
            return [(flux.warren_cpu() - idle_cpu) / total * 1e3, (flux.heap() - idle_heap) / total * 1e3]

        small, large = per_job(0, few), per_job(few, many)
        for (name, unit), ours, baseline in zip([("CPU", "ms"), ("heap", "kB")], large, small):
            yield Figure(f"{what}: Warren's {name} per job", unit, [ours], at_most_times(1.2), (f"{few:,}", [baseline]))
        with instance(bench, NODES) as bare:
            bare.block(NODES)
            bare.enqueue(jobspec(XFS), many)
            count = bench.sized(500)
            rates, baselines = bench.alternate(11, *(lambda it=it: it.rate(plain, count, URGENT) for it in (flux, bare)))
        yield Figure(f"{what}: jobs without directives", "jobs/s", rates, at_least_times(0.97), ("bare Flux", baselines))
