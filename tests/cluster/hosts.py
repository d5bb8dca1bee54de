"""Hosts made of namespaces, each with its own address, name and shared-memory folder. Needs root.

The switch has a namespace too, so nothing here touches the machine's network or can leave it.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

ROOT = Path(__file__).resolve().parents[2]
# Where cargo has put the programs under test.
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "target/debug")).resolve()
BURN_CCL = BUILD / "burn-ccl"

Process = subprocess.Popen[str]


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> float:
    """Returns how long it took."""
    start = time.monotonic()
    while not condition():
        if time.monotonic() > start + seconds:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.01)
    return time.monotonic() - start


def finish(process: Process, seconds: float = 120) -> str:
    """The output of a process that must succeed."""
    output, errors = process.communicate(timeout=seconds)
    if process.returncode != 0:
        raise AssertionError(f"{process.args!r} ended with {process.returncode}:\n{output}{errors}")
    return output


class Host:
    def __init__(self, folder: Path, name: str, address: str) -> None:
        self.folder, self.name, self.address = folder, name, address
        self.started: list[Process] = []
        # The namespaces last until this process's input closes.
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not (self.holder.stdout and self.holder.stdout.readline()):
            raise PermissionError("cannot make namespaces: run this as root")
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", "--uts"]

    def start(self, *words: object, **variables: object) -> Process:
        """`HOME` is a folder that all hosts share."""
        environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "HOME": str(self.folder)}
        process = subprocess.Popen(
            [*self.enter, f"--wd={self.folder}", *map(str, words)],
            env=environment | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def run(self, *words: object, **variables: object) -> str:
        return finish(self.start(*words, **variables))

    def shell(self, script: str) -> str:
        return self.run("sh", "-ec", script)

    def bytes_sent(self) -> int:
        lines = Path(f"/proc/{self.holder.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")

    def processes(self) -> dict[int, str]:
        """The command line of each live process on this host."""
        own, found = os.readlink(f"/proc/{self.holder.pid}/ns/net"), {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") == own:
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return {pid: line for pid, line in found.items() if pid != self.holder.pid}

    def close(self) -> None:
        # Only what was started here, and its children, can be in the namespace.
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self.started:
            with process:
                process.kill()
        self.holder.communicate()


class Cluster:
    """Each host resolves its own name to loopback, and has a bridge with the same address as the
    others', as Debian and Docker leave them. `rate` shapes each link, in both directions."""

    def __init__(self, count: int, rate: str | None = None) -> None:
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        self.switch = Host(self.folder, "switch", "")
        self.switch.shell("ip link add lan type bridge; ip link set lan up")
        self.hosts = [Host(self.folder, f"node{at}", f"10.77.0.{at + 1}") for at in range(count)]
        shape = f"root tbf rate {rate} burst 128kb latency 20ms"
        for host in self.hosts:
            names = [f"{'127.0.1.1' if it is host else it.address} {it.name}" for it in self.hosts]
            (self.folder / host.name).write_text("\n".join(["127.0.0.1 localhost", *names, ""]))
            self.switch.shell(f"""
                ip link add {host.name} type veth peer name eth0 netns {host.holder.pid}
                ip link set {host.name} master lan up
                {f"tc qdisc add dev {host.name} {shape}" if rate else ""}""")
            host.shell(f"""
                hostname {host.name}
                mount --bind {shlex.quote(str(self.folder / host.name))} /etc/hosts
                mount -t tmpfs -o size=64m tmpfs /dev/shm
                ip link set lo up
                ip link add docker0 up type bridge
                ip address add 10.78.0.1/24 dev docker0
                ip address add {host.address}/24 dev eth0
                ip link set eth0 up
                {f"tc qdisc add dev eth0 {shape}" if rate else ""}""")

    def plug(self, host: Host, is_in: bool) -> None:
        """Unplugged, a host's packets vanish, and nobody is told."""
        self.switch.shell(f"ip link set {host.name} {'master lan' if is_in else 'nomaster'}")

    def part(self, pair: list[Host], is_parted: bool) -> None:
        """Parted, two hosts lose each other's packets, and still reach the rest."""
        for host in pair:
            self.switch.shell(
                f"bridge link set dev {host.name} isolated {'on' if is_parted else 'off'}"
            )

    def start_ranks(self, hosts: list[Host], *words: object, **variables: object) -> list[Process]:
        """One rank on each of `hosts`, with no launcher."""
        place = {"BURN_CCL_SIZE": len(hosts), "BURN_CCL_ADDR": f"{hosts[0].name}:29500"} | variables
        return [host.start(*words, BURN_CCL_RANK=at, **place) for at, host in enumerate(hosts)]

    def start_ssh(self) -> None:
        """Lets root go from any host to any other, with a key of this cluster's."""
        self.switch.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        folder = self.folder
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/key\nStrictHostKeyChecking no\n"
            "UserKnownHostsFile /dev/null\nLogLevel error\n"
        )
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\n"
            f"PidFile none\nUsePAM yes\nPasswordAuthentication no\nSetEnv HOME={folder}\n"
        )
        for host in self.hosts:
            host.shell("""
                mount -t tmpfs tmpfs /run; mkdir -m 755 /run/sshd
                mount --bind "$HOME/ssh_config" /etc/ssh/ssh_config
                /usr/sbin/sshd -f "$HOME/sshd_config" """)
        for host in self.hosts:
            listens = f"until ssh {host.name} true; do sleep 0.1; done"
            self.hosts[0].shell(listens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for host in [*self.hosts, self.switch]:
            host.close()
        self.temporary.cleanup()
