"""Kills, stops, cuts off and parts ranks at random. FAULTS and SEED size and vary the run."""

import json
import os
import random
import re
import signal
import threading
import time
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from hosts import BUILD, BURN_CCL, Cluster, Host, Process, finish, wait_until

FAULTS, SEED = int(os.environ.get("FAULTS", "36")), int(os.environ.get("SEED", "1"))
JOBS = 4
# The host of each rank: pairs share memory, and hosts talk over TCP.
PLACES = [0, 0, 1, 1, 2]
VARIABLES = {"BURN_CCL_SIZE": len(PLACES), "BURN_CCL_ADDR": "node3:29500", "BURN_CCL_TIMEOUT": 2}


class Job:
    """Five ranks, and an orchestrator on a host of its own."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.log: list[str] = []
        self.last_strike = 0
        # The generation and size of the group that each rank has last worked in.
        self.groups = [(-1, 0)] * len(PLACES)
        self.names: dict[int, set[str]] = {}
        self.server = cluster.hosts[3].start(BURN_CCL, "serve", "node3:29500")
        self.ranks = [self.start(rank) for rank in range(len(PLACES))]

    def start(self, rank: int) -> Process:
        program = ["sh", "-c", 'exec "$0" 2>&1', BUILD / "examples/chaos-rank"]
        process = self.cluster.hosts[PLACES[rank]].start(*program, BURN_CCL_RANK=rank, **VARIABLES)
        threading.Thread(target=self.listen, args=(rank, process), daemon=True).start()
        return process

    def listen(self, rank: int, process: Process) -> None:
        assert process.stdout and process.stderr
        with process.stdout, process.stderr:
            for line in process.stdout:
                self.log.append(f"{time.monotonic():.2f} rank {rank}: {line}")
                if line.startswith("group "):
                    _, generation, name, size = line.split()
                    self.names.setdefault(int(generation), set()).add(name)
                    self.groups[rank] = (int(generation), int(size))

    def await_group(self, members: list[int], after: int) -> float:
        """Restarts members that have ended, until exactly they work in one newer group."""

        def is_formed() -> bool:
            for rank in members:
                if self.ranks[rank].poll() is not None:
                    self.ranks[rank] = self.start(rank)
            generation, size = self.groups[members[0]]
            return (
                generation > after
                and size == len(members)
                and all(self.groups[rank] == (generation, size) for rank in members)
            )

        return wait_until(is_formed, f"a group of {members}")

    def strike(self, rng: random.Random) -> str:
        everyone = list(range(len(PLACES)))
        kind = rng.choice(["kill", "kill", "kill two", "stop", "cut", "part"])
        victims = rng.sample(everyone, 2 if kind == "kill two" else 1)
        host, before = self.cluster.hosts[PLACES[victims[0]]], max(self.groups)[0]
        time.sleep(rng.random() / 10)
        self.last_strike = len(self.log)
        self.log.append(f"{time.monotonic():.2f} {kind} {victims}\n")
        if kind == "part":
            self.part(rng.sample(self.cluster.hosts[:3], 2), before)
            return kind
        if kind == "cut":
            victims = [rank for rank in everyone if PLACES[rank] == PLACES[victims[0]]]
            self.cluster.plug(host, False)
        else:
            for rank in victims:
                self.ranks[rank].send_signal(signal.SIGSTOP if kind == "stop" else signal.SIGKILL)
                time.sleep(rng.random() * 0.4)
        self.await_group([rank for rank in everyone if rank not in victims], before)

        shrunk = max(self.groups)[0]
        self.cluster.plug(host, True)
        for rank in victims:
            self.ranks[rank].send_signal(signal.SIGCONT)
        self.await_group(everyone, shrunk)
        return kind

    def part(self, pair: list[Host], before: int) -> None:
        """Two hosts lose each other. The job must go on without one of them, whichever that is."""
        sides = [
            {rank for rank, at in enumerate(PLACES) if self.cluster.hosts[at] is it} for it in pair
        ]

        def has_dropped_a_side() -> bool:
            generation, size = max(self.groups)
            members = {rank for rank, group in enumerate(self.groups) if group[0] == generation}
            return (
                generation > before
                and len(members) == size
                and not all(members & it for it in sides)
            )

        self.cluster.part(pair, True)
        wait_until(has_dropped_a_side, "a group with one of the two hosts")
        shrunk = max(self.groups)[0]
        self.cluster.part(pair, False)
        self.await_group(list(range(len(PLACES))), shrunk)

    def flaws(self) -> list[str]:
        """A job that starts afresh, or goes on in two halves, has two groups of one generation."""
        twins = [
            f"generation {it} has two groups\n"
            for it, names in self.names.items()
            if len(names) > 1
        ]
        return twins + [
            line for line in self.log if re.search("wrong|panicked|disagree|cycle", line)
        ]


def torment(seed: int) -> list[str]:
    with Cluster(4) as cluster:
        job, rng, kinds = Job(cluster), random.Random(seed), []
        try:
            job.await_group(list(range(len(PLACES))), -1)
            while len(kinds) < FAULTS // JOBS and not job.flaws():
                kinds.append(job.strike(rng))
            assert not job.flaws(), job.flaws()
        except (AssertionError, TimeoutError) as error:
            story = "".join(job.log[max(job.last_strike - 20, 0) :][:80])
            raise AssertionError(f"seed {seed}, fault {len(kinds)}: {error}\n{story}") from error
        for process in [*job.ranks, job.server]:
            process.kill()
            process.wait()
        for host in cluster.hosts:
            assert (host.processes(), host.shell("ls /dev/shm; ss -Hltn")) == ({}, "")
        return kinds


class Chaos(unittest.TestCase):
    def test_no_hang_no_wrong_value_and_nothing_left(self) -> None:
        with ThreadPoolExecutor(JOBS) as pool:
            kinds = Counter(
                kind
                for job in pool.map(torment, range(SEED * JOBS, (SEED + 1) * JOBS))
                for kind in job
            )
        print(dict(kinds))
        self.assertEqual(kinds.total(), FAULTS // JOBS * JOBS)

    def test_training_ends_alike_though_ranks_keep_dying(self) -> None:
        program = [BUILD / "examples/elastic", 600, "/usr/share/datasets/fashion-mnist"]
        run = [BURN_CCL, "run", "-n", 4, "--max-restarts", 100, "--", *program]
        rng, pauses = random.Random(SEED), []
        with Cluster(1) as cluster:
            undisturbed = json.loads(finish(cluster.hosts[0].start(*run), 600).splitlines()[0])
            job = cluster.hosts[0].start(*run)
            assert job.stderr
            members: list[int] = []
            killed = None
            for line in iter(job.stderr.readline, ""):
                if not (found := re.search(r"step (\d+), process (\d+) is rank \d of (\d)", line)):
                    continue
                step, process, size = map(int, found.groups())
                if killed:
                    pauses.append(time.monotonic() - killed)
                members, killed = [*members, process] if size == 4 else [], None
                if len(members) == 4 and step < 400:
                    time.sleep(rng.random())
                    os.kill(rng.choice(members), signal.SIGKILL)
                    members, killed = [], time.monotonic()
            ranks = [json.loads(line) for line in finish(job).splitlines()]
        print(f"{len(pauses)} kills, at most {max(pauses):.2f} s each:", ranks[0], undisturbed)
        self.assertGreaterEqual(len(ranks), 3)
        self.assertEqual(ranks, [ranks[0]] * len(ranks))
        self.assertAlmostEqual(ranks[0]["accuracy"], undisturbed["accuracy"], delta=0.01)
