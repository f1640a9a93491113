"""cuda_rank.py BACKEND [hook|callback|subgroup]: one rank of DDP on CUDA tensors.

It is checked against the same training on the CPU alone. The model has no matrix product, since softgpu
cannot run cuBLAS.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WIDTH, STEPS, RANKS = 4096, 3, 2
SLOW_CYCLES = 2_000_000_000


class Affine(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.scale, self.shift = (torch.nn.Parameter(torch.randn(WIDTH, generator=generator)) for _ in range(2))

    def forward(self, inputs):
        return inputs * self.scale + self.shift


def train(model, device, ranks):
    """Least squares towards 3x + 1, on the samples of these ranks."""
    for step in range(STEPS):
        for rank in ranks:
            inputs = torch.rand(WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))
            outputs = model(inputs.to(device))
            outputs.backward(((outputs.detach().cpu() - (3 * inputs + 1)) / len(ranks)).to(device))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(parameter.grad, alpha=-0.5)
                parameter.grad = None
    return [parameter.detach().cpu() for parameter in model.parameters()]


def slow_average(_, bucket):
    """Its callback's kernels are still running when its future completes."""

    def divide(done):
        torch.cuda._sleep(SLOW_CYCLES)
        return done.value()[0].div_(RANKS)

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(divide)


backend, rank = sys.argv[1], int(os.environ["RANK"])
if backend != "nccl":  # else the script knows nothing of Hushring
    import hushring.torch
gpu = torch.device("cuda", 0)
torch.cuda.set_device(gpu)
dist.init_process_group(backend, "file://" + os.path.abspath("store"), rank=rank, world_size=RANKS, device_id=gpu)
if "callback" in sys.argv:
    torch.cuda.set_stream(torch.cuda.Stream())
group = dist.new_group(backend="nccl") if "subgroup" in sys.argv else None
model = DistributedDataParallel(Affine(rank).to(gpu), process_group=group)
if "callback" in sys.argv:
    model.register_comm_hook(None, slow_average)
if "hook" in sys.argv:
    model.register_comm_hook(hushring.torch.HearState(device=gpu), hushring.torch.hear_hook)
torch.testing.assert_close(train(model, gpu, [rank]), train(Affine(0), "cpu", range(RANKS)))
if backend != "nccl":
    dist.all_gather_object(names := [None] * RANKS, f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    dist.all_gather_into_tensor(gathered := torch.empty(RANKS, device=gpu), torch.tensor([rank + 1.0]).to(gpu))
    assert gathered.tolist() == [1, 2]
    dist.barrier()
dist.destroy_process_group()
print("trained")
