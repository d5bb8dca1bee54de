"""Times PyTorch's DistributedDataParallel on the transformer of benches/gpu_training.

Usage: torchrun --nproc-per-node N --master-addr 127.0.0.1 torch_gpu_ddp.py BACKEND
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

WARM_UP, TIMED = 5, 20


def transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 12).cuda()


def step_ms(model: torch.nn.Module) -> float:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def train(steps: int) -> float:
        for _ in range(steps):
            batch = torch.rand(8, 256, 768, device="cuda")
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter()

    start = train(WARM_UP)
    return (train(TIMED) - start) * 1e3 / TIMED


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(sys.argv[1])
    torch.set_float32_matmul_precision("high")
    local = step_ms(transformer())
    synced = step_ms(torch.nn.parallel.DistributedDataParallel(transformer()))
    if dist.get_rank() == 0:
        print(json.dumps({"local_ms": local, "synced_ms": synced}), flush=True)
    dist.barrier()
    # PyTorch sometimes aborts while it shuts DDP down.
    os._exit(0)


if __name__ == "__main__":
    main()
