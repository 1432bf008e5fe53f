"""Copies that hold no nodes: jobs in a row whose copy-in, run and copy-out each take the same time."""

import ctypes
import os
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import Bench, scratch, wait_until
from local import sandbox
from pools import Hosts, hosts
from slurm import NOBODY
from table import Figure, NotRun, at_most_times

SCRIPT = """#DW jobdw type=xfs capacity=1GiB name=work
#DW copy_in source=%d/slow/in destination=$DW_JOB_work/
#DW copy_out source=$DW_JOB_work/in destination=%d/slow/out-%j"""
# From linux/fanotify.h.
CLOEXEC, CLASS_CONTENT, MARK_ADD, OPEN_PERM, EVENT_ON_CHILD, ALLOW = 1, 4, 1, 0x10000, 0x8000000, 1


def delay_opens(directories: list[Path], span: int) -> None:
    """Each file there takes `span` to open, so that a copy takes that long and uses neither the cores nor the disk."""
    libc = ctypes.CDLL(None, use_errno=True)
    group = libc.fanotify_init(CLOEXEC | CLASS_CONTENT, os.O_RDONLY | os.O_CLOEXEC)
    mask = ctypes.c_uint64(OPEN_PERM | EVENT_ON_CHILD)
    if group < 0 or any(libc.fanotify_mark(group, MARK_ADD, mask, -1, bytes(it)) < 0 for it in directories):
        raise OSError(ctypes.get_errno(), "fanotify")

    def allow(file: int) -> None:
        os.write(group, struct.pack("iI", file, ALLOW))
        os.close(file)

    def serve() -> None:
        while True:
            for *_, file, _ in struct.iter_unpack("IBBHQii", os.read(group, 4096)):
                threading.Timer(span, allow, [file]).start()

    threading.Thread(target=serve, daemon=True).start()


class OneHost(Hosts):
    """For HPE's controllers, whose mock hardware mounts nothing that the node hooks could find."""

    def run(self, host: str, script: str, user: str = "root") -> str:
        # Slurm gives root no burst buffer.
        uid = NOBODY if self.scheduler == "slurm" else None
        return subprocess.check_output(["sh", "-ec", script], env=self.environment, cwd=self.home, user=uid, text=True)


@contextmanager
def one_node(bench: Bench, scheduler: str, backend: str, without_nodes: bool) -> Iterator[Hosts]:
    with scratch() as home:
        home.chmod(0o777)
        config = home / "warren.toml"
        keys = f"[rabbit]\nbackend = '{backend}'\ncopy_without_nodes = {str(without_nodes).lower()}\n"
        options = "--rabbits=1", "--nodes-per-rabbit=1", f"--config={config}"
        if backend != "dws":
            config.write_text(keys)
            with hosts(bench, scheduler, *options) as site:
                yield site
        elif "DWS_MOVER" in os.environ:
            config.write_text(f"{keys}kubeconfig = '{os.environ['DWS_KUBECONFIG']}'\n")
            with sandbox(bench, scheduler, *options) as environment:
                yield OneHost(scheduler, environment, home)
        else:
            raise NotRun("it needs HPE's controllers, and scripts/with-nnf-dm")


def in_a_row(site: Hosts, count: int, span: int) -> tuple[float, float]:
    """Seconds until the last result is back, and for which the node stands idle between two jobs."""
    site.run("management", "mkdir -p slow/compute0-0 slow/rabbit0-0 && echo data >slow/in", "user1")
    delay_opens([site.home / "slow", *site.home.glob("slow/*-0")], span)
    began = time.time()
    for _ in range(count):
        site.submit(SCRIPT, 1, f"date +%s.%N >>stamps; sleep {span}")
    wait_until("the results", lambda: sum(out.stat().st_size > 0 for out in site.home.glob("slow/*/out-*")) == count, 0.1)
    took = time.time() - began
    site.drain()
    starts = [float(stamp) for stamp in (site.home / "stamps").read_text().split()]
    return took, (starts[-1] - starts[0]) / (count - 1) - span


def row(scheduler: str, backend: str) -> Callable[[Bench], Iterator[Figure]]:
    def measure(bench: Bench) -> Iterator[Figure]:
        span = bench.sized(10)
        with one_node(bench, scheduler, backend, without_nodes=True) as site:
            took, idle = in_a_row(site, 10, span)
        what = f"Ten jobs of {span} s that copy without nodes, {scheduler.title()}, {backend}"
        yield Figure(what, "s", [took], at_most_times(1.3), ("their runs", [10 * span]))
        with one_node(bench, scheduler, backend, without_nodes=False) as site:
            _, usual = in_a_row(site, 2, span)
        yield Figure("The same: node-seconds held for storage, a job", "s", [idle], None, ("with their nodes", [usual]))

    measure.__doc__ = f"ten jobs in a row with copy_without_nodes, under {scheduler.title()} on {backend}"
    return measure


ROWS = {f"{wlm}-staging-{backend}": row(wlm, backend) for wlm in ("flux", "slurm") for backend in ("nodes", "local", "dws")}
