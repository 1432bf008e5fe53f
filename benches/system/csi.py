"""A job on a CSI pool, against the same calls from curl. The drivers are named as in tests/support/csi."""

import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bench import Bench, scratch, wait_until
from pools import Hosts, hosts
from table import Figure, NotRun, at_most_times

SHARED = "#DW jobdw type=shared capacity=1GiB name=scratch"
NODE = "compute0"
SOCKET = "/run/csi.sock"


@dataclass(frozen=True)
class Driver:
    title: str
    command: str
    attaches: bool = False
    needs_network: bool = False
    parameters: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)


def drivers() -> Iterator[Driver]:
    if program := os.environ.get("WARREN_TEST_HOSTPATH"):
        yield Driver("the host-path driver", f"{program} --enable-attach --statedir=/var/lib/csi", attaches=True)
    if (program := os.environ.get("WARREN_TEST_CEPHCSI")) and (access := os.environ.get("CEPH_CSI")):
        options = "--type=cephfs --drivername=cephfs.csi.ceph.com --controllerserver --nodeserver"
        command = f"{program} {options} --csi-addons-endpoint=unix://{SOCKET}.addons"
        yield Driver("CephFS", command, needs_network=True, **json.loads(Path(access).read_text()))


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(tag: int, value: int | str | bytes | Mapping[str, str]) -> bytes:
    """One field of a protocol buffer."""
    if isinstance(value, int):
        return varint(tag << 3) + varint(value)
    if isinstance(value, Mapping):
        return b"".join(encode(tag, encode(1, key) + encode(2, text)) for key, text in value.items())
    data = value.encode() if isinstance(value, str) else value
    return varint(tag << 3 | 2) + varint(len(data)) + data


def decode(message: bytes, tag: int) -> list[bytes]:
    """Each string or message that has this tag."""
    rest, found = iter(message), []

    def number() -> int:
        byte = next(rest)
        return byte if byte < 128 else byte & 127 | number() << 7

    for key in rest:
        length = number()
        if key & 7 == 2:
            value = bytes(next(rest) for _ in range(length))
            found += [value] if key >> 3 == tag else []
    return found


def bare_calls(site: Hosts, driver: Driver) -> float:
    """Milliseconds inside the calls that make and mount a volume."""
    times = []

    def call(method: str, *fields: bytes) -> bytes:
        message = b"".join(fields)
        (site.home / "request").write_bytes(b"\0" + len(message).to_bytes(4, "big") + message)
        curl = f"curl -sS --noproxy '*' --http2-prior-knowledge --unix-socket {SOCKET} -H content-type:application/grpc"
        curl += f" --data-binary @request -D headers -o answer -w '%{{time_total}}' http://localhost/csi.v1.{method}Volume"
        times.append(float(site.run(NODE, f"mkdir -p /run/bare/staging; : >answer; {curl}")))
        if "grpc-status: 0" not in (headers := (site.home / "headers").read_text()):
            raise RuntimeError(f"{method} failed: {headers}")
        return (site.home / "answer").read_bytes()[5:]

    mode, staging, target = encode(2, b"") + encode(3, encode(1, 5)), "/run/bare/staging", "/run/bare/target"
    wanted = encode(1, uuid.uuid4().hex) + encode(2, encode(1, 1 << 30)) + encode(3, mode) + encode(4, driver.parameters)
    (created,) = decode(call("Controller/Create", wanted, encode(5, driver.secrets)), 1)
    volume = encode(1, decode(created, 2)[0])

    def access(secrets_tag: int) -> bytes:
        """In each request, the volume's context comes straight after the secrets."""
        return encode(secrets_tag, driver.secrets) + b"".join(encode(secrets_tag + 1, it) for it in decode(created, 3))

    if driver.attaches:
        call("Controller/ControllerPublish", volume, encode(2, NODE), encode(3, mode), access(5))
    call("Node/NodeStage", volume, encode(3, staging), encode(4, mode), access(5))
    call("Node/NodePublish", volume, encode(3, staging), encode(4, target), encode(5, mode), access(7))
    milliseconds = sum(times) * 1e3
    call("Node/NodeUnpublish", volume, encode(2, target))
    call("Node/NodeUnstage", volume, encode(2, staging))
    if driver.attaches:
        call("Controller/ControllerUnpublish", volume, encode(2, NODE), encode(3, driver.secrets))
    call("Controller/Delete", volume, encode(2, driver.secrets))
    return milliseconds


def install(site: Hosts, driver: Driver) -> None:
    if driver.needs_network:
        host = Path(site.environment["WARREN_SANDBOX"], NODE, "host").read_text().strip()
        link = f"ip link delete to-node 2>/dev/null; ip link add to-node up type veth peer name ceph netns {host}"
        subprocess.run(["sh", "-c", f"{link} && ip address add 10.198.0.1/24 dev to-node"], check=True)
        site.run(NODE, "ip address add 10.198.0.2/24 dev ceph; ip link set ceph up; ip route add default via 10.198.0.1")
    (site.home / "secrets.json").touch(0o600)
    (site.home / "secrets.json").write_text(json.dumps(driver.secrets))
    unit = f"[Service]\nExecStart={driver.command} --nodeid={NODE} --endpoint=unix://{SOCKET}"
    site.run(NODE, f"mv secrets.json /etc/csi.json; echo '{unit}' >/etc/systemd/system/csi.service; systemctl start csi")
    states = "warren pools --json"
    wait_until("the driver", lambda: all(it["state"] == "ready" for it in json.loads(site.run("management", states))), 0.5)


def start(bench: Bench) -> Iterator[Figure]:
    """submit to start of a one-node job on a CSI pool, under both schedulers"""
    if not (found := list(drivers())) or not shutil.which("curl"):
        raise NotRun("it needs curl, and WARREN_TEST_HOSTPATH or else WARREN_TEST_CEPHCSI and CEPH_CSI")
    for driver, scheduler in ((driver, scheduler) for driver in found for scheduler in ("flux", "slurm")):
        parameters = "".join(f"parameters.{key} = {json.dumps(value)}\n" for key, value in driver.parameters.items())
        with scratch() as home:
            keys = f"kind = 'csi'\nendpoint = 'unix://{SOCKET}'\nsecrets_file = '/etc/csi.json'\n{parameters}"
            (home / "site.toml").write_text(f"[rabbit.pools.shared]\n{keys}")
            with hosts(bench, scheduler, "--rabbits=1", "--nodes-per-rabbit=1", f"--config={home}/site.toml") as site:
                install(site, driver)
                ours, baseline = bench.alternate(
                    21, lambda: site.to_start(SHARED, 1), lambda: site.to_start("", 1) + bare_calls(site, driver)
                )
        what = f"A CSI job's start on {driver.title}, {scheduler.title()}"
        yield Figure(what, "ms", ours, at_most_times(1.15), ("plain job and the calls from curl", baseline))
