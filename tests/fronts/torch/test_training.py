"""examples/ddp and FSDP, whose losses must be those of the same training over Gloo."""

import json
import os
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from train import build_model, train

import hushring
from harness.paths import ROOT
from hushring.torch import HearState, Masking, hear_hook

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
EXAMPLE = ROOT / "examples/ddp"
CPU, STEPS = torch.device("cpu"), 30
GRADIENT_BYTES = 4 * (33 * 256 + 2 * 256 + 257 * 8)


def ddp(rank):
    return train(build_model(CPU), CPU, STEPS)


def over_gloo(body):
    (losses, _), counters = ranks.run(body, backend="gloo")
    assert losses[-1] < losses[0] / 2 and counters == [None, None]
    return losses


def test_the_example_under_torchrun_has_gloos_losses(capfd, port):
    def start(node):
        os.environ.update(HUSHRING_HOSTID=f"node{node}", HUSHRING_STATS_FILE=f"stats{node}")
        os.environ["GLOO_SOCKET_IFNAME"] = "absent"  # Gloo would fail, so none of the job's traffic can be Gloo's
        place = ["--nnodes=2", f"--node-rank={node}", "--local-addr=127.0.0.1"]
        master = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        torchrun.main([*place, *master, str(EXAMPLE / "train.py"), "--device=cpu", f"--steps={STEPS}"])

    ranks.fork(start, 2)
    output = capfd.readouterr().out
    # A sum of two has one order, so even the last bits agree.
    assert output.splitlines() == [f"step {step} loss {loss:.9g}" for step, loss in enumerate(over_gloo(ddp))]
    sealed = [json.loads(Path(f"stats{node}").read_text())["sealed_bytes_host"] for node in range(2)]
    assert sealed[1] >= STEPS * GRADIENT_BYTES
    assert sealed[0] >= sealed[1] + GRADIENT_BYTES  # the initial weights


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_a_job_survives_torchruns_restarts(rendezvous, capfd, port):
    def start(_):
        place = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--max-restarts=2", "--monitor-interval=0.05"]
        meeting = [f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{port}"]
        script = ["--start-method=fork", "--run-path", str(Path(__file__).with_name("restarted_rank.py"))]
        os.environ["HUSHRING_ALLREDUCE"] = "hear"
        torchrun.main([*place, *meeting, *script])

    ranks.fork(start, 1)
    said = sorted(line for line in capfd.readouterr().out.splitlines() if line.startswith("run "))
    assert said == [f"run {run} rank {rank} sums 3 3" for run in range(3) for rank in range(2)]


def test_a_compiled_model_has_gloos_losses():
    def doubled_sum(tensor):
        dist.all_reduce(doubled := 2 * tensor)
        return doubled

    def body(rank):
        compiler = os.environ.get("COMPILER", "aot_eager")  # the default compiles C++, which takes a minute
        model = torch.compile(build_model(CPU), backend=compiler)
        assert torch.compile(doubled_sum, backend=compiler, fullgraph=True)(torch.ones(2)).tolist() == [4, 4]
        return train(model, CPU, STEPS)

    (losses, others), _ = ranks.run(body, backend="cpu:hushring,cuda:nccl")
    assert losses == others == pytest.approx(over_gloo(ddp), rel=1e-3)


def test_sparse_gradients_are_gloos():
    def body(rank):
        torch.manual_seed(rank)
        layers = torch.nn.Sequential(torch.nn.EmbeddingBag(1000, 8, sparse=True), torch.nn.Linear(8, 1))
        model, optimizer = DistributedDataParallel(layers), torch.optim.SGD(layers.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            (model(torch.randint(0, 1000, (16 + rank, 3))) - 1).square().mean().backward()
            assert layers[0].weight.grad.is_sparse
            optimizer.step()
        return [parameter.tolist() for parameter in layers.parameters()]

    (weights, others), _ = ranks.run(body)
    assert weights == others == ranks.run(body, backend="gloo")[0][0]


def test_ddp_with_hear_has_gloos_losses():
    def hooked(rank):
        model, state = build_model(CPU), HearState(masking=Masking.OWN_EXPONENTS)
        model.register_comm_hook(state, hear_hook)
        losses = train(model, CPU, STEPS)
        state.close()
        return losses

    expected = over_gloo(ddp)
    for body, backend in ((ddp, "cpu:hushring,cuda:nccl"), (hooked, "hushring"), (hooked, "gloo")):
        (losses, others), counters = ranks.run(body, backend=backend, allreduce="hear")
        assert losses == others == pytest.approx(expected, rel=1e-5)
        assert all(each["masked_bytes"] >= STEPS * GRADIENT_BYTES > 2 * each["sealed_bytes_host"] for each in counters)


def test_the_hook_refuses_to_run_unmasked():
    def body(rank):
        with pytest.raises(hushring.UsageError, match="HUSHRING_ALLREDUCE=hear"):
            HearState()

    ranks.run(body)


def test_backward_raises_when_a_rank_dies():
    def body(rank):
        model = build_model(CPU)
        loss = model(torch.ones(4, 32)).sum()
        dist.barrier()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            os._exit(0)
        dist.send(torch.ones(1), 1)
        with pytest.raises(RuntimeError, match=r"hushring: .*rank 1"):
            loss.backward()

    ranks.run(body)


def flat_fsdp(layers):
    return FullyShardedDataParallel(layers, device_id=CPU)


def per_parameter_fsdp(layers):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(layers[0], mesh=mesh)
    return fully_shard(layers, mesh=mesh)


@pytest.mark.parametrize("shard", [flat_fsdp, per_parameter_fsdp])
def test_fsdp_has_gloos_losses(shard):
    def body(rank):
        model = shard(build_model(CPU).module)
        losses = train(model, CPU, STEPS)
        if shard is per_parameter_fsdp:
            assert model[0].weight.full_tensor().shape == (256, 32)
        return losses

    (losses, _), counters = ranks.run(body)
    assert losses == over_gloo(body)
    assert all(each["sealed_bytes_host"] >= STEPS * GRADIENT_BYTES for each in counters)
