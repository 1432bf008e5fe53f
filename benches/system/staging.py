"""Copies that hold no nodes: jobs in a row whose copy-in, run and copy-out each take the same time."""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from bench import Bench, scratch, wait_until
from pools import hosts
from table import Figure, at_most_times

SPAN = 10
SCRIPT = """#DW jobdw type=xfs capacity=1GiB name=work
#DW copy_in source=%d/slow/in destination=$DW_JOB_work/
#DW copy_out source=$DW_JOB_work/in destination=%d/slow/out-%j-%n"""
# From linux/fanotify.h.
CLOEXEC, CLASS_CONTENT, MARK_ADD, OPEN_PERM, EVENT_ON_CHILD, ALLOW = 1, 4, 1, 0x10000, 0x8000000, 1


def delay_opens(directory: Path) -> None:
    """Each file there takes SPAN to open, so that a copy takes that long and uses neither the cores nor the disk."""
    libc = ctypes.CDLL(None, use_errno=True)
    group = libc.fanotify_init(CLOEXEC | CLASS_CONTENT, os.O_RDONLY | os.O_CLOEXEC)
    mask = ctypes.c_uint64(OPEN_PERM | EVENT_ON_CHILD)
    if group < 0 or libc.fanotify_mark(group, MARK_ADD, mask, -1, bytes(directory)) < 0:
        raise OSError(ctypes.get_errno(), "fanotify")

    def allow(file: int) -> None:
        os.write(group, struct.pack("iI", file, ALLOW))
        os.close(file)

    def serve() -> None:
        while True:
            for *_, file, _ in struct.iter_unpack("IBBHQii", os.read(group, 4096)):
                threading.Timer(SPAN, allow, [file]).start()

    threading.Thread(target=serve, daemon=True).start()


def in_a_row(bench: Bench, scheduler: str, backend: str, count: int, without_nodes: bool) -> tuple[float, float]:
    """Seconds until the last result is back, and for which the node stands idle between two jobs."""
    with scratch() as directory:
        config = directory / "warren.toml"
        config.write_text(f"[rabbit]\nbackend = '{backend}'\ncopy_without_nodes = {str(without_nodes).lower()}\n")
        with hosts(bench, scheduler, "--rabbits=1", "--nodes-per-rabbit=1", f"--config={config}") as site:
            site.run("management", "mkdir slow && echo data >slow/in", "user1")
            delay_opens(site.home / "slow")
            began = time.time()
            for _ in range(count):
                site.submit(SCRIPT, 1, f"date +%s.%N >>stamps; sleep {SPAN}")
            wait_until("the results", lambda: sum(out.stat().st_size > 0 for out in site.home.glob("slow/out-*")) == count, 0.1)
            took = time.time() - began
            site.drain()
            starts = [float(stamp) for stamp in (site.home / "stamps").read_text().split()]
            return took, (starts[-1] - starts[0]) / (count - 1) - SPAN


def measure(bench: Bench, scheduler: str) -> Iterator[Figure]:
    for backend in "nodes", "local":
        took, idle = in_a_row(bench, scheduler, backend, 10, without_nodes=True)
        what = f"Ten jobs that copy without nodes, {scheduler.title()}, {backend}"
        yield Figure(what, "s", [took], at_most_times(1.3), ("their runs", [10 * SPAN]))
        _, usual = in_a_row(bench, scheduler, backend, 3, without_nodes=False)
        yield Figure("The same: node-seconds held for storage, a job", "s", [idle], None, ("with their nodes", [usual]))


def flux(bench: Bench) -> Iterator[Figure]:
    """ten jobs in a row with copy_without_nodes, under Flux"""
    return measure(bench, "flux")


def slurm(bench: Bench) -> Iterator[Figure]:
    """the same under Slurm"""
    return measure(bench, "slurm")
