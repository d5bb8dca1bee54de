#!/usr/bin/env python3
"""Times what averaging adds to a training step, beside PyTorch's DDP over Gloo, and the scaling."""

import json
import statistics

from compare import programs
from rivals import peers

ROUNDS = 3
# Layers, width and batch size.
MODELS = {"25 million parameters": (24, 1024, 8), "500 small tensors": (250, 32, 8)}
DATA = "/usr/share/datasets/fashion-mnist"


def figures(*command: object) -> dict[str, float]:
    line: dict[str, float] = json.loads(peers.run(*command).splitlines()[-1])
    return line


def added(runs: list[dict[str, float]]) -> float:
    return statistics.median(run["synced_ms"] - run["local_ms"] for run in runs)


def main() -> None:
    peers.install_once()
    launch = [programs()["burn-ccl"], "run", "-n"]
    torchrun = [
        peers.HOME / "torch/bin/torchrun",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
    ]
    contestants = [
        [*torchrun, peers.HERE / "torch_ddp.py"],
        [*launch, 2, programs()["training"]],
        ["env", "BURN_CCL_LINK=tcp", *launch, 2, programs()["training"]],
    ]
    print(
        "| Model | DDP adds, ms | We add, ms | Over TCP, ms | Gradients, MiB | Extra memory, MiB |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    checks = {}
    for name, shape in MODELS.items():
        rounds = [[figures(*it, *shape) for it in contestants] for _ in range(ROUNDS)]
        times = (f"{added([each[at] for each in rounds]):.2f} |" for at in range(len(contestants)))
        checks[name] = statistics.median(
            each[1]["checked_ms"] / each[1]["synced_ms"] - 1 for each in rounds
        )
        extra = max(each[1]["extra_mib"] for each in rounds)
        print(
            f"| {name} |",
            *times,
            f"{rounds[0][1]['gradients_mib']:.0f} | {extra:.0f} |",
            flush=True,
        )

    for name, steps in checks.items():
        print(f"\nA check of the replicas takes {steps:.2f} steps for {name}.")

    train = [programs()["train"], "--data", DATA, "--epochs", 3, "--json"]
    pairs = [
        (
            figures("taskset", "-c", 0, *launch, 1, *train),
            figures("taskset", "-c", "0,1", *launch, 2, *train),
        )
        for _ in range(ROUNDS)
    ]
    ratio = statistics.median(two["samples_per_s"] / one["samples_per_s"] for one, two in pairs)
    print(f"\n2 ranks on 2 cores train {ratio:.2f} times as fast as 1 on 1: {pairs[0][1]}")


if __name__ == "__main__":
    main()
