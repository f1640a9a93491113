"""Runs a function as the ranks of a job. They are forked, since importing PyTorch takes longer than any test."""

import json
import multiprocessing
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch._dynamo  # DDP and the optimisers would import it in every rank
import torch.distributed as dist

import hushring.torch  # noqa: F401

TIME_LIMIT = 200  # seconds, after which a job has hung
THREE = (0, 0, 1)  # nodes, so both shared memory and sealed connections


def values(seed, *shape, dtype=torch.float32):
    """Small integers, whose sums and products are exact in every type."""
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def fork(main, count):
    processes = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(count)]
    deadline = time.monotonic() + TIME_LIMIT
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.terminate()  # which torchrun passes on
    assert statuses == [0] * count


def run(body, nodes=(0, 1), backend="hushring", timeout=60, **settings):
    """Calls body(rank) in a process group, with a rank on each of `nodes`. Returns the results and the counters."""
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()

    def main(rank):
        own = settings | {"hostid": f"node{nodes[rank]}", "stats_file": str(folder / f"stats{rank}")}
        os.environ.update({f"HUSHRING_{name.upper()}": value for name, value in own.items()})
        torch.set_num_threads(1)
        if backend:
            dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=timeout), len(nodes), rank)
        (folder / f"result{rank}").write_text(json.dumps(body(rank)))
        if dist.is_initialized():
            dist.destroy_process_group()

    fork(main, len(nodes))

    def read(name):
        paths = (folder / f"{name}{rank}" for rank in range(len(nodes)))
        return [json.loads(path.read_text()) if path.exists() else None for path in paths]

    return read("result"), read("stats")
