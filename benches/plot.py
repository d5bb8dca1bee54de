#!/usr/bin/env python3
"""Draws docs/ratios.svg from the tables that compare.py printed for docs/performance.md.

Needs matplotlib.
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {
    "all_reduce": {
        "2 processes": "all_reduce, 2 processes, against the faster",
        "2 threads": "all_reduce, 2 threads",
        "TCP": "all_reduce, 2 processes over TCP",
        "8 processes": "all_reduce, 8 processes",
    },
    "Other collectives, 2 processes": {
        name: f"{name}, 2 processes"
        for name in ("broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall")
    },
}


def ratios(page: str, title: str) -> tuple[list[int], list[float]]:
    """The sizes and the first ratios in the table that follows a title."""
    table = page[page.index(f"\n{title}") :].split("| Mean")[0]
    rows = re.findall(r"^\| ([\d,]+) \|[^|]+\|[^|]+\| ([\d.]+) \|", table, re.MULTILINE)
    return [int(size.replace(",", "")) for size, _ in rows], [float(ratio) for _, ratio in rows]


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "burn-ccl"})
    figure, panels = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for panel, (heading, lines) in zip(panels, PANELS.items(), strict=True):
        for label, title in lines.items():
            panel.loglog(*ratios(page, title), marker=".", label=label)
        panel.axhline(1, color="black", linewidth=1)
        panel.set(title=heading, xlabel="Bytes")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
        panel.legend()
    panels[0].set_ylabel("Fastest rival's time over ours")
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
