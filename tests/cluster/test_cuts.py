"""Networks that break in part, or that refuse. Ranks run with no launcher."""

import re
import signal
import time
import unittest
from collections.abc import Callable

from hosts import BUILD, BURN_CCL, Cluster, Host, Process, finish, wait_until

ENDLESS = [BURN_CCL, "perf", "all_reduce", "--sizes", "1M", "-n", 10**8]
RANK = ["sh", "-c", 'exec "$0" >"rank$BURN_CCL_RANK" 2>&1', BUILD / "examples/chaos-rank"]


class Cuts(unittest.TestCase):
    def setUp(self) -> None:
        self.cluster = self.enterContext(Cluster(7))
        self.hosts = self.cluster.hosts

    def log(self, rank: int) -> str:
        path = self.cluster.folder / f"rank{rank}"
        return path.read_text() if path.exists() else ""

    def works_among(self, rank: int, size: int) -> Callable[[], object]:
        return lambda: re.search(rf"^group \d+ \d+ {size}$", self.log(rank), re.MULTILINE)

    def start_job(self, hosts: list[Host]) -> list[Process]:
        ranks = self.cluster.start_ranks(hosts, *RANK)
        for rank in range(len(hosts)):
            wait_until(self.works_among(rank, len(hosts)), "the job to start")
        return ranks

    def test_two_hosts_that_lose_each_other_are_named_within_20_s(self) -> None:
        # Of seven hosts, these two have only a data connection.
        ranks = self.cluster.start_ranks(self.hosts, *ENDLESS, "--strategy", "ring")
        wait_until(lambda: self.hosts[3].bytes_sent() > 20 << 20, "the calls to start")
        self.cluster.part(self.hosts[3:5], True)
        deadline = time.monotonic() + 20
        for rank in ranks:
            errors = rank.communicate(timeout=deadline - time.monotonic())[1]
            self.assertRegex(errors, "rank 3 is lost.*rank 4|rank 4 is lost.*rank 3")

    def test_a_firewall_that_resets_and_refuses_does_not_make_two_groups(self) -> None:
        ranks = self.start_job(self.hosts[:3])
        self.hosts[2].shell("""
            nft add table ip wall
            nft add chain ip wall in '{ type filter hook input priority 0; }'
            nft add chain ip wall out '{ type filter hook output priority 0; }'
            nft add rule ip wall in iif eth0 meta l4proto tcp reject with tcp reset
            nft add rule ip wall out oif eth0 'tcp flags & rst == 0' reject with tcp reset""")
        wait_until(self.works_among(0, 2), "the majority to go on")
        self.assertEqual(ranks[2].wait(60), 1)
        self.assertIn("NoQuorum", self.log(2))
        self.assertFalse(self.works_among(2, 1)())

    def test_one_rank_goes_on_when_all_on_other_hosts_are_killed(self) -> None:
        ranks = self.start_job(self.hosts[:4])
        # A stopped process leaves data unread, for which its system resets the connection.
        for kill in (signal.SIGSTOP, signal.SIGKILL):
            for rank in ranks[:3]:
                rank.send_signal(kill)
            time.sleep(1)
        wait_until(self.works_among(3, 1), "the survivor to go on")

    def test_a_last_message_outlives_its_senders_host(self) -> None:
        receiver, sender = self.cluster.start_ranks(self.hosts[:2], BUILD / "examples/last-send")
        finish(sender)
        self.cluster.plug(self.hosts[1], False)
        (self.cluster.folder / "go").touch()
        self.assertEqual(finish(receiver), "received\n")
