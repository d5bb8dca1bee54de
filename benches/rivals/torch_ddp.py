"""Times a step of PyTorch's DistributedDataParallel over Gloo, as benches/training.rs does ours.

Usage: torchrun --nproc-per-node N --master-addr 127.0.0.1 torch_ddp.py LAYERS WIDTH BATCH
"""

import copy
import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

STEPS = 25


def step_ms(model: torch.nn.Module, batch: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    model(batch).mean().backward()
    model.zero_grad()
    elapsed = torch.tensor((time.perf_counter() - start) * 1e3)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed)


def main() -> None:
    layers, width, rows = map(int, sys.argv[1:])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    pairs = ((torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(layers))
    model = torch.nn.Sequential(*(module for pair in pairs for module in pair))
    parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    batch = torch.ones(rows, width)
    times = [(step_ms(model, batch), step_ms(parallel, batch)) for _ in range(3 + STEPS)][3:]
    local, synced = map(statistics.median, zip(*times, strict=True))
    if dist.get_rank() == 0:
        print(json.dumps({"local_ms": local, "synced_ms": synced}), flush=True)
    dist.barrier()
    # PyTorch sometimes aborts while it shuts DDP down.
    os._exit(0)


if __name__ == "__main__":
    main()
