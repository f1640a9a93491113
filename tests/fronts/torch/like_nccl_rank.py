"""like_nccl_rank.py BACKEND: one rank of two, which checks what a program can expect of CUDA tensors under `nccl`."""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

SLOW_CYCLES = 2_000_000_000

backend, rank = sys.argv[1], int(os.environ["RANK"])
if backend != "nccl":
    import hushring.torch  # noqa: F401
gpu, other, store = torch.device("cuda", 0), 1 - rank, dist.FileStore(os.path.abspath("store"), 2)
torch.cuda.set_device(gpu)


def own(count=4):
    return torch.full((count,), rank + 1.0).to(gpu)


def check_sum(group, expected=3):
    dist.all_reduce(total := own(), group=group)
    assert total.tolist() == [expected] * 4


dist.init_process_group(backend, store=store, rank=rank, world_size=2, device_id=gpu)
world = dist.group.WORLD
nccl = world._get_backend(gpu)
assert world.bound_device_id == nccl.bound_device_id == gpu and nccl._is_initialized()
assert world.name() == "nccl" and nccl.options.group_name == world.group_name
check_sum(world)
assert functional.all_reduce(own(), "sum", world).wait().tolist() == [3] * 4

for _ in range(2):  # both send first, which only a batch survives
    incoming = own(5000), own(3)
    operations = [dist.P2POp(dist.isend, own(len(each)), other) for each in incoming]
    (work,) = dist.batch_isend_irecv(operations + [dist.P2POp(dist.irecv, each, other) for each in incoming])
    work.wait()
    assert all(each.tolist() == [other + 1] * len(each) for each in incoming)

torch.cuda._sleep(SLOW_CYCLES)
slept = torch.cuda.current_stream().record_event()
assert not slept.query()
dist.barrier()
assert slept.query()

alone = dist.split_group(split_ranks=[[0], [1]])
assert alone.size() == 1 and alone.bound_device_id == gpu
check_sum(alone, rank + 1)
second = dist.new_group([1])  # rank 0 takes part in the split, and gets nothing
if rank == 1:
    check_sum(second, 2)
both = init_device_mesh("cuda", (1, 2)).get_group(1)
check_sum(both)
names = [(group.group_name, group.group_desc) for group in (alone, both)]
os.write(1, f"observed: {nccl.comm_split_count()} splits, {names}\n".encode())

if backend != "nccl":
    dist.all_reduce(on_cpu := torch.ones(1), group=both)
    assert on_cpu.item() == 2
    # As after a restart, the store now holds the keys of an earlier group of the same name.
    dist.destroy_process_group()
    time.sleep(3 * other)
    dist.init_process_group("cuda:nccl,cpu:hushring", store=store, rank=rank, world_size=2)
    time.sleep(3 * other)
    check_sum(None)
dist.destroy_process_group()
print("checked")
