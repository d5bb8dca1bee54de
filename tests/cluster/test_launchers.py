"""One unchanged program under each real launcher, on one host and on several."""

import json
import shutil
import signal
import unittest

from hosts import BURN_CCL, ROOT, Cluster, Host, finish, wait_until

PERF = [BURN_CCL, "perf", "all_reduce", "--sizes", "8,3M", "-n", "2", "--json"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
OPEN_MPI = ["mpirun.openmpi", "--oversubscribe", "--mca", "oob_tcp_if_include", "eth0"]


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
