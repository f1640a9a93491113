"""The backend among parties, each of which has a key of its own."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist

import hushring
from harness.keys import keygen
from harness.paths import HUSHRING
from harness.processes import free_port

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def write_parties(count, with_addresses=()):
    parties = []
    for number in range(count):
        public = subprocess.check_output([HUSHRING, "pubkey", keygen(Path(f"{number}.key"))], text=True)
        address = {"address": f"127.0.0.1:{free_port()}"} if number in with_addresses else {}
        parties.append({"public_key": public.strip()} | address)
    Path("our parties.json").write_text(
        json.dumps({"version": 1, "address": f"127.0.0.1:{free_port()}", "parties": parties})
    )


def join(rank, size, url="hushring://our parties.json", key=None):
    os.environ["HUSHRING_KEY_FILE"] = f"{rank if key is None else key}.key"
    dist.init_process_group("hushring", url, rank=rank, world_size=size)


def test_parties_and_their_subgroups_seal_everything():
    def body(rank):
        join(
            rank, 4, "hushring://" + str(Path("our parties.json").resolve()) if rank else "hushring://our parties.json"
        )
        for members in ([0, 1, 2, 3], [0, 3], [1, 2], [1, 3], [2]):
            group = dist.new_group(members)
            if rank in members:
                dist.all_reduce(share := torch.full((1000,), 1 << rank), op=dist.ReduceOp.BXOR, group=group)
                assert share.tolist() == [sum(1 << member for member in members)] * 1000
        with pytest.raises(RuntimeError, match="parties share no store"):
            dist.new_group(backend="gloo")
        if rank >= 2:
            with pytest.raises(hushring.UsageError, match='party 2, which needs an "address"'):
                dist.new_group([2, 3], use_local_synchronization=True)
        dist.barrier()

    write_parties(4, with_addresses=[1])
    _, counters = ranks.run(body, nodes=(0, 0, 0, 0), backend=None)
    assert all(each["shared_memory_bytes"] == 0 and each["sealed_bytes_host"] >= 8000 for each in counters)


def test_mistakes_are_named():
    def body(rank):
        for message, arguments in {
            "not the one listed for rank 0": {"key": 1},
            "lists parties 0 to 1, and this is party 0 of 3": {"size": 3},
            "absent.json": {"url": "hushring://absent.json"},
            "must be hushring://PARTY_FILE": {"url": "hushring://our parties.json?key=0.key"},
            "needs its rank and the world_size": {"size": -1},
        }.items():
            with pytest.raises(hushring.UsageError, match=message):
                join(**{"rank": 0, "size": 2} | arguments)

    write_parties(2)
    ranks.run(body, nodes=(0,), backend=None)
