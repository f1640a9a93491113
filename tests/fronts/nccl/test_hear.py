"""Real NCCL with HUSHRING_ALLREDUCE=hear. The setting alone must turn CollNet on and make the tuner choose it."""

import json

from harness.nccl_job import run
from harness.waiting import PATIENCE

SIZE = 20_004
WORK = [f"{name}:{SIZE}" for name in ("floats", "bfloats", "ints")]


def three_nodes(folder, nodes, **variables):
    """Gives each rank's counters."""
    nodes = [node | {"HUSHRING_ALLREDUCE": "hear"} | variables for node in nodes]
    ranks = run(folder, nodes, ["create", *WORK, "destroy"])
    for rank, node in zip(ranks, nodes, strict=True):
        stats = rank.stats()
        assert not rank.lines("NCCL WARN") and stats["engine"] == node["HUSHRING_ENGINE"]
        assert stats["collnet_allreduces"] == len(WORK) and stats["masked_bytes"] >= len(WORK) * SIZE
        assert stats["mask_fallbacks"] == stats["sealed_bytes_device"] == 0
    return [rank.stats() for rank in ranks]


def test_masked_with_the_ranks_reducing(tmp_path, device, host):
    three_nodes(tmp_path, [device, device, host])


def test_masked_through_an_aggregator(tmp_path, device, aggregator):
    server = aggregator(HUSHRING_STATS_FILE=tmp_path / "aggregator")
    ranks = three_nodes(tmp_path, [device] * 3, **server.clients)
    server.terminate()
    server.wait(PATIENCE)
    received = json.loads((tmp_path / "aggregator").read_text())["wire_bytes_received"]
    assert received > sum(stats["masked_bytes"] for stats in ranks)
