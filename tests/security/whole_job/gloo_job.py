"""A job that knows nothing of Hushring, and sends a marker through each of PyTorch's ways between nodes.

Rank 1 fails once, after which torchrun starts the job again.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed import rpc


def tensor_of(text):
    return torch.frombuffer(bytearray(text.encode() * 1000), dtype=torch.uint8)


def main():
    rank, failed = int(os.environ["RANK"]), Path("failed once")
    dist.init_process_group("gloo", timeout=timedelta(seconds=200))
    first_attempt = not failed.exists()
    dist.barrier()
    if first_attempt:
        if rank == 1:
            failed.touch()
            os._exit(1)
        dist.barrier()
        sys.exit("the barrier passed without rank 1")

    tensor = tensor_of("tensor marker") * (rank == 0)
    dist.all_reduce(tensor)
    assert tensor.equal(tensor_of("tensor marker"))

    dist.all_gather_object(objects := [None, None], ("object marker" * 10, rank))
    assert objects == [("object marker" * 10, each) for each in range(2)]

    # The workers are forked while the group's sockets are open, and end between two uses of them.
    for batch in torch.utils.data.DataLoader([tensor_of("point-to-point marker")] * 4, None, num_workers=2):
        if rank == 0:
            dist.send(batch, 1)
        else:
            dist.recv(arrived := torch.empty_like(batch), 0)
            assert arrived.equal(batch)

    store = dist.distributed_c10d._get_default_store()
    store.set(f"value{rank}", "store marker")
    assert store.get(f"value{1 - rank}") == b"store marker"

    saved = {f"checkpoint marker {rank}": torch.ones(10)}
    checkpoint.async_save(saved, checkpoint_id="checkpoint").result()
    checkpoint.load(loaded := {name: torch.zeros(10) for name in saved}, checkpoint_id="checkpoint")
    assert all(each.sum() == 10 for each in loaded.values())

    # Both nodes are on one machine, where RPC would otherwise choose shared memory.
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2, _transports=["uv"], _channels=["basic"])
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    assert rpc.rpc_sync(f"rank{1 - rank}", str.upper, ["rpc marker"]) == "RPC MARKER"
    rpc.shutdown()
    dist.destroy_process_group()
    print("all done")


main()
