"""DDP on NCCL between two nodes that are processes on one GPU, for gpu-check. It knows nothing of Hushring."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

WIDTH, STEPS = 2048, 20


def train(rank: int, store: str) -> None:
    os.environ["NCCL_HOSTID"] = f"node{rank}"
    gpu = torch.device("cuda", 0)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).to(gpu))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start = time.monotonic()
    for _ in range(STEPS):
        loss = model(torch.randn(64, WIDTH).to(gpu)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
    seconds = time.monotonic() - start
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    theirs = weights.clone()
    dist.broadcast(theirs, 0)
    if not torch.equal(weights, theirs):
        raise RuntimeError("the ranks' weights differ")
    dist.destroy_process_group()
    print(f"rank {rank}: {STEPS} steps in {seconds:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawn(train, (f"{folder}/store",), nprocs=2)
