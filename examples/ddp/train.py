"""Trains a small classifier with DDP. All that Hushring adds is one import and the backend's name.

On each of two nodes, with the same job.key:

    HUSHRING_KEY_FILE=job.key torchrun --nnodes 2 --node-rank 0 --master-addr node0 --master-port 29500 train.py

HUSHRING_ALLREDUCE=hear masks the gradients instead of sealing them. `--backend gloo` trains on Gloo, to compare.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hushring.torch  # noqa: F401 (registers the backend)

FEATURES, CLASSES, BATCH = 32, 8, 64


def build_model(device: torch.device) -> DistributedDataParallel:
    torch.manual_seed(dist.get_rank())  # each rank starts elsewhere, until DDP broadcasts rank 0's weights
    layers = nn.Sequential(nn.Linear(FEATURES, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, CLASSES))
    return DistributedDataParallel(layers.to(device))


def train(model: nn.Module, device: torch.device, steps: int) -> list[float]:
    """Learns a random linear rule from each rank's own samples. Returns each step's loss, averaged over the ranks."""
    rule = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(1234))
    samples = torch.Generator().manual_seed(100 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(steps):
        inputs = torch.randn(BATCH, FEATURES, generator=samples)
        loss = nn.functional.cross_entropy(model(inputs.to(device)), (inputs @ rule).argmax(1).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach().cpu()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu:hushring,cuda:nccl")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(arguments.backend)
    losses = train(build_model(device), device, arguments.steps)
    if dist.get_rank() == 0:
        for step, loss in enumerate(losses):
            print(f"step {step} loss {loss:.9g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
