"""Ranks of one host, in a container each."""

import os
import re
import shutil
import signal
import unittest
from pathlib import Path

from hosts import BUILD, Cluster, Process, wait_until

USER = "setpriv --reuid=1000 --regid=1000 --clear-groups"
OWN_USERS = "unshare --user --map-root-user"
OWN_PIDS = "unshare --pid --fork --kill-child"
PLACE = {"BURN_CCL_ADDR": "localhost:29500", "BURN_CCL_SECRET": "s", "BURN_CCL_TUNING": "off"}


def with_gpus(*gpus: int) -> str:
    """Harmless devices, such as /dev/zero, stand in for the GPUs."""
    files = [f"mknod /dev/nvidia{gpu} c 1 {[3, 5, 7, 8][gpu]}" for gpu in gpus]
    script = "; ".join(["mount -t tmpfs tmpfs /dev", *files, 'exec "$@"'])
    return f"{OWN_PIDS} --mount sh -ec '{script}' sh"


def innermost(pid: int) -> int:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return innermost(int(children[0])) if children else pid


class Containers(unittest.TestCase):
    def setUp(self) -> None:
        cluster = self.enterContext(Cluster(1))
        self.host, self.folder = cluster.hosts[0], cluster.folder
        self.folder.chmod(0o755)
        shutil.copy(BUILD / "examples/chaos-rank", self.folder)
        self.ranks: dict[int, Process] = {}
        self.walls: tuple[str, ...] = ()

    def log(self, rank: int) -> str:
        return (self.folder / f"rank{rank}").read_text()

    def start(self, rank: int) -> None:
        (self.folder / f"rank{rank}").write_text("")
        script = f"exec {self.walls[rank]} ./chaos-rank >rank{rank} 2>&1"
        place = PLACE | {"BURN_CCL_RANK": rank, "BURN_CCL_SIZE": len(self.walls)}
        self.ranks[rank] = self.host.start("sh", "-c", script, **place)

    def start_job(self, *walls: str) -> None:
        self.walls = walls
        for rank in range(len(walls)):
            self.start(rank)
        self.await_group()

    def await_group(self) -> None:
        """Until all ranks that run have made calls in one group."""

        def is_in_group(rank: int) -> bool:
            sizes = re.findall(r"^group \d+ \d+ (\d+)$", self.log(rank), re.MULTILINE)
            return sizes[-1:] == [str(len(self.ranks))]

        wait_until(lambda: all(map(is_in_group, self.ranks)), "a group", 20)
        self.assertNotIn("wrong", "".join(map(self.log, self.ranks)))

    def kill(self, rank: int) -> None:
        os.kill(innermost(self.ranks.pop(rank).pid), signal.SIGKILL)
        self.await_group()

    def slots(self) -> list[int]:
        logs = "".join(map(self.log, sorted(self.ranks)))
        return [int(slot) for slot in re.findall(r"^slot (\d+)$", logs, re.MULTILINE)]

    def warnings(self) -> list[str]:
        return re.findall("^burn-ccl: .*TCP.*", "".join(map(self.log, self.ranks)), re.MULTILINE)

    def shares_memory(self) -> bool:
        def inodes(process: Process) -> set[str]:
            lines = Path(f"/proc/{innermost(process.pid)}/maps").read_text().splitlines()
            return {line.split()[4] for line in lines if "memfd:burn-ccl" in line}

        return bool(set.intersection(*map(inodes, self.ranks.values())))

    def test_they_take_turns_and_share_memory_also_after_a_restart(self) -> None:
        both = f"{OWN_USERS} {OWN_PIDS} --mount-proc"
        self.start_job(*(f"{USER} {wall}" for wall in (OWN_USERS, both, both, OWN_USERS, "")))
        self.assertEqual((self.slots(), self.shares_memory()), ([0, 1, 2, 3, 4], True))
        self.kill(1)
        self.kill(2)
        self.start(2)
        self.await_group()
        self.assertEqual((self.slots(), self.shares_memory()), ([0, 2, 3, 4], True))
        # With it go the orchestrator and the owner of the memory.
        self.kill(0)
        self.assertEqual((self.shares_memory(), self.warnings()), (True, []))

    def test_each_set_of_gpus_has_its_own_turns(self) -> None:
        first, second = with_gpus(0, 1), with_gpus(2, 3)
        narrowed = f"env CUDA_VISIBLE_DEVICES=1,0 {first}", f"env CUDA_VISIBLE_DEVICES=0,1 {first}"
        self.start_job(narrowed[0], second, narrowed[1], second, first)
        self.assertEqual((self.slots(), self.shares_memory()), ([0, 0, 0, 1, 1], True))

    def test_different_users_are_told_once_why_they_use_tcp(self) -> None:
        self.start_job(OWN_USERS, f"{USER} {OWN_USERS}", f"{USER} {OWN_USERS}")
        self.assertEqual((self.slots(), self.shares_memory()), ([0, 1, 2], False))
        (warning,) = self.warnings()
        self.assertIn("run them as one user", warning)

    def test_ranks_that_cannot_map_the_memory_are_told_once(self) -> None:
        self.start_job(*["prlimit --fsize=1000000"] * 2)
        (warning,) = self.warnings()
        self.assertIn("ulimit -f", warning)
