"""What programs expect of Gloo beyond dense collectives. Where Gloo can, it runs the same body as the reference."""

import random
import time
from datetime import timedelta
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import THREE, same, values

import hushring

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
BOTH = pytest.mark.parametrize("backend", ["hushring", "gloo"])


@BOTH
def test_any_tag_and_any_source(backend):
    def body(rank):
        tags = [0, 62, 63, 64, 1000, 2**31 - 1]
        sizes = dict(zip(tags, [3, 2, 2_000_000, 1, 70_000, 5], strict=True))
        if rank:
            works = [dist.isend(values(tag + rank, sizes[tag]), 0, tag=tag) for tag in tags]
            for work in works:
                work.wait()
        for tag in random.Random(1).sample(tags, len(tags)) if rank == 0 else ():
            senders = []
            for source in (None, None) if tag % 2 else (2, None):
                senders.append(dist.recv(tensor := torch.empty(sizes[tag]), source, tag=tag))
                same(tensor, values(tag + senders[-1], sizes[tag]))
            assert sorted(senders) == [1, 2]

        pair = dist.new_group([1, 2])
        if rank == 1:
            assert dist.recv(torch.empty(1), group=pair) == 2
        elif rank == 2:
            dist.send(torch.ones(1), 1, pair)
        dist.barrier()

    ranks.run(body, THREE, backend)


def test_a_server_outlives_the_workers_that_have_finished():
    def body(rank):
        if rank == 0:
            return [dist.recv(torch.empty(1)) for _ in range(2)]
        time.sleep(1.5 * (rank - 1))
        return dist.send(torch.ones(1), 0)

    assert sorted(ranks.run(body, (0, 1, 2))[0][0]) == [1, 2]


def test_sparse_sums_match_gloo():
    def sparse(seed, shape, sparse_dimensions, count, dtype):
        generator = torch.Generator().manual_seed(seed)
        indices = torch.stack([torch.randint(0, n, (count,), generator=generator) for n in shape[:sparse_dimensions]])
        entries = values(seed, count, *shape[sparse_dimensions:], dtype=dtype)
        return torch.sparse_coo_tensor(indices, entries, shape, check_invariants=True)

    def body(rank):
        gloo, choose, pending = dist.new_group(backend="gloo"), random.Random(3), []
        cases = [((9,), 1), ((50, 7), 1), ((6, 5, 4), 2), ((6, 5, 4), 3), ((100_000, 64), 1)] * 2
        for seed, (shape, dimensions) in enumerate(cases):
            counts = [choose.choice([0, 1, shape[0] // 3]) for _ in range(3)]
            dtype = choose.choice([torch.float32, torch.float64, torch.int64])
            ours, theirs = (sparse(3 * seed + rank, shape, dimensions, counts[rank], dtype) for _ in range(2))
            dist.all_reduce(theirs, group=gloo)
            pending.append((dist.all_reduce(ours, async_op=True), ours, theirs))
            dist.all_reduce(dense := torch.ones(2))
            assert dense.tolist() == [3, 3]
        for work, ours, theirs in random.Random(rank).sample(pending, len(pending)):
            work.wait()
            assert ours.is_coalesced()
            same(ours, theirs.coalesce())

        with pytest.raises(hushring.Error, match=r"sparse tensor is not torch.float32 of shape \[\d\]|aborted"):
            dist.all_reduce(torch.ones(4 + (rank == 1)).to_sparse(), group=dist.new_group())
        dist.barrier()

    ranks.run(body, THREE)


@BOTH
def test_monitored_barrier_names_who_is_missing(backend):
    def body(rank):
        first, second = dist.new_group(), dist.new_group()
        dist.monitored_barrier()
        dist.monitored_barrier(first, timedelta(seconds=60), wait_all_ranks=True)
        short = timedelta(milliseconds=300)
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"(?i)ranks 1, 2 (failed|did not)"):
                dist.monitored_barrier(first, short, wait_all_ranks=True)
        dist.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"(?i)rank 2 (failed|did not)"):
                dist.monitored_barrier(second, 4 * short)
        elif rank == 1 and backend == "hushring":
            with pytest.raises(hushring.PeerError, match="see rank 0"):
                dist.monitored_barrier(second, short)
        elif rank == 1:
            with pytest.raises(RuntimeError, match="rank 0"):
                dist.monitored_barrier(second, short)
        dist.barrier()

    ranks.run(body, THREE, backend)


def test_the_profiler_shows_each_call_until_it_ends():
    def body(rank):
        tensor, late = torch.ones(5, 7), torch.ones(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            if rank == 0:
                work = dist.all_reduce(tensor, async_op=True)
                dist.send(late, 1)
                work.wait()
                outliving = dist.irecv(late, 1)
            else:
                dist.recv(late, 0)
                time.sleep(0.2)
                dist.all_reduce(tensor)
            dist.broadcast(tensor, 0)
        dist.barrier()
        (outliving if rank == 0 else dist.isend(late, 0)).wait()

        events = {event.name: event for event in profile.events() if event.name.startswith("hushring:")}
        assert events.keys() >= {f"hushring:{name}" for name in ("all_reduce", "broadcast", "recv" if rank else "send")}
        assert events["hushring:all_reduce"].input_shapes == [[5, 7]]
        assert "hushring:barrier" not in events
        return events["hushring:all_reduce"].time_range.elapsed_us()

    assert ranks.run(body)[0][0] >= 200_000, "rank 0's must span the wait for rank 1"


@pytest.mark.skipif(torch.__version__ < "2.16", reason="earlier releases split only groups that are bound to a GPU")
def test_split_group():
    def body(rank):
        group = dist.split_group(split_ranks=[[2, 0]], group_desc="ends")
        if rank != 1:
            assert (group.rank(), group.group_desc, dist.get_process_group_ranks(group)) == (rank == 0, "ends", [2, 0])
            dist.all_reduce(total := torch.tensor([rank + 1]), group=group)
            assert total.item() == 4
        dist.barrier()

    ranks.run(body, THREE)


def test_a_late_rank_has_the_groups_timeout_and_not_the_librarys(monkeypatch):
    def body(rank):
        time.sleep(3 * rank)
        dist.init_process_group("hushring", "file://" + str(store), rank=rank, world_size=2)
        if rank == 0:
            with pytest.raises(hushring.PeerError, match="rank 1 of 2 did not join within 100 ms"):
                dist.new_group(timeout=timedelta(milliseconds=100))

    store = Path("store").resolve()
    monkeypatch.setenv("HUSHRING_TIMEOUT", "1")
    ranks.run(body, backend=None)
