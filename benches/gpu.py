#!/usr/bin/env python3
"""Times collectives and training steps on one NVIDIA GPU, and prints Markdown tables.

Needs PyTorch with CUDA, and `burn-ccl` and the benchmark `gpu_training` built with the features
`cuda`, `vulkan`, `fusion` and `train`. Both sides use PyTorch's copy of NCCL.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

MIB = 1 << 20
TCP = "BURN_CCL_LINK=tcp"
ENV = os.environ | {"NCCL_SOCKET_IFNAME": "lo"}


def rows(command: list[str]) -> list[dict[str, Any]]:
    lines = subprocess.check_output(command, env=ENV, text=True).splitlines()
    return [json.loads(line[line.index('{"') :]) for line in lines if '{"' in line]


def times(command: list[str]) -> list[float]:
    return [row["time_us"] for row in rows(command)]


def ranks_of(program: str, count: int, settings: str) -> list[str]:
    return [program, "run", "-n", str(count), "--", "sh", "-c", f'{settings} exec "$@"', "sh"]


def torchrun(script: str) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    return [*launcher, "--master-addr=127.0.0.1", str(Path(__file__).parent / "rivals" / script)]


def perf(program: str, device: str, sizes: list[int], call: str = "all_reduce") -> list[str]:
    words = ["perf", call, "--json", "--device", device]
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

    def ours(settings: str, call: str = "all_reduce") -> Callable[[], list[float]]:
        return lambda: times([*ranks_of(program, 2, settings), *perf(program, "cuda", sizes, call)])

    def rival(backend: str) -> Callable[[], list[float]]:
        return lambda: times([*torchrun("torch_perf.py"), backend, "cuda", *map(str, sizes)])

    contestants = {
        "CUDA IPC": ours(""),
        "A send and a receive instead": ours("", "sendrecv"),
        "TCP": ours(TCP),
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


@dataclass
class Case:
    name: str
    model: str = "transformer"
    processes: int = 2
    threads: int = 1
    settings: str = ""
    device: str = "cuda"
    runs: tuple[str, ...] = ("parallel", "alone", "waiting")

    def run(self, program: str, benchmark: str, runs: tuple[str, ...]) -> list[dict[str, Any]]:
        words = [benchmark, self.device, self.model, str(self.threads), *runs]
        return rows([*ranks_of(program, self.processes, self.settings), *words])


CASES = [
    Case("2 processes"),
    Case("4 processes", processes=4),
    Case("2 threads", processes=1, threads=2),
    Case("`Learner`", runs=("learner", "learner-alone")),
    Case("TCP", settings=TCP),
    Case("CNN", model="cnn"),
    Case("Language model", model="language"),
    Case("Vulkan, 2 processes", device="vulkan"),
    Case("Vulkan, 2 threads", device="vulkan", processes=1, threads=2),
]


def steps(program: str, benchmark: str, rounds: int, only: str) -> None:
    """Averaging comes first, so its first round has had only five steps to warm up."""
    print("\n| Step | With averaging | Alone | Alone, waiting | Adds |\n|---|--:|--:|--:|--:|")
    for case in (case for case in CASES if re.search(only, case.name)):
        found = case.run(program, benchmark, case.runs * rounds)
        ours, alone, *floor = (
            statistics.median(row["step_ms"] for row in found if row["run"] == run)
            for run in case.runs
        )
        waiting = f"{floor[0]:.1f}" if floor else ""
        cells = f"{ours:.1f} | {alone:.1f} | {waiting} | {ours / alone - 1:+.1%}"
        print(f"| {case.name} | {cells} |", flush=True)


def ddp() -> None:
    [row] = rows([*torchrun("torch_gpu_ddp.py"), "gloo"])
    ours, alone = row["synced_ms"], row["local_ms"]
    print(f"| PyTorch's DDP over Gloo | {ours:.1f} | {alone:.1f} | | {ours / alone - 1:+.1%} |")


def memory(program: str, benchmark: str) -> None:
    """Each run has processes of its own, since a pool keeps what it has taken."""
    print(
        "\n| Model | Run | Gradients, MiB | Reserved, MiB | Late kernels |\n|---|---|--:|--:|--:|"
    )
    runs = [("transformer", "kernels"), ("small", "soak")]
    for model, run in [(model, run + end) for model, run in runs for end in ("", "-alone")]:
        [row] = Case("", model).run(program, benchmark, (run,))
        reserved = ", ".join(f"{mib:.0f}" for mib in row["reserved_mib"])
        late = row["late_kernels"] if model == "transformer" else ""
        print(f"| {model} | {run} | {row['gradients_mib']:.0f} | {reserved} | {late} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of burn-ccl")
    parser.add_argument("benchmark", help="the path of gpu_training")
    parser.add_argument("--tables", default="threads,processes,steps,ddp,memory")
    parser.add_argument("--cases", default="", help="a pattern for the rows of the steps")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    nccl = Path(torch.__file__).parent.parent / "nvidia/nccl/lib"
    ENV["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(nccl), ENV.get("LD_LIBRARY_PATH")]))
    program, benchmark, rounds = arguments.program, arguments.benchmark, arguments.rounds
    tables: dict[str, Callable[[], None]] = {
        "threads": lambda: threads(program),
        "processes": lambda: processes(program, rounds),
        "steps": lambda: steps(program, benchmark, rounds, arguments.cases),
        "ddp": ddp,
        "memory": lambda: memory(program, benchmark),
    }
    for name in arguments.tables.split(","):
        tables[name]()


if __name__ == "__main__":
    main()
