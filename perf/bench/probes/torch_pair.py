"""torch_pair.py allreduce|ddp|guarded BYTES ROUNDS STORE: one rank of two, timing Hushring and Gloo in clear in turns.

Hushring is the backend, or with `guarded` a Gloo group under the preloaded guard.
It runs under two-nodes.sh. Rank 0 prints milliseconds for each round, as JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hushring.torch  # noqa: F401 (registers the backend)

LAYERS = 20
Contender = tuple[Callable[[], object], list[torch.Tensor]]  # a step, and the tensors that it reduces


def allreduce(group: dist.ProcessGroup, elements: int) -> Contender:
    tensor = torch.empty(elements)
    return lambda: dist.all_reduce(tensor, group=group), [tensor]


class Weights(torch.nn.Module):
    """Its backward pass only adds zero to each gradient, which lives in DDP's bucket."""

    def __init__(self, elements: int) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.zeros(elements // LAYERS) for _ in range(LAYERS))

    def forward(self, scale: float) -> torch.Tensor:
        return torch.stack([layer.sum() for layer in self.layers]).sum() * scale


def ddp(group: dist.ProcessGroup, elements: int) -> Contender:
    model = DistributedDataParallel(Weights(elements), process_group=group, gradient_as_bucket_view=True)

    def step() -> None:
        model(0.0).backward()

    for _ in range(2):  # DDP rebuilds its buckets once
        step()
    return step, [weight.grad for weight in model.parameters()]


def guarded_gloo() -> dist.ProcessGroup:
    """The guard reads its switch at each call, so only this group's sockets are sealed."""
    before = "hushring-guard-core" in Path("/proc/self/maps").read_text()
    os.environ["HUSHRING_GUARD"] = "on"
    group: dist.ProcessGroup = dist.new_group(backend="cpu:gloo")
    if before or "hushring-guard-core" not in Path("/proc/self/maps").read_text():
        sys.exit("the guard does not cover exactly one group")
    return group


def bytes_sent(interface: str) -> int:
    rows = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(row[9]) for row in rows if row[0] == interface)


def main() -> None:
    what, size, rounds, store = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    interface = os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"].lstrip("=")
    torch.set_num_threads(1)
    os.environ["HUSHRING_GUARD"] = "off"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    prepare, expected, repeats = {
        "allreduce": (allreduce, 3.0, 4),
        "guarded": (allreduce, 3.0, 4),
        "ddp": (ddp, 1.5, 2),
    }[what]
    clear = dist.new_group(backend="cpu:gloo")
    ours = guarded_gloo() if what == "guarded" else dist.new_group(backend="cpu:hushring")
    contenders = {"hushring": prepare(ours, size // 4), "gloo": prepare(clear, size // 4)}

    def time_once(name: str) -> float:
        step, tensors = contenders[name]
        for tensor in tensors:
            tensor.fill_(rank + 1)
        before = bytes_sent(interface)
        dist.barrier()
        start = time.perf_counter()
        step()
        taken = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        if any(value != expected for tensor in tensors for value in tensor.aminmax()):
            sys.exit(f"{name} gave a wrong result")
        if bytes_sent(interface) - before < 0.9 * size:
            sys.exit(f"{name} did not send its data over {interface}")
        return 1e3 * float(taken)

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in sorted(contenders, reverse=turn % 2 == 1):
            times[name].append(sum(time_once(name) for _ in range(repeats)) / repeats)
    if rank == 0:
        samples = {size: {name: each[1:] for name, each in times.items()}}  # the first round warms up
        print(json.dumps({"samples": samples, "facts": {"pytorch": torch.__version__}}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
