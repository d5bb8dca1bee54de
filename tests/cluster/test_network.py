"""Jobs on several hosts: what crosses the wire, and what happens when it breaks."""

import json
import sys
import time
import unittest
from pathlib import Path

from hosts import BUILD, BURN_CCL, Cluster, Host, Process, finish, wait_until

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
ENDLESS = [BURN_CCL, "perf", "all_reduce", "--sizes", "1M", "-n", 10**8]
# Prints the longest run on the wire of bytes from 1 to 100, which is what perf sends as u8.
TAP = """
import socket
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0)); tap.settimeout(60); print(flush=True)
longest = 0
try:
    while True:
        run = 0
        for byte in tap.recv(1 << 16):
            run = run + 1 if 0 < byte <= 100 else 0
            longest = max(longest, run)
        tap.settimeout(3)
except TimeoutError:
    print(longest)
"""


def perf(size: str) -> list[object]:
    return [BURN_CCL, "perf", "all_reduce", "--sizes", size, "-n", 1, "-w", 0, "--json"]


class Network(unittest.TestCase):
    def setUp(self) -> None:
        self.cluster = self.enterContext(Cluster(6))
        self.hosts = self.cluster.hosts

    def assert_right(self, ranks: list[Process]) -> None:
        row = json.loads("".join(map(finish, ranks)))
        self.assertEqual((row["ranks"], row["wrong"]), (len(ranks), 0))

    def traffic(self, hosts: list[Host], **variables: object) -> int:
        """What the first host sends for two all-reduces of 16 MiB."""
        before = hosts[0].bytes_sent()
        self.assert_right(self.cluster.start_ranks(hosts, *perf("16M"), **variables))
        return hosts[0].bytes_sent() - before

    def test_more_ranks_on_a_host_send_no_more(self) -> None:
        one, four = self.traffic(self.hosts[:2]), self.traffic(self.hosts[:2] * 4)
        self.assertLess(four, one * 1.02)

    def test_servers_cut_a_workers_traffic_job_after_job(self) -> None:
        workers = self.hosts[:3]
        ring = self.traffic(workers)
        for host in self.hosts[3:]:
            host.start(BURN_CCL, "serve", "--aggregate", "node0:29500")
        for connections in (1, 2):
            served = self.traffic(workers, BURN_CCL_SERVERS=3, BURN_CCL_CONNECTIONS=connections)
            self.assertAlmostEqual(served / ring, 0.75, delta=0.02)

    def test_data_is_unreadable_on_the_wire_unless_encryption_is_off(self) -> None:
        for switch, is_readable in (("", False), ("off", True)):
            tap = self.hosts[1].start(sys.executable, "-c", TAP)
            assert tap.stdout and tap.stdout.readline()
            job = [*perf("20000"), "-d", "u8", "-o", "max"]
            self.assert_right(
                self.cluster.start_ranks(self.hosts[:2], *job, BURN_CCL_ENCRYPT=switch)
            )
            self.assertEqual(int(finish(tap)) > 60, is_readable)

    def test_ipv6_alone_and_ipv6_switched_off(self) -> None:
        for at, host in enumerate(self.hosts[:2]):
            host.shell(f"ip address add fd77::{at + 1}/64 dev eth0 nodad")
        self.traffic(self.hosts[:2], BURN_CCL_ADDR="[fd77::1]:29500")
        for host in self.hosts[:2]:
            host.shell("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
        self.traffic(self.hosts[:2])

    def test_the_interface_can_be_chosen(self) -> None:
        first, second = self.hosts[:2]
        first.shell(f"ip link add fast type veth peer name fast netns {second.holder.pid}")
        for at, host in enumerate([first, second]):
            host.shell(f"ip address add 10.79.0.{at + 1}/24 dev fast; ip link set fast up")
        self.assertLess(self.traffic([first, second], BURN_CCL_INTERFACE="fast"), 100_000)

    def test_containers_of_every_kind_on_one_host(self) -> None:
        host = self.hosts[0]
        host.shell("mount -t tmpfs -o ro,size=4k tmpfs /dev/shm; chmod 755 $HOME")
        (self.cluster.folder / "copy").write_bytes(BURN_CCL.read_bytes())
        (self.cluster.folder / "copy").chmod(0o755)
        walls = [
            "",
            "",
            "unshare --pid --fork --mount-proc",
            "setpriv --reuid=65534",
            "prlimit --fsize=1000000",
        ]
        place = {
            "BURN_CCL_SIZE": len(walls),
            "BURN_CCL_ADDR": "localhost:29500",
            "BURN_CCL_SECRET": "s",
        }
        program = ["./copy", *perf("70M")[1:]]
        self.assert_right(
            [
                host.start(*wall.split(), *program, BURN_CCL_RANK=at, **place)
                for at, wall in enumerate(walls)
            ]
        )

    def test_connections_open_only_where_a_plan_needs_them(self) -> None:
        ranks = self.cluster.start_ranks(
            self.hosts * 4, *ENDLESS, "--strategy", "ring", BURN_CCL_LINK="tcp"
        )
        wait_until(lambda: self.hosts[3].bytes_sent() > 30 << 20, "the calls to start")
        sockets = self.hosts[3].run("ss", "-Htn", "state", "established").splitlines()
        self.assertLess(len(sockets) / 4, len(ranks) / 2)

    def test_a_host_that_vanishes_is_named_within_20_s(self) -> None:
        jobs = []
        for hosts, victim in ((self.hosts[:3], 2), (self.hosts[3:], 0)):
            ranks = self.cluster.start_ranks(hosts, *ENDLESS)
            wait_until(lambda: hosts[1].bytes_sent() > 20 << 20, "the calls to start")  # noqa: B023
            self.cluster.plug(hosts[victim], False)
            jobs.append((ranks, victim, time.monotonic() + 20))
        for ranks, victim, deadline in jobs:
            for rank in ranks[:victim] + ranks[victim + 1 :]:
                errors = rank.communicate(timeout=deadline - time.monotonic())[1]
                self.assertIn(f"rank {victim} is lost", errors)

    def test_killed_ranks_leave_nothing_and_others_cannot_open_their_memory(self) -> None:
        host = self.hosts[0]
        ranks = self.cluster.start_ranks([host, host, self.hosts[1]], *ENDLESS, "-R", 1)
        wait_until(lambda: host.bytes_sent() > 10 << 20, "the calls to start")
        files = [
            it for it in Path(f"/proc/{ranks[0].pid}/fd").iterdir() if "memfd" in str(it.readlink())
        ]
        self.assertIn(
            "denied", host.start("setpriv", "--reuid=65534", "cat", files[0]).communicate()[1]
        )
        for rank in ranks:
            rank.kill()
            rank.wait()
        self.assertEqual((host.processes(), host.shell("ls /dev/shm; ss -Hltn")), ({}, ""))

    def test_training_across_three_hosts(self) -> None:
        train = [BUILD / "examples/train", "--data", FASHION_MNIST, "--epochs", 3, "--json"]
        ranks = [
            json.loads(finish(it, 600)) for it in self.cluster.start_ranks(self.hosts[:3], *train)
        ]
        self.assertEqual(len({rank["weights_hash"] for rank in ranks}), 1)
        self.assertGreater(ranks[0]["accuracy"], 0.84)
