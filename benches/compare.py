#!/usr/bin/env python3
"""Times burn-ccl beside its rivals, and prints a Markdown table for each case.

The rivals are installed on first use; that needs micromamba, a C compiler and a few minutes.
Contestants take turns for several rounds. A ratio is the median over the rounds of the fastest
rival's time over ours, so above 1 means that we are faster.
"""

import argparse
import json
import os
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rivals import peers

ROOT = Path(__file__).resolve().parent.parent
KIB, MIB = 1 << 10, 1 << 20
# Powers of two, and sizes between them. The mean leaves out what is below 4 KiB.
SIZES = [8, 4 * KIB, 10_000, 24_000, 64 * KIB, 150_000, 400_000, MIB]
SIZES += [2_600_000, 6_500_000, 16 * MIB, 45_000_000, 128 * MIB]

Timer = Callable[[list[int]], dict[int, float]]


@cache
def programs() -> dict[str, str]:
    """Builds our programs, and returns their paths by name."""
    build = ["cargo", "build", "--release", "--bins", "--example=train"]
    build += ["--bench=interfaces", "--bench=training"]
    output = subprocess.check_output([*build, "--message-format=json-render-diagnostics"], cwd=ROOT)
    messages = map(json.loads, output.splitlines())
    return {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}


def ours(program: str, words: str, processes: int = 1, link: str = "auto") -> Timer:
    def timer(sizes: list[int]) -> dict[int, float]:
        command = [programs()[program], *words.split()]
        if program == "burn-ccl":
            command += ["--json", "--sizes", ",".join(map(str, sizes))]
        else:
            command += map(str, sizes)
        if processes > 1:
            command = [programs()["burn-ccl"], "run", "-n", str(processes), "--", *command]
        output = subprocess.check_output(command, env=os.environ | {"BURN_CCL_LINK": link})
        times = (json.loads(line)["time_us"] for line in output.splitlines())
        return dict(zip(sizes, times, strict=True))

    return timer


def perf(words: str, processes: int = 1, link: str = "auto") -> Timer:
    return ours("burn-ccl", f"perf {words}", processes, link)


def rivals(*names: str, collective: str = "all_reduce", ranks: int = 2) -> list[Timer]:
    def timer(name: str) -> Timer:
        return lambda sizes: peers.time_us(name, collective, ranks, sizes)

    return [timer(name) for name in names]


@dataclass
class Case:
    title: str
    contestants: dict[str, Timer]
    rivals: list[Timer]
    sizes: list[int]


def against_mpi(collective: str, sizes: list[int]) -> Case:
    title = f"{collective}, 2 processes, against the faster of Open MPI and MPICH"
    mpi = rivals("openmpi", "mpich", collective=collective)
    return Case(title, {"slices": perf(collective, 2)}, mpi, sizes)


CASES = {
    "processes": against_mpi("all_reduce", SIZES),
    "threads": Case(
        "all_reduce, 2 threads, against burn-collective 0.21",
        {
            "slices": perf("all_reduce -t 2"),
            "tensors": perf("all_reduce -t 2 --tensor"),
            "peer calls": ours("interfaces", "peer 2"),
            "non-blocking": ours("interfaces", "handle 2"),
        },
        rivals("burn-collective"),
        SIZES,
    ),
    "tcp": Case(
        "all_reduce, 2 processes over TCP on loopback, against the faster of Open MPI and Gloo",
        {"slices": perf("all_reduce", 2, "tcp")},
        rivals("openmpi-tcp", "gloo"),
        SIZES,
    ),
    "crowded": Case(
        "all_reduce, 8 processes, against Open MPI",
        {"slices": perf("all_reduce", 8)},
        rivals("openmpi", ranks=8),
        SIZES,
    ),
    **{
        collective: against_mpi(collective, SIZES[1:])
        for collective in ("broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall")
    },
    "shared": Case(
        "all_reduce on shared buffers, 2 processes, against the floor",
        {"slices": perf("all_reduce -R 1", 2)},
        rivals("floor"),
        SIZES[4:],
    ),
    "halves": Case(
        "all_reduce of half types, 2 processes, against our own f32 of as many bytes",
        {name: perf(f"all_reduce -d {name}", 2) for name in ("bf16", "f16")},
        [perf("all_reduce", 2)],
        SIZES[1:],
    ),
    "fused": Case(
        "200 buffers of 4 KiB in one call, 2 processes, against our own single tensor",
        {name: ours("interfaces", f"fused-{name} 1", 2) for name in ("tensors", "slices")},
        [perf("all_reduce --tensor", 2)],
        [800 * KIB],
    ),
}


def compare(case: Case, rounds: int) -> None:
    best: list[dict[int, float]] = []
    times: dict[str, list[dict[int, float]]] = {name: [] for name in case.contestants}
    for _ in range(rounds):
        each = [rival(case.sizes) for rival in case.rivals]
        best.append({size: min(rival[size] for rival in each) for size in case.sizes})
        for name, timer in case.contestants.items():
            times[name].append(timer(case.sizes))

    def ratio(name: str, size: int) -> float:
        return statistics.median(a[size] / b[size] for a, b in zip(best, times[name], strict=True))

    def typical(runs: list[dict[int, float]], size: int) -> str:
        median = statistics.median(run[size] for run in runs)
        return f"{median:,.0f}" if median >= 100 else f"{median:.3g}"

    print(f"\n{case.title}:\n")
    print("| Bytes | Rival, us |", *(f"{name.capitalize()}, us | Ratio |" for name in times))
    print("|--:" * (2 + 2 * len(times)) + "|")
    for size in case.sizes:
        cells = (
            f"{typical(runs, size)} | {ratio(name, size):.2f} |" for name, runs in times.items()
        )
        print(f"| {size:,} | {typical(best, size)} |", *cells)
    counted = [size for size in case.sizes if size >= 4 * KIB]
    means = (statistics.geometric_mean(ratio(name, size) for size in counted) for name in times)
    print("| Mean | |", *(f"| **{mean:.2f}** |" for mean in means), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    peers.install_once()
    programs()
    for name in arguments.cases or CASES:
        compare(CASES[name], arguments.rounds)


if __name__ == "__main__":
    main()
