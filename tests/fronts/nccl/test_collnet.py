"""Real NCCL through the CollNet plugin and its tuner."""

import json
import re

from harness.nccl_job import run
from harness.paths import HUSHRING

MIB = 1 << 20
SIZES = [4, 70_004, 600_000]
OTHERS = [f"{name}:1001" for name in ("reduce", "reducescatter", "allgather", "broadcast", "sendrecv", "alltoall")]
NVSWITCH = {"gpus": 2, "switches": ["--nvlink"]}


def collnet(folder, nodes, steps, **options):
    return run(folder, nodes, steps, launcher=(HUSHRING, "run", "--collnet", "--"), **options)


def forced(algorithm, *steps):
    return [f"set:NCCL_ALGO=allreduce:{algorithm}", "create", *steps, "destroy", f"mark:{algorithm}"]


def allreduces(sizes):
    return [f"allreduce:{size}" for size in sizes]


def choices(log):
    return re.findall(r"AllReduce: \d+ Bytes -> Algo (\w+) proto", log)


def check_leaders(ranks, mark, engines):
    """Gives what each rank sealed. An engine of None stands for a rank that must not have led."""
    phases = [rank.phase(mark) for rank in ranks]
    assert set(choices(phases[0][0])) == {mark.upper().replace("COLLNET", "COLLNET_")}
    for (log, counters), engine in zip(phases, engines, strict=True):
        assert "NCCL WARN" not in log and (counters["collnet_allreduces"] > 0) == bool(engine)
        for name in ("device", "host"):
            assert (counters[f"sealed_bytes_{name}"] > 0) == (counters[f"opened_bytes_{name}"] > 0) == (name == engine)
    return [counters["sealed_bytes_device"] + counters["sealed_bytes_host"] for _, counters in phases]


def three_nodes(folder, nodes):
    ranks = collnet(folder, nodes, forced("collnetchain", *allreduces(SIZES), "floats:70004"))
    check_leaders(ranks, "collnetchain", [node["HUSHRING_ENGINE"] for node in nodes])


def test_three_nodes_on_the_host(tmp_path, host):
    three_nodes(tmp_path, [host] * 3)


def test_three_nodes_on_devices(tmp_path, device):
    three_nodes(tmp_path, [device] * 3)


def two_nodes_of_two(folder, node):
    work = [*allreduces([*SIZES, 2 * MIB]), "floats:70004"]
    ranks = collnet(folder, [node] * 2, [*forced("collnetdirect", *work), *forced("collnetchain", *work)], **NVSWITCH)
    engine, payload = node["HUSHRING_ENGINE"], sum(SIZES) + 2 * MIB + 70_004
    direct = check_leaders(ranks, "collnetdirect", [engine] * 4)
    chain = check_leaders(ranks, "collnetchain", [engine, None] * 2)
    for first, second in (direct[:2], direct[2:]):
        assert 0.45 < first / (first + second) < 0.55 and first + second >= payload
    assert payload <= min(chain[::2]) and max(direct) < 0.65 * max(chain)


def test_two_nodes_of_two_on_the_host(tmp_path, host):
    two_nodes_of_two(tmp_path, host)


def test_two_nodes_of_two_on_devices(tmp_path, device):
    two_nodes_of_two(tmp_path, device)


def test_a_chain_without_nvlink_and_with_both_engines(tmp_path, device, host):
    ranks = collnet(tmp_path, [device, host], forced("collnetchain", *allreduces(SIZES)), gpus=2)
    check_leaders(ranks, "collnetchain", ["device", None, "host", None])


def test_registered_buffers_and_a_shared_split(tmp_path, device):
    steps = ["register", "allreduce:300004", "share:00", "allreduce:1000", "destroy", "allreduce:8"]
    ranks = collnet(tmp_path, [device | {"NCCL_COMM_SPLIT_SHARE_RESOURCES": "1"}] * 2, forced("collnetchain", *steps))
    assert not any(rank.lines("COLLNET register userbuff") for rank in ranks)
    # All three go through NCCL's own buffer, which pads them.
    assert check_leaders(ranks, "collnetchain", ["device"] * 2) == [(320 + 32 + 32) << 10] * 2


def test_the_tuner_chooses_alike_and_breaks_nothing(tmp_path, host):
    (tmp_path / "odd.json").write_text(json.dumps({"version": 1, "link": {"latency_us": 9000, "gb_per_s": 0.01}}))
    nodes = [host, host | {"HUSHRING_PROFILE": str(tmp_path / "odd.json")}]
    small = ["create", "allreduce:8", *OTHERS, f"fp8:{2 * MIB}", "destroy", "mark:small"]
    ranks = collnet(tmp_path, nodes, [*small, "create", f"allreduce:{2 * MIB}", "destroy", "mark:large"], **NVSWITCH)
    log, _ = ranks[0].phase("small")
    assert len(choices(log)) == 2 and set(choices(log)) <= {"RING", "TREE"}
    assert choices(ranks[0].phase("large")[0]) == ["COLLNET_DIRECT"]
    for rank in ranks:
        assert rank.lines("TUNER/Plugin", "hushring") and not rank.lines("NCCL WARN")
        assert rank.stats("small")["collnet_allreduces"] == 0 < rank.stats("large")["collnet_allreduces"]


def test_the_tuner_declines_what_nccl_would_take(tmp_path, host):
    steps = ["set:NCCL_PROTO=Simple", "create", "allreduce:8", "destroy"]
    for tuner, expected in (("libnccl-net-hushring.so", 0), ("none", 1)):
        (tmp_path / tuner).mkdir()
        ranks = collnet(tmp_path / tuner, [host] * 2, [f"set:NCCL_TUNER_PLUGIN={tuner}", *steps])
        assert [rank.stats()["collnet_allreduces"] for rank in ranks] == [expected] * 2


def test_one_leader_that_cannot_join_turns_it_off_everywhere(tmp_path, host):
    steps = ["create", f"allreduce:{2 * MIB}", "destroy"]
    ranks = collnet(tmp_path, [host] * 2, steps, overrides={3: {"HUSHRING_ALGO": "ring"}}, **NVSWITCH)
    assert [bool(rank.lines("NCCL WARN", "CollNet is off", "HUSHRING_ALGO")) for rank in ranks] == [False, True] * 2
    assert not any(rank.stats()["collnet_allreduces"] for rank in ranks)
    assert sum(rank.stats()["sealed_bytes_host"] for rank in ranks) >= 2 * 2 * MIB
