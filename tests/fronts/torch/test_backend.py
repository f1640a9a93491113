"""The backend's calls, beside Gloo's and against results that each rank can work out alone."""

import gc
import json
import os
import random
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import THREE, same, values
from test_package import with_nccl
from torch.distributed import ReduceOp

import hushring

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*fork:DeprecationWarning")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def test_reductions_match_gloo():
    def body(rank):
        gloo, choose = dist.new_group(backend="gloo"), random.Random(7)
        arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        cases = [(dtype, op) for dtype in [*FLOATS, *INTEGERS, torch.bool] for op in arithmetic]
        cases += [(dtype, op) for dtype in INTEGERS for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)]
        for seed, (dtype, op) in enumerate([*cases, (torch.complex64, ReduceOp.SUM)]):
            ours = values(3 * seed + rank, choose.choice([0, 1, 7, 1000, 70001]), dtype=dtype)
            theirs = ours.clone()
            dist.all_reduce(ours, op)
            dist.all_reduce(theirs, op, gloo)
            assert ours.tolist() == theirs.tolist(), (dtype, op)

    _, counters = ranks.run(body, THREE)
    assert counters[2]["sealed_bytes_host"] > 70001


@pytest.mark.parametrize("strided", [False, True])
def test_every_collective(strided):
    def of(seed, rows=6):
        return values(seed, 4, rows).T if strided else values(seed, rows, 4)

    def body(rank):
        everyone, total = [of(r) for r in range(3)], sum(of(r) for r in range(3))

        dist.all_reduce(tensor := of(rank), ReduceOp.AVG)
        same(tensor, total / 3)
        dist.all_reduce_coalesced(pair := [of(rank), of(rank)])
        same(pair, [total, total])
        dist.broadcast(tensor := of(rank).to(torch.int16), 1)
        same(tensor, of(1).to(torch.int16))
        dist.reduce(tensor := of(rank), 2)
        same(tensor, total if rank == 2 else of(rank))

        dist.all_gather(uneven := [of(9, r) for r in range(3)], of(rank, rank))
        same(uneven, [of(r, r) for r in range(3)])
        dist.all_gather_into_tensor(tensor := of(9, 18), of(rank))
        same(tensor, torch.cat(everyone))
        dist.all_gather_coalesced(pairs := [[of(9), of(9, 1)] for _ in range(3)], [of(rank), of(rank, 1)])
        same(pairs, [[of(r), of(r, 1)] for r in range(3)])
        dist.reduce_scatter(tensor := of(9, 2), list(of(rank).chunk(3)))
        same(tensor, total.chunk(3)[rank])
        dist.reduce_scatter_tensor(tensor := of(9, 2), of(rank))
        same(tensor, total.chunk(3)[rank])

        dist.gather(of(rank), gathered := [of(9) for _ in range(3)] if rank == 1 else None, 1)
        assert rank != 1 or same(gathered, everyone) is None
        if hasattr(dist, "gather_single"):
            dist.gather_single(of(rank), gathered := of(9, 18) if rank == 1 else None, 1)
            assert rank != 1 or same(gathered, torch.cat(everyone)) is None
        dist.scatter(tensor := of(9), everyone if rank == 2 else None, 2)
        same(tensor, of(rank))
        dist.all_to_all(parts := [of(9) for _ in range(3)], [of(10 * rank + r) for r in range(3)])
        same(parts, [of(10 * r + rank) for r in range(3)])
        dist.all_to_all_single(tensor := of(9, 3 * (rank + 1)), of(rank), [rank + 1] * 3, [1, 2, 3])
        same(tensor, torch.cat([each.split([1, 2, 3])[rank] for each in everyone]))

        ring = [dist.P2POp(dist.isend, of(rank), (rank + 1) % 3), dist.P2POp(dist.irecv, of(9), (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        same(ring[1].tensor, of((rank - 1) % 3))

        dist.all_gather_object(objects := [None] * 3, {"rank": rank})
        assert objects == [{"rank": r} for r in range(3)]
        same(functional.all_reduce(of(rank), "sum", dist.group.WORLD).wait(), total)
        same(functional.all_gather_tensor(of(rank).contiguous(), 0, dist.group.WORLD).wait(), torch.cat(everyone))
        same(
            functional.reduce_scatter_tensor(of(rank).contiguous(), "sum", 0, dist.group.WORLD).wait(),
            total.chunk(3)[rank],
        )

        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(tensor := of(rank), group=pair)
            same(tensor, of(0) + of(2))
        dist.barrier()

    ranks.run(body, THREE)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_calls_return_at_once_and_end_in_place_with_no_further_call():
    def body(rank):
        tensor, message = torch.full((1 << 20,), 1.0), torch.zeros(1)
        if rank == 0:
            receive = dist.irecv(message, 1, tag=5)  # which must hold up no collective
            work = dist.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
            Path("started").touch()
            wait_until(lambda: bool((tensor == 2).all()))
            assert work.get_future().wait()[0].data_ptr() == tensor.data_ptr()
            assert not receive.is_completed()
            dist.barrier()
            assert receive.get_future().wait()[0].item() == 7
        else:
            wait_until(Path("started").exists)
            dist.all_reduce(tensor)
            dist.barrier()
            dist.isend(dropped := torch.tensor([7.0]), 0, tag=5)
            dropped = weakref.ref(dropped)
            wait_until(lambda: gc.collect(0) >= 0 and dropped() is None)

    ranks.run(body)


def test_a_refused_call_leaves_the_group_usable():
    def body(rank):
        ones, other = torch.ones(4), 1 - rank
        for message, call in {
            "no SUM of torch.int16": lambda: dist.all_reduce(ones.to(torch.int16)),
            "(?i)float": lambda: dist.all_reduce(ones, ReduceOp.BXOR),
            "must be dense": lambda: dist.broadcast(ones.to_sparse(), 0),
            "can only be summed": lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX),
            "expected 8 elements": lambda: dist.all_gather_into_tensor(torch.ones(7), ones),
            "of torch.float32 on cpu, and got": lambda: dist.all_gather_into_tensor(torch.ones(8), ones.half()),
            "expected 6 elements": lambda: dist.reduce_scatter_tensor(torch.ones(3), ones),
            "3 tensors": lambda: dist.all_gather([ones] * 3, ones),
            "3 rows do not split": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "the tag is -1": lambda: dist.send(ones, other, tag=-1),
            "cuda:gloo would not be encrypted": lambda: dist.new_group(backend="cpu:hushring,cuda:gloo"),
        }.items():
            with pytest.raises(hushring.UsageError, match=message):
                call()
        dist.all_reduce(ones)
        same(ones, torch.full((4,), 2.0))

    ranks.run(body)


def test_failures_name_their_cause():
    def body(rank):
        with pytest.raises(hushring.Error, match="disagree on the count"):
            dist.all_reduce(torch.ones(4 + rank), group=dist.new_group())

        if rank == 0:
            dist.send(torch.ones(3), 1)
        else:
            with pytest.raises(hushring.UsageError, match="12 bytes arrived for a tensor of 16"):
                dist.recv(torch.ones(4), 0)

        first, second, short = dist.new_group(), dist.new_group(), timedelta(milliseconds=50)
        second.set_timeout(short)
        if rank == 0:
            with pytest.raises(hushring.Error, match="timed out"):
                dist.barrier(first, async_op=True).wait(short)
            with pytest.raises(RuntimeError, match="timed out"):
                dist.barrier(second, async_op=True).get_future().wait()
        dist.barrier()

    ranks.run(body)


def test_a_wrong_key_is_named():
    def body(rank):
        if rank == 1:
            os.environ.pop("HUSHRING_KEY_FILE")
            os.environ["HUSHRING_KEY"] = "MDEyMzQ1Njc4OWFiY2RlZmdoaWprbG1ub3BxcnN0dXY="
        with pytest.raises(hushring.UsageError, match="disagree on the key"):
            dist.init_process_group("hushring", f"file://{Path.cwd()}/store", rank=rank, world_size=2)

    ranks.run(body, backend=None)


def test_a_callback_may_wait_for_a_collective_of_its_own():
    def body(rank):
        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        if rank:
            time.sleep(0.2)  # so that rank 0's callback runs on the completion thread
        total = dist.all_reduce(torch.ones(4), async_op=True).get_future().then(again).wait()
        same(total, torch.full((4,), 9.0))

    ranks.run(body, THREE)


def test_a_store_that_was_made_before_enable_stays_usable_and_is_named(capfd, port):
    def main(rank):
        holder = {"store": dist.PrefixStore("job", dist.TCPStore("localhost", port, 2, rank == 0))}
        dist.init_process_group("gloo", store=holder["store"], rank=rank, world_size=2)
        hushring.enable()
        hushring.enable()
        assert f"127.0.0.1:{port}" in os.environ["HUSHRING_OPEN_STORES"].split(",")
        dist.TCPStore("localhost", port).set("later", "a new connection")
        dist.barrier(dist.new_group(backend="gloo"))
        dist.barrier()

    ranks.fork(main, 2)
    warnings = capfd.readouterr().err
    assert warnings.count(f"the store at localhost:{port} was made before") == 2
    assert warnings.count("Gloo groups that exist already stay in clear") == 2


def test_later_gloo_groups_are_sealed_though_nccl_started_first(tmp_path):
    script = """
import hushring.torch, torch.distributed as dist
hushring._nccl.enable_for_nccl()
assert not start_nccl()
dist.init_process_group("cpu:hushring", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier(dist.new_group(backend="gloo"))
"""
    done = with_nccl(script, HUSHRING_STATS_FILE=str(tmp_path / "stats.json"), GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stdout + done.stderr
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert stats["guard"] == "on" and "libtorch_cpu.so" in stats["covered"]


def test_a_group_of_some_ranks_leaves_them_able_to_meet_the_others():
    def body(rank):
        dist.new_group([0, 1], backend="hushring")
        dist.barrier(dist.new_group(backend="gloo"))

    ranks.run(body, nodes=(0, 1, 2), backend="gloo")
