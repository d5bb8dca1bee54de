#!/usr/bin/env python3
"""Times the all-reduce and training on hosts with slow links, made of namespaces. Needs root."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable

from compare import MIB, ROOT, programs
from rivals import peers

sys.path.append(str(ROOT / "tests/cluster"))
from hosts import Cluster, Process, finish

SIZES = [16 * MIB, 50_000_000]
WORKERS = 4


def rows(ranks: list[Process]) -> list[dict[str, float]]:
    lines = "".join(finish(rank, 900) for rank in ranks).splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def all_reduce(megabits: int, rounds: int) -> None:
    with Cluster(2 * WORKERS, f"{megabits}mbit") as cluster:
        cluster.start_ssh()
        workers, ours = cluster.hosts[:WORKERS], programs()
        for host in cluster.hosts[WORKERS:]:
            host.start(ours["burn-ccl"], "serve", "--aggregate", "node0:29600")
        served = {"BURN_CCL_ADDR": "node0:29600", "BURN_CCL_SERVERS": WORKERS}
        perf = [
            ours["burn-ccl"],
            "perf",
            "all_reduce",
            "--json",
            "--sizes",
            ",".join(map(str, SIZES)),
        ]
        mpirun = [peers.HOME / "openmpi/bin/mpirun", "--allow-run-as-root", "--bind-to", "none"]
        mpirun += [
            "--prefix",
            peers.HOME / "openmpi",
            "--host",
            ",".join(it.name for it in workers),
        ]
        mpirun += ["--prtemca", "prte_if_include", "eth0"]
        for setting in (
            "pml ob1",
            "btl self,tcp",
            "btl_tcp_if_include eth0",
            "mpi_yield_when_idle 1",
        ):
            mpirun += ["--mca", *setting.split()]
        gloo = [
            peers.HOME / "torch/bin/python",
            peers.HERE / "torch_perf.py",
            "gloo",
            "cpu",
            *SIZES,
        ]
        torch = {"WORLD_SIZE": WORKERS, "MASTER_ADDR": workers[0].address, "MASTER_PORT": 29400}
        contestants: dict[str, Callable[[], list[Process]]] = {
            "Open MPI": lambda: [
                workers[0].start(*mpirun, peers.HOME / "openmpi/perf", "all_reduce", *SIZES)
            ],
            "Gloo": lambda: [
                it.start(*gloo, RANK=at, GLOO_SOCKET_IFNAME="eth0", **torch)
                for at, it in enumerate(workers)
            ],
            "burn-ccl": lambda: cluster.start_ranks(workers, *perf),
            "with servers": lambda: cluster.start_ranks(workers, *perf, **served),
            "with servers and bf16": lambda: cluster.start_ranks(
                workers, ours["interfaces"], "bf16-wire", 1, *SIZES, **served
            ),
        }
        runs = [{name: rows(start()) for name, start in contestants.items()} for _ in range(rounds)]

    print(f"\nall_reduce on {WORKERS} hosts at {megabits} Mbit/s:\n")
    print(
        "| Bytes | Contestant | ms | Bus bandwidth over link rate | Ratio |\n|--:|---|--:|--:|--:|"
    )
    for at, size in enumerate(SIZES):
        times = {
            name: statistics.median(run[name][at]["time_us"] for run in runs)
            for name in contestants
        }
        for name, time in times.items():
            share = 2 * (WORKERS - 1) / WORKERS * 8 * size / time / megabits
            ratio = min(times["Open MPI"], times["Gloo"]) / time
            print(
                f"| {size:,} | {name} | {time / 1e3:.0f} | {share:.0%} | {ratio:.2f} |", flush=True
            )


def overlap() -> None:
    """On a link that takes as long for the gradients as the backward pass does."""
    training = [programs()["training"], 16, 512, 2048]

    def step(rate: str | None, mode: str) -> dict[str, float]:
        with Cluster(2, rate) as cluster:
            return rows(cluster.start_ranks(cluster.hosts, *training, mode))[0]

    free = step(None, "serial")
    megabits = round(free["gradients_mib"] * MIB * 8 / free["backward_ms"] / 1e3)
    steps = [step(f"{megabits}mbit", mode) for mode in ("serial", "overlap")]
    serial, overlapped = (it["synced_ms"] - it["local_ms"] for it in steps)
    print(f"At {megabits} Mbit/s, beside a backward pass of {free['backward_ms']:.0f} ms,")
    print(f"averaging adds {serial:.0f} ms without overlap and {overlapped:.0f} ms with it:")
    print(f"{1 - overlapped / serial:.0%} is hidden.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["all_reduce", "overlap"])
    parser.add_argument("--megabits", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.case == "overlap":
        overlap()
    else:
        peers.install_once()
        all_reduce(arguments.megabits, arguments.rounds)


if __name__ == "__main__":
    main()
