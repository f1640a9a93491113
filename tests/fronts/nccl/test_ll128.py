"""LL128 never crosses host memory, and is kept wherever else it is chosen."""

import re
from pathlib import Path

from harness.nccl_job import NCCL_ERROR, launch, run

REFUSAL = "LL128 in host memory"
GRACE = {"NCCL_TOPO_FILE": str(Path(__file__).with_name("grace.xml")), "ON_GPU": "softgpu"}


def enabled(rank):
    """NCCL's table has a latency and a bandwidth for LL, LL128 and Simple under each algorithm; 0 is off."""
    bandwidths = [float(n) for line in rank.lines("AllReduce |") for n in re.findall(r"/ *([\d.]+) \|", line)]
    return [protocol for index, protocol in enumerate(["LL", "LL128", "Simple"]) if any(bandwidths[index::3])]


def test_ll128_stays_off_in_host_memory(tmp_path, device, host):
    steps = ["create", *(f"allreduce:{4 << shift}" for shift in range(0, 17, 2)), "destroy"]
    first = run(tmp_path, [device, host], steps)[0]
    assert enabled(first) == ["LL", "Simple"]
    assert set(re.findall(r"Bytes -> Algo \w+ proto (\w+)", first.log)) == {"LL", "SIMPLE"}


def test_ll128_is_off_on_grace_where_nccl_would_have_it_on(tmp_path, host):
    steps = ["create", "allreduce:70000", "destroy"]
    for folder in ("stock", "ours"):
        (tmp_path / folder).mkdir()
    sockets = GRACE | {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
    assert "LL128" in enabled(run(tmp_path / "stock", [sockets] * 2, ["create", "destroy"], launcher=())[0])
    assert enabled(run(tmp_path / "ours", [host | GRACE] * 2, steps)[0]) == ["LL", "Simple"]


def test_a_forced_ll128_is_refused_only_when_it_comes_to_host_memory(tmp_path, device, host):
    (tmp_path / "nccl.conf").write_text("NCCL_PROTO=LL,Simple;allgather:LL128\n")
    forced = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    steps = ["create", "allreduce:8", "allreduce:300000", "sendrecv:1001", "allgather:70000"]
    for rank in launch(tmp_path, [device | forced, host | forced], steps):
        assert rank.lines("passed sendrecv") and rank.lines("FAILED allgather") and rank.status == NCCL_ERROR
        assert rank.lines("NCCL WARN", REFUSAL, "NCCL_PROTO")


def test_a_forced_ll128_stays_within_a_node(tmp_path, host):
    steps = ["create", "allreduce:70000", "destroy"]
    first = run(tmp_path, [host | {"NCCL_PROTO": "LL128"}], steps, gpus=2, switches=["--nvlink"])[0]
    assert first.lines("proto LL128") and not first.lines("NCCL WARN")
