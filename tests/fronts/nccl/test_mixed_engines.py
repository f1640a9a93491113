"""Ranks on different engines, between nodes and within one. nccl_rank checks every byte of every result."""

from harness.nccl_job import BY_HAND, COLLECTIVES, FROM_2_28, GROUPS, run
from harness.paths import HUSHRING

SIZE = 70_004
# From NCCL 2.29, broadcasts of these sizes have another schedule in a group.
EVERYTHING = [*(f"{name}:{SIZE}" for name in COLLECTIVES + GROUPS + FROM_2_28), "broadcasts:400000", "medley:1001"]
COLLNET = (HUSHRING, "run", "--collnet", "--")
# As with a NIC on the GPU's PCIe switch, where NCCL uses device pointers unasked.
NEAR_NIC = {"NCCL_NET_GDR_LEVEL": "SYS"}
FALLS_BACK = "falling back to the host engine"


def opened_by(rank):
    return {engine for engine in ("device", "host") if rank.stats()[f"opened_bytes_{engine}"]}


def test_between_nodes_with_the_plugin_alone(tmp_path, keyed):
    nodes = [BY_HAND | keyed, BY_HAND | keyed | {"NCCL_NET_GDR_READ": "0"}]
    chosen, fallen = run(tmp_path, nodes, ["create", *EVERYTHING, "destroy"], launcher=())
    assert opened_by(chosen) == {"device"} and not chosen.lines("NCCL WARN")
    assert opened_by(fallen) == {"host"} and len(fallen.lines("NCCL WARN", FALLS_BACK, "NCCL_NET_GDR_READ")) == 1


def test_within_a_node(tmp_path, device):
    """NCCL goes by the first rank of a node, which here has the device engine."""
    registered = ["register", *(f"{name}:{SIZE}" for name in ("allreduce", "alltoallv"))]
    children = ["split:0101", "medley:1001", "destroy", "share:0000", "medley:1001", "destroy"]
    steps = ["create", *EVERYTHING, *registered, *children, "destroy"]
    overrides = {1: {"HUSHRING_ENGINE": "host"}}
    ranks = run(tmp_path, [device | NEAR_NIC] * 2, steps, gpus=2, switches=["--nvlink"], overrides=overrides)
    assert [opened_by(rank) for rank in ranks] == [{"host"}, {"host"}, {"device"}, {"device"}]
    assert [len(rank.lines("NCCL WARN", FALLS_BACK, "another rank of this node")) for rank in ranks] == [1, 0, 0, 0]


def test_within_a_node_through_collnet(tmp_path, device):
    work = ["create", "allreduce:4", f"floats:{SIZE}", "destroy"]
    steps = [step for name in ("direct", "chain") for step in (f"set:NCCL_ALGO=allreduce:collnet{name}", *work)]
    options = {"gpus": 2, "switches": ["--nvlink"], "overrides": {1: {"HUSHRING_ENGINE": "host"}}}
    ranks = run(tmp_path, [device | NEAR_NIC] * 2, steps, launcher=COLLNET, **options)
    assert all(rank.stats()["collnet_allreduces"] for rank in ranks)
    assert [opened_by(rank) for rank in ranks] == [{"host"}, {"host"}, {"device"}, {"device"}]


def test_registered_buffers_through_collnet(tmp_path, device, host):
    steps = ["set:NCCL_ALGO=allreduce:collnetchain", "create", "register", "allreduce:300004", "allreduce:8", "destroy"]
    ranks = run(tmp_path, [device, host], steps, launcher=COLLNET)
    assert [opened_by(rank) for rank in ranks] == [{"device"}, {"host"}]
    assert ranks[0].stats()["collnet_allreduces"] == ranks[1].stats()["collnet_allreduces"] > 0


def test_within_a_process(tmp_path, keyed):
    """The first node's second GPU is too small for the device engine, which its first GPU has already got."""
    node = keyed | NEAR_NIC | {"ON_GPU": "softgpu"}
    steps = ["alone", "create", f"medley:{SIZE}", f"alltoallv:{SIZE}", "destroy"]
    mixed, uniform = run(tmp_path, [node | {"SOFTGPU_SHARED_KIB": "99,98"}, node], steps, gpus=2, threads=True)
    assert mixed.stats()["engine"] == "device" and opened_by(mixed) == {"host"} and opened_by(uniform) == {"device"}
    assert len(mixed.lines("NCCL WARN", FALLS_BACK, "GPU 1 gives a block 98 KiB")) == 1
