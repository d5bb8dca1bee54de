#!/usr/bin/env python3
"""Times the all-reduce of tensors on one NVIDIA GPU, and prints Markdown tables.

Needs PyTorch with CUDA, and a `burn-ccl` built with the features `cuda` and `vulkan`. Both sides
use PyTorch's copy of NCCL.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

MIB = 1 << 20
ENV = os.environ | {"NCCL_SOCKET_IFNAME": "lo"}


def times(command: list[str]) -> list[float]:
    lines = subprocess.check_output(command, env=ENV, text=True).splitlines()
    return [json.loads(line)["time_us"] for line in lines if line.startswith("{")]


def perf(program: str, device: str, sizes: list[int]) -> list[str]:
    words = ["perf", "all_reduce", "--json", "--device", device]
    return [program, *words, "--sizes", ",".join(map(str, sizes))]


def copy_us(size: int) -> float:
    source, destination = torch.ones(2, size // 4, device="cuda")
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            destination.copy_(source)
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / 200 * 1e6


def threads(program: str) -> None:
    """Each rank's tensor is read once and written once, as in a copy."""
    sizes = [4096, 64 * MIB, 256 * MIB]
    copies = [copy_us(size) for size in sizes]
    print("| Backend | Ranks |", *(f"{size:,} |" for size in sizes))
    print("|---" + "|--:" * (1 + len(sizes)) + "|")
    print("| A copy | 1 |", *(f"{copy:.0f} |" for copy in copies))
    for device in ("cuda", "vulkan"):
        for ranks in (2, 4, 8):
            found = times([*perf(program, device, sizes), "-t", str(ranks)])
            cells = (
                f"{ours:.0f} ({ranks * copy / ours:.0%}) |" if size >= MIB else f"{ours:.0f} |"
                for size, copy, ours in zip(sizes, copies, found, strict=True)
            )
            print(f"| {device} | {ranks} |", *cells, flush=True)


def processes(program: str, rounds: int) -> None:
    sizes = [4096, MIB, 16 * MIB, 256 * MIB]

    def ours(settings: str) -> Callable[[], list[float]]:
        shell = ["sh", "-c", f'{settings} exec "$@"', "sh"]
        return lambda: times(
            [program, "run", "-n", "2", "--", *shell, *perf(program, "cuda", sizes)]
        )

    def rival(backend: str) -> Callable[[], list[float]]:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        script = str(Path(__file__).parent / "rivals/torch_perf.py")
        words = ["--master-addr=127.0.0.1", script, backend, "cuda", *map(str, sizes)]
        return lambda: times([*launcher, *words])

    contestants = {
        "CUDA IPC": ours(""),
        "TCP": ours("BURN_CCL_LINK=tcp"),
        "Through NCCL": ours("BURN_CCL_VENDOR=nccl NCCL_HOSTID=host$BURN_CCL_RANK"),
        "Gloo": rival("gloo"),
        "NCCL's sockets": rival("nccl"),
    }
    runs = [{name: timer() for name, timer in contestants.items()} for _ in range(rounds)]
    print("\n| 2 processes |", *(f"{size:,} |" for size in sizes))
    print("|---" + "|--:" * len(sizes) + "|")
    for name in contestants:
        medians = map(statistics.median, zip(*(run[name] for run in runs), strict=True))
        print(f"| {name} |", *(f"{median:,.0f} |" for median in medians))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of burn-ccl")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    nccl = Path(torch.__file__).parent.parent / "nvidia/nccl/lib"
    ENV["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(nccl), ENV.get("LD_LIBRARY_PATH")]))
    threads(arguments.program)
    processes(arguments.program, arguments.rounds)


if __name__ == "__main__":
    main()
