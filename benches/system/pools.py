"""The nodes back end: real jobs on separate hosts, and the runtime against simulated agents."""

import json
import os
import resource
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import Bench, is_root, scratch, timed, wait_until
from local import MKFS, Environment, sandbox
from table import Figure, NotRun, at_least_times, at_most, at_most_times, under

XFS = "#DW jobdw type=xfs capacity=2GiB name=scratch"
DISK = "/var/lib/warren-disk"
# So that a process stays within the usual limit on open files.
AGENTS_TO_A_PROCESS = 5000


@dataclass(frozen=True)
class Hosts:
    """A sandbox with --hosts."""

    scheduler: str
    environment: Environment
    home: Path

    def run(self, host: str, script: str, user: str = "root") -> str:
        command = ["warren", "sandbox", "--enter", host, "--", "runuser", "-u", user, "--", "sh", "-ec", script]
        return subprocess.check_output(command, env=self.environment, cwd=self.home, text=True)

    def submit(self, dw: str, nodes: int, script: str) -> None:
        """The time of submission goes to the file `submitted`."""
        (self.home / "job.sh").write_text(f"#!/bin/sh\n{dw}\n{script}\n")
        if self.scheduler == "flux":
            command = f"flux submit -N{nodes} " + (f"-S dw='{dw}'" if dw else "") + " sh job.sh"
        else:
            command = f"sbatch -N{nodes} --exclusive --output=/dev/null job.sh"
        self.run("management", f"date +%s.%N >submitted; {command}", "user1")

    def drain(self) -> None:
        listing = "flux jobs -A --no-header" if self.scheduler == "flux" else "squeue --noheader"
        wait_until("the jobs to end", lambda: self.run("management", f"{listing}; warren jobs --json") == "[]\n", 0.5)

    def to_start(self, dw: str, nodes: int) -> float:
        """Milliseconds until the job's command first runs."""
        stamps = self.home / "stamps"
        stamps.unlink(missing_ok=True)
        self.submit(dw, nodes, "date +%s.%N >>stamps")
        wait_until("the job to start", stamps.exists)
        self.drain()
        return (min(map(float, stamps.read_text().split())) - float((self.home / "submitted").read_text())) * 1e3


@contextmanager
def hosts(bench: Bench, scheduler: str, *options: str) -> Iterator[Hosts]:
    if not is_root():
        raise NotRun("it needs root")
    with scratch() as home, chdir(home):
        home.chmod(0o777)
        with sandbox(bench, scheduler, "--hosts", *options) as environment:
            yield Hosts(scheduler, environment, home)


def mkfs_and_mount() -> float:
    with scratch() as home:
        script = f"fallocate -l 2G image && {MKFS} image && mkdir point && mount -o loop image point"
        seconds = timed(lambda: subprocess.run(["sh", "-c", script], cwd=home, check=True))
        subprocess.run(["umount", home / "point"], check=True)
        return seconds * 1e3


def start(bench: Bench) -> Iterator[Figure]:
    """submit to start of an xfs job on the disks of 8 hosts, under both schedulers"""
    for scheduler in "flux", "slurm":
        with hosts(bench, scheduler) as site:
            ours, baseline = bench.alternate(
                21, lambda: site.to_start(XFS, 8), lambda: site.to_start("", 8) + mkfs_and_mount()
            )
        what = f"xfs on the disks of 8 hosts, {scheduler.title()}: to start"
        yield Figure(what, "ms", ours, at_most_times(1.15), ("plain job, mkfs and mount", baseline))


def fio(bench: Bench) -> Iterator[Figure]:
    """direct I/O in a slice, against the same in the pool's own file system"""
    if not shutil.which("fio"):
        raise NotRun("it needs fio")
    with hosts(bench, "slurm", "--rabbits=1", "--nodes-per-rabbit=1") as site:
        site.submit(XFS, 1, 'echo "${DW_JOB_scratch:?}" >new && mv new path; until [ -e end ]; do sleep 1; done')
        wait_until("the job to start", (site.home / "path").exists)
        volume = (site.home / "path").read_text().strip()

        def rate(directory: str, pattern: str, block: str) -> float:
            options = f"--filename={directory}/fio --size=1G --rw={pattern} --bs={block} --runtime=3 --time_based"
            command = f"fio --name=test --direct=1 --ioengine=libaio --iodepth=32 --output-format=json {options}"
            result = json.loads(site.run("compute0", command))["jobs"][0]
            return float(result["read"]["bw_bytes"] + result["write"]["bw_bytes"]) / 1e6

        for directory in volume, DISK:
            site.run("compute0", f"dd if=/dev/urandom of={directory}/fio bs=1M count=1024 oflag=direct status=none")
        for pattern, block in ("write", "1M"), ("read", "1M"), ("randwrite", "4k"), ("randread", "4k"):
            ours, baseline = bench.alternate(5, lambda: rate(volume, pattern, block), lambda: rate(DISK, pattern, block))
            yield Figure(f"fio in a slice: {pattern}, {block}", "MB/s", ours, at_least_times(0.9), ("the pool", baseline))
        (site.home / "end").touch()


