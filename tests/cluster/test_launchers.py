"""One unchanged program under each real launcher, on one host and on several."""

import json
import shlex
import shutil
import signal
import sys
import unittest
from pathlib import Path

from hosts import BURN_CCL, ROOT, Cluster, Host, finish, wait_until

PERF = [BURN_CCL, "perf", "all_reduce", "--sizes", "8,3M", "-n", "2", "--json"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
OPEN_MPI = ["mpirun.openmpi", "--oversubscribe", "--mca", "oob_tcp_if_include", "eth0"]
# Runs the rest of its words on a terminal.
ON_TERMINAL = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]


class Launchers(unittest.TestCase):
    def setUp(self) -> None:
        self.cluster = self.enterContext(Cluster(3))
        self.first = self.cluster.hosts[0]

    def assert_right(self, output: str, ranks: int) -> None:
        rows = [json.loads(line) for line in output.splitlines()]
        self.assertEqual([(row["ranks"], row["wrong"]) for row in rows], [(ranks, 0)] * 2)

    def assert_jobs_stay_apart(self, *launcher: object) -> None:
        """`launcher` ends where the number of ranks follows."""
        jobs = [(n, self.first.start(*launcher, n, *PERF, **AS_ROOT)) for n in (2, 2, 3)]
        for ranks, job in jobs:
            self.assert_right(finish(job), ranks)

    def assert_needs_only_the_address(self, *launcher: object) -> None:
        self.cluster.start_ssh()
        self.assertIn(
            "set BURN_CCL_ADDR", self.first.start(*launcher, *PERF, **AS_ROOT).communicate()[1]
        )
        address = ["env", "BURN_CCL_ADDR=node0:29500"]
        self.assert_right(self.first.run(*launcher, *address, *PERF, **AS_ROOT), 4)

    def test_open_mpi(self) -> None:
        self.assert_jobs_stay_apart(*OPEN_MPI, "-n")
        self.assert_needs_only_the_address(*OPEN_MPI, "--host", "node0:2,node1,node2", "-n", 4)

    def test_inherited_variables_never_make_groups_of_one(self) -> None:
        for launcher in (OPEN_MPI, ["mpiexec.mpich"]):
            for size in (1, 3):
                stale = ["env", "RANK=0", f"WORLD_SIZE={size}", "MASTER_ADDR=node2"]
                self.assert_right(self.first.run(*stale, *launcher, "-n", 2, *PERF, **AS_ROOT), 2)
            job = self.first.start(BURN_CCL, "run", "-n", 1, *launcher, "-n", 2, *PERF, **AS_ROOT)
            output, errors = job.communicate()
            self.assertIn("has inherited BURN_CCL_RANK=0 BURN_CCL_SIZE=1", errors)
            self.assertNotIn('"ranks"', output)

    def test_mpich(self) -> None:
        self.assert_jobs_stay_apart("mpiexec.mpich", "-n")
        hosts = ["-hosts", "node0:2,node1,node2", "-localhost", self.first.address]
        self.assert_needs_only_the_address("mpiexec.mpich", *hosts, "-n", 4)

    @unittest.skipUnless(shutil.which("torchrun"), "torchrun is not on PATH")
    def test_torchrun(self) -> None:
        torchrun = [shutil.which("torchrun"), "--no-python"]
        self.assert_right(self.first.run(*torchrun, "--nproc-per-node", 3, *PERF), 3)
        spread = [
            *torchrun,
            "--nnodes=2",
            "--nproc-per-node=2",
            "--master-addr",
            self.first.address,
        ]
        agents = [
            host.start(*spread, "--node-rank", at, *PERF)
            for at, host in enumerate(self.cluster.hosts[:2])
        ]
        self.assert_right("".join(map(finish, agents)), 4)

    @unittest.skipUnless(shutil.which("torchrun"), "torchrun is not on PATH")
    def test_torchrun_agents_that_count_restarts_differently(self) -> None:
        # Only rank 1's agent sees a failure. The other restarts its worker to let that one in.
        script = """
            [ -e "started-$RANK" ] && echo "$TORCHELASTIC_RESTART_COUNT" >>counts && exec "$@"
            touch "started-$RANK"
            [ "$RANK" = 1 ] || exec sleep 999
            until [ -e started-0 ]; do sleep 0.1; done; exit 1"""
        torchrun = [shutil.which("torchrun"), "--no-python", "--nnodes=2", "--max-restarts=1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=job"]
        torchrun += ["--local-addr=127.0.0.1", "--rdzv-conf"]
        agents = [
            self.first.start(*torchrun, f"is_host={is_host}", "sh", "-c", script, "sh", *PERF)
            for is_host in (1, 0)
        ]
        self.assert_right("".join(map(finish, agents)), 2)
        self.assertEqual(sorted((self.cluster.folder / "counts").read_text().split()), ["0", "1"])

    def test_slurm(self) -> None:
        folder, hosts = self.cluster.folder, self.cluster.hosts
        nodes = "".join(f"NodeName={it.name} NodeAddr={it.address} CPUs=4\n" for it in hosts)
        (folder / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost=node0({self.first.address})
            AuthInfo=socket={folder}/munge
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SlurmdParameters=config_overrides
            ReturnToService=2
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/%n.pid
            {nodes}
            PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
        """)
        self.first.shell("""
            mungekey --keyfile="$HOME/munge.key"
            munged --force --socket="$HOME/munge" --key-file="$HOME/munge.key" \
                --pid-file="$HOME/munge.pid" --log-file="$HOME/log" --seed-file="$HOME/seed" """)
        slurm = ["env", f"SLURM_CONF={folder}/slurm.conf"]
        self.first.run(*slurm, "slurmctld")
        for host in hosts:
            host.run(*slurm, "slurmd")
        wait_until(lambda: self.first.run(*slurm, "sinfo", "-ho", "%t %D") == "idle 3\n", "Slurm")

        self.assert_jobs_stay_apart(*slurm, "srun", "-w", "node1", "-N", 1, "-n")
        self.assert_right(self.first.run(*slurm, "srun", "-w", "node[1-2]", "-n", 5, *PERF), 5)
        script = ROOT / "deploy/train.sbatch"
        self.first.run(*slurm, "sbatch", "--wait", "-o", "out", "-N", 3, "-c", 1, script, *PERF)
        self.assert_right((folder / "out").read_text(), 3)

        srun = [*slurm, "srun", "-n", 2]
        self.assert_right(self.first.run(*srun, *PERF, RANK=0, WORLD_SIZE=1), 2)
        self.assert_right(self.first.run(*srun, "--mpi=pmi2", *PERF), 2)
        self.assert_knows_a_pty_shell([*srun, "-N", 1, "--pty"])

    def assert_knows_a_pty_shell(self, srun: list[object]) -> None:
        rows = self.cluster.folder / "rows"
        perf = f"{shlex.join(map(str, PERF))} >>rows"
        wrapped = ["sh", "-c", f"{perf}; exit"]
        cases = [
            (perf, 1),
            (f"mpiexec.mpich -launcher fork -n 1 {perf}", 1),
            (f"mpiexec.mpich -launcher fork -n 3 {perf}", 3),
            (f"srun --overlap -n 2 {perf}", 2),
            (f"srun --overlap -n 2 {shlex.join(wrapped)}", 2),
        ]
        for typed, ranks in cases:
            (self.cluster.folder / "typed").write_text(f"{typed}\nexit\n")
            rows.write_text("")
            self.first.run(*ON_TERMINAL, *srun, "bash", "--rcfile", "typed", BURN_CCL_TIMEOUT=20)
            self.assert_right(rows.read_text(), ranks)
        for program in (wrapped, ["sh", "-c", f"exec {perf}"]):
            rows.write_text("")
            self.first.run(*ON_TERMINAL, *srun, *program, BURN_CCL_TIMEOUT=20)
            self.assert_right(rows.read_text(), 2)

    def test_a_full_disk_costs_only_the_trace(self) -> None:
        # Only an absolute path leads through the host's own mounts.
        small = self.cluster.folder / "small"
        self.first.shell(f"mkdir {small}; mount -t tmpfs -o size=64k tmpfs {small}")
        for has_room_at_first in (True, False):
            job = self.first.start(
                BURN_CCL, "run", "-n", 2, *PERF[:-2], 300, "--json", BURN_CCL_TRACE=small
            )
            output, errors = job.communicate()
            self.assert_right(output, 2)
            self.assertEqual((job.returncode, errors.count("No space left")), (0, 2), errors)
            if has_room_at_first:
                self.assertTrue(json.loads(self.first.run("cat", small / "rank-0.json")))
                self.first.shell(f"head -c 64k /dev/zero >{small}/rest || true")


class OverSsh(unittest.TestCase):
    def setUp(self) -> None:
        self.cluster = self.enterContext(Cluster(3))
        self.cluster.start_ssh()
        self.first = self.cluster.hosts[0]

    def sleepers(self, hosts: list[Host]) -> int:
        return sum(line == "sleep 999 " for host in hosts for line in host.processes().values())

    def test_a_host_file_with_this_host_under_both_its_names(self) -> None:
        text = "\ufeff# rack 1\r\nnode1 slots=2\r\nlocalhost\r\n\r\nnode0\r\nroot@node2:1"
        (self.cluster.folder / "hosts").write_text(text)
        output = self.first.run(BURN_CCL, "run", "--hostfile", "hosts", "--", *PERF)
        self.assertEqual([json.loads(line)["ranks"] for line in output.splitlines()], [5, 5])

    def test_arguments_variables_and_status_arrive_unchanged(self) -> None:
        words = ["a b", "", "$(touch x); `id` \\ * ~", "'\"", "line\nbreak }", "é", "-n"]
        script = 'printf "%s|" "$@" "$BURN_CCL_HOST" "$MINE" "$PWD"; exit 7'
        run = [BURN_CCL, "run", "--hosts", "node1", "-x", "MINE", "--", "sh", "-c", script, "sh"]
        job = self.first.start(*run, *words, BURN_CCL_HOST="a'; b", MINE="$HOME")
        output, errors = job.communicate()
        self.assertEqual(output, "|".join([*words, "a'; b", "$HOME", str(self.cluster.folder), ""]))
        self.assertEqual(
            (job.returncode, errors), (7, "burn-ccl: rank 0 on node1 failed with status 7\n")
        )

    def test_a_leftover_child_does_not_hold_the_launcher(self) -> None:
        script = "while echo tick; do sleep 0.1; done & echo done"
        output = self.first.run(BURN_CCL, "run", "--hosts", "node1", "--", "sh", "-c", script)
        self.assertIn("done", output)

    def test_ctrl_z_stops_ranks_on_other_hosts_too(self) -> None:
        host = self.cluster.hosts[1]

        def states() -> str:
            pids = [pid for pid, line in host.processes().items() if line == "sleep 999 "]
            return "".join(Path(f"/proc/{pid}/stat").read_text().split()[2] for pid in pids)

        script = "sleep 999 & sleep 999"
        job = self.first.start(BURN_CCL, "run", "--hosts", "node1", "--", "sh", "-c", script)
        wait_until(lambda: states() == "SS", "the rank to start")
        for _ in range(2):
            job.send_signal(signal.SIGTSTP)
            wait_until(lambda: states() == "TT", "the rank to stop")
            job.send_signal(signal.SIGCONT)
            wait_until(lambda: states() == "SS", "the rank to go on")
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda: states() == "TT", "the rank to stop")
        job.kill()
        wait_until(lambda: self.sleepers([host]) == 0, "the rank to end")

    def test_nothing_outlives_the_launcher_or_the_connection(self) -> None:
        others = self.cluster.hosts[1:]
        script = "echo $BURN_CCL_SECRET; sleep 999 & sleep 999"
        for ending in (signal.SIGINT, signal.SIGKILL, None):
            job = self.first.start(
                BURN_CCL, "run", "--hosts", "node1,node2", "--", "sh", "-c", script
            )
            wait_until(lambda: self.sleepers(others) == 4, "the ranks to start")
            lines = [line for host in self.cluster.hosts for line in host.processes().values()]
            if ending:
                job.send_signal(ending)
            else:
                self.cluster.plug(others[0], False)
            wait_until(
                lambda: self.sleepers(others) == 0, "the ranks to end", 30 if ending is None else 10
            )
            secret = job.communicate(timeout=30)[0].split()[0]
            self.assertEqual((len(secret), secret in "".join(lines)), (64, False))
            self.assertNotEqual(job.returncode, 0)
