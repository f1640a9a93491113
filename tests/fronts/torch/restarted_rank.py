"""A worker of torchrun whose first two runs fail, once they have left their keys in the agent's store."""

import os
import time

import torch
import torch.distributed as dist

import hushring.torch

run, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
os.environ["HUSHRING_HOSTID"] = f"node{rank}"
if rank == run - 1:
    time.sleep(0.3)  # so that the other rank finds only what the run before has left
dist.init_process_group("cpu:hushring,cuda:nccl")
hushring.torch.HearState().close()
sums = torch.tensor([rank + 1]), torch.tensor([rank + 1])
dist.all_reduce(sums[0])
dist.all_reduce(sums[1], group=dist.new_group())
os.write(1, f"run {run} rank {rank} sums {sums[0].item()} {sums[1].item()}\n".encode())
dist.barrier()
if run < 2:
    if rank == run:
        os._exit(1)
    time.sleep(60)  # until the agent ends it
dist.destroy_process_group()
