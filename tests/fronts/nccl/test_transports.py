"""Real NCCL over verbs, UCX and an inner plugin. The other files run it over TCP."""

import json

from test_collectives import Phase, each, run_phases
from test_collnet import allreduces, check_leaders, collnet, forced

from harness import transports
from harness.nccl_job import run

STRICT = transports.strict_plugin()
UCX = {"HUSHRING_TRANSPORT": transports.UCX} | transports.UCX_LOOPBACK
RULES = {"STRICT_PLUGIN_RULES": "clean_closes whole_pages one_caller two_threads"}
INNER = {"HUSHRING_TRANSPORT": f"plugin:{STRICT}"} | RULES
PHASES = [
    Phase("Ring", "Simple", each(["allreduce", "sendrecv"], [1, 70_003])),
    Phase("Ring", "LL", each(["allreduce"], [1001])),
]


def verbs_pair(folder, device, host):
    staging = transports.gpu_direct() | {"MOCK_VERBS_STATS": folder / "nic"}
    return [device | transports.verbs() | staging, host | transports.verbs()]


def check_registered(folder):
    """Each NIC that was used registered one pool of the GPU's, which holds only what crossed the wire."""
    nic = json.loads((folder / "nic").read_text())
    assert nic["dmabuf"] + nic["peermem"] in (1, 2) and nic["only_carried"]


def test_over_verbs(tmp_path, device, host):
    ranks = run_phases(tmp_path, verbs_pair(tmp_path, device, host), PHASES)
    check_registered(tmp_path)
    assert [rank.stats()["transport"] for rank in ranks] == ["verbs", "verbs"]
    # Two operations, each way, less the tails of up to 4 KiB that NCCL sends on their own.
    assert [rank.stats()["staged_bytes_device"] for rank in ranks] == [4 * 65_536, 0]


def test_collnet_over_verbs(tmp_path, device, host):
    ranks = collnet(tmp_path, verbs_pair(tmp_path, device, host), forced("collnetchain", *allreduces([4, 70_004])))
    check_registered(tmp_path)
    check_leaders(ranks, "collnetchain", ["device", "host"])
    assert ranks[0].stats()["staged_bytes_device"] > 0


def test_over_ucx(tmp_path, device, host):
    transports.require("ucx")
    ranks = run_phases(tmp_path, [device | UCX, host | UCX], PHASES)
    assert [rank.stats()["transport"] for rank in ranks] == ["ucx", "ucx"]


def test_over_an_inner_plugin(tmp_path, device, host):
    for rank in run_phases(tmp_path, [device | INNER | transports.gpu_direct(), host | INNER], PHASES):
        assert (rank.stats()["staged_bytes_device"] > 0) == (rank.stats()["engine"] == "device")
        assert rank.stats()["transport"] == "plugin"
        assert rank.lines("via NET/hushring/0") and rank.lines("via NET/hushring/1")  # channels on both of its NICs


def test_collnet_over_ucx(tmp_path, host):
    transports.require("ucx")
    ranks = collnet(tmp_path, [host | UCX] * 2, forced("collnetchain", *allreduces([4, 70_004])))
    check_leaders(ranks, "collnetchain", ["host", "host"])


def test_nccl_itself_keeps_the_strict_plugins_rules(tmp_path):
    bare = {"NCCL_NET_PLUGIN": str(STRICT), "NCCL_NET": "strict", "NCCL_IB_DISABLE": None}
    bare |= {
        "NCCL_IB_HCA": "=none",
        "NCCL_PROTO": "Simple",
        "STRICT_PLUGIN_RULES": "clean_closes one_caller two_threads",
    }
    for rank in run(tmp_path, [bare, bare], ["create", "allreduce:70004", "sendrecv:0", "destroy"], launcher=()):
        assert rank.lines("Using network strict")
