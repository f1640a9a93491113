"""Many ranks, and many connections under the usual limit on descriptors."""

from pathlib import Path

import numpy as np
import pytest

from harness.abi import SYSTEM_ERROR
from harness.drivers.base import Failed
from harness.environment import SOAK
from harness.namespaces import Cluster, require_namespaces
from harness.node import join_all, together
from harness.processes import descriptors, limit_descriptors

ALGORITHMS = ["auto", "rd", "rs", "ring", "sl-rd", "sl-rs", "sl-a", "ml-rd", "ml-rs", "ml-ring", "bruck"]
CONNECTIONS, LIMIT, ADVICE = 400, 1024, "ulimit -n"


def bytes_sent_by(rank):
    table = Path(f"/proc/{rank.process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in table if line.split()[0] == "nic:")


@pytest.mark.parametrize("mode", ["gcm", "hear"] if SOAK else ["gcm"])
def test_an_allreduce_between_namespaces(rank, tmp_path, mode):
    require_namespaces()
    machines, each = (16, 4) if SOAK else (3, 2)
    variables = {
        "NCCL_SOCKET_IFNAME": "=nic",
        "HUSHRING_ALLREDUCE": mode,
        "HUSHRING_POOL_BYTES": "32M",
        "HUSHRING_TIMEOUT": 300,
    }
    with Cluster(tmp_path, machines, "nic 192.0.2.{n}/24 lan") as cluster:
        ranks = [rank(within=cluster.within(number), **variables) for number in range(machines) for _ in range(each)]
        for one in ranks:
            one.heap()
            limit_descriptors(one.process, LIMIT)
        hosts = [str(i // each) for i in range(len(ranks))]
        assert together(ranks, "join", lambda i: ("192.0.2.1:29400", i, hosts)) == [machines] * len(ranks)

        counts = (1, 100_003)
        for count in counts:
            inputs = np.random.default_rng(count).integers(0, 1 << 32, (len(ranks), count), "u4")
            expected = inputs.sum(axis=0, dtype="u4").tobytes()
            for algorithm in ALGORITHMS:
                sums = together(ranks, "allreduce", lambda i, rows=inputs, by=algorithm: (rows[i].tobytes(), by))
                assert [i for i, total in enumerate(sums) if total != expected] == [], algorithm
        assert min(map(bytes_sent_by, ranks)) > 4 * sum(counts) * len(ALGORITHMS)
        most = max(descriptors(one.process) for one in ranks)
        together(ranks, "leave")
        assert (ranks[0].stats()["masked_bytes"] > 0) == (mode == "hear")
        print(f"{len(ranks)} ranks in {machines} namespaces, {mode}:", end=" ")
        print(f"{len(counts) * len(ALGORITHMS)} allreduces, {most} descriptors at most")


def plugin_pair(node, sockets, limited):
    ends = {end: node(HUSHRING_SOCKETS=sockets, HUSHRING_POOL_BYTES="64M") for end in ("sender", "receiver")}
    for end in limited:
        limit_descriptors(ends[end].process, LIMIT)
    handles, listeners = zip(*ends["receiver"].listen_many(CONNECTIONS), strict=True)
    calls = {
        "sender": ends["sender"].begin("connect_many", handles),
        "receiver": ends["receiver"].begin("accept_many", listeners),
    }
    return ends, calls


def test_400_connections_of_the_plugin_fit(node):
    ends, calls = plugin_pair(node, 1, ["sender", "receiver"])
    comms = [call.result() for call in calls.values()]
    together(ends.values(), "stream", lambda i: (i == 0, comms[i], [1000]))
    print(f"{CONNECTIONS} connections take {[descriptors(end.process) for end in ends.values()]} descriptors")


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_400_wide_connections_of_the_plugin_fail_with_advice(node, end):
    ends, calls = plugin_pair(node, 2, [end])
    with ends[end].fails(SYSTEM_ERROR, ADVICE):
        calls[end].result()


def star(rank, sockets):
    """Rank 0 has 400 connections with four others. Gives the ranks and their calls."""
    ranks = [rank(HUSHRING_SOCKETS=sockets, HUSHRING_POOL_BYTES="64M") for _ in range(5)]
    join_all(ranks)
    limit_descriptors(ranks[0].process, LIMIT)
    lanes = range(CONNECTIONS // 2 // 4)
    return ranks, [one.begin("trade", i, [0] if i else [1, 2, 3, 4], lanes) for i, one in enumerate(ranks)]


def test_400_connections_of_the_c_api_fit(rank):
    ranks, calls = star(rank, 1)
    for call in calls:
        call.result()
    assert descriptors(ranks[0].process) > 2 * CONNECTIONS


def test_400_wide_connections_of_the_c_api_fail_with_advice(rank):
    ranks, calls = star(rank, 2)
    for one, call in zip(ranks, calls, strict=True):
        with pytest.raises(Failed, match=ADVICE):
            call.result()
            one.allreduce(bytes(4))  # for a rank whose own messages all passed
