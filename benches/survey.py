#!/usr/bin/env python3
"""Looks for gaps: each collective, link and group size beside Open MPI, at sizes not tuned on.

A cell has Open MPI's time over ours at each size, on slices and then on tensors. Tensors get a new
output in every call, while Open MPI and slices reuse theirs.
"""

import argparse
import statistics

from compare import Timer, perf, rivals
from rivals import peers

SIZES = [2_976, 297_600, 9_600_000]
RANKS = [2, 3, 4, 8]
COLLECTIVES = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall"]
LINKS = {"shared memory": ("auto", "openmpi"), "TCP": ("tcp", "openmpi-tcp")}


def cell(rival: Timer, contestants: list[Timer], rounds: int) -> str:
    runs = [[timer(SIZES) for timer in (rival, *contestants)] for _ in range(rounds)]

    def ratio(at: int, size: int) -> str:
        return f"{statistics.median(run[0][size] / run[at + 1][size] for run in runs):.1f}"

    return "<br>".join(" ".join(ratio(at, it) for it in SIZES) for at in range(len(contestants)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    peers.install_once()
    print("| Link | Collective |", *(f"{ranks} processes |" for ranks in RANKS))
    print("|---" * (2 + len(RANKS)) + "|")
    for title, (link, rival) in LINKS.items():
        for name in COLLECTIVES:
            cells = (
                cell(
                    rivals(rival, collective=name, ranks=ranks)[0],
                    [perf(f"{name} -c 0 {flag}", ranks, link) for flag in ("", "--tensor")],
                    rounds,
                )
                for ranks in RANKS
            )
            print(f"| {title} | {name} |", *(f"{it} |" for it in cells), flush=True)


if __name__ == "__main__":
    main()