def idle(bench: Bench) -> Iterator[Figure]:
    """an agent's memory and wake-ups while a job with storage runs"""
    with hosts(bench, "slurm", "--rabbits=1", "--nodes-per-rabbit=1") as site:
        site.submit(XFS, 1, "touch begun; until [ -e end ]; do sleep 1; done")
        wait_until("the job to start", (site.home / "begun").exists)
        process = "/proc/" + site.run("compute0", "systemctl show --value -p MainPID warren-agent").strip()

        def total(field: str, files: str) -> float:
            return float(site.run("compute0", f"awk '/{field}:/ {{ sum += $2 }} END {{ print sum }}' {process}/{files}"))

        wait_until("its spare threads to end", lambda: total("Threads", "status") == 1, 1)
        before = total("ctxt_switches", "task/*/status")
        time.sleep(60)
        yield Figure("An idle agent: wake-ups in a minute", "", [total("ctxt_switches", "task/*/status") - before], at_most(0))
        yield Figure("An idle agent: resident size", "MB", [total("VmRSS", "status") * 1024 / 1e6], under(10, "MB"))
        (site.home / "end").touch()


def simulate(bench: Bench, count: int) -> dict[str, dict[str, float]]:
    with scratch() as home, ExitStack() as afterwards:
        home.chmod(0o755)
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(32))
        files = [f"--{name}={home}/{name.removesuffix('-file')}" for name in ("socket", "key-file", "pid-file", "seed-file")]
        munged = afterwards.enter_context(subprocess.Popen(["/usr/sbin/munged", "-Ff", *files], stderr=subprocess.DEVNULL))
        afterwards.callback(munged.terminate)
        wait_until("munged", (home / "socket").exists)
        nodes = ",".join(f"127.69.{number // 250}.{1 + number % 250}" for number in range(count))
        (home / "warren.toml").write_text(
            f"[rabbit]\nbackend = 'nodes'\nstate_dir = '{home}/state'\nmunge_socket = '{home}/socket'\n"
            f"[rabbit.pools.disk]\nkind = 'disk'\npath = '/none'\nnodes = '{nodes}'\n"
        )
        for first in range(0, count, AGENTS_TO_A_PROCESS):
            share = map(str, (first, min(count, first + AGENTS_TO_A_PROCESS)))
            command = [str(bench.programs / "agents"), "serve", f"{home}/warren.toml", *share]
            agents = afterwards.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert agents.stdout and agents.stdout.readline()
        output = subprocess.check_output([bench.programs / "agents", "measure", home / "warren.toml"], timeout=600)
        return dict(json.loads(output))


def many_agents(bench: Bench) -> Iterator[Figure]:
    """one job on 1,000 and on 10,000 simulated agents"""
    if not is_root():
        raise NotRun("it needs root, to decode the runtime's credentials")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    few, many = bench.sized(1000), bench.sized(10_000)
    small, large = bench.alternate(5, lambda: simulate(bench, few), lambda: simulate(bench, many))
    what = f"One job on {many:,} simulated agents"
    yield Figure(f"{what}: the runtime's CPU to set up", "s", [run["start"]["cpu"] for run in large], under(2, "s"))
    each = [[run["start"]["cpu"] / count * 1e6 for run in runs] for runs, count in ((large, many), (small, few))]
    yield Figure("The same, for each node", "us", each[0], at_most_times(1.2), (f"{few:,} agents", each[1]))
    for part, words in ("start", "to set up"), ("clean", "to clean up"), ("connect", "to connect at start-up"):
        yield Figure(f"The same, by the clock: {words}", "s", [run[part]["wall"] for run in large])
