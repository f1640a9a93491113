"""late_job.py enable|backend: trains under a torchrun that has no guard, and has a child use the agent's store."""

import subprocess
import sys

if sys.argv[1] == "enable":
    import hushring

    hushring.enable()

import torch
import torch.distributed as dist

CHILD = """
import os, torch.distributed as dist
agents = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
agents.set("child", "open marker")
dist.TCPStore("node0", 29600).set("child", "child marker")
"""

if sys.argv[1] == "enable":
    dist.init_process_group("gloo")
else:
    import hushring.torch

    dist.init_process_group("cpu:hushring")

rank = dist.get_rank()
weight = torch.zeros((), requires_grad=True)
for _ in range(20):
    (gradient,) = torch.autograd.grad((weight - 2 * rank) ** 2, weight)
    dist.all_reduce(gradient)
    weight.data -= gradient / 8
assert abs(weight.item() - 1) < 1e-3

dist.all_gather_object([None, None], "gloo marker" * 10, group=dist.new_group(backend="gloo"))
later = dist.TCPStore("node0", 29600, is_master=rank == 0)
if rank == 1:
    subprocess.run([sys.executable, "-c", CHILD], check=True)
assert later.get("child") == b"child marker"
dist.barrier()
dist.destroy_process_group()
