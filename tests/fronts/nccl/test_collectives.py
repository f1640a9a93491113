"""Real NCCL through the plugin. nccl_rank checks every byte of every result, and the counters show who sealed what."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness.nccl_job import run
from harness.processes import has_ipv6_loopback

MIB = 1 << 20
SUMS = ["allreduce", "reduce", "reducescatter"]
COLLECTIVES = [*SUMS, "allgather", "broadcast"]
OPERATIONS = [*COLLECTIVES, "sendrecv", "alltoall"]
SIZES = [0, 1, 1001, 70_003]  # the last spans several segments, and several of LL's slots


def each(operations, sizes):
    return [(operation, size) for operation in operations for size in sizes]


@dataclass
class Phase:
    """Operations on a communicator of their own, as NCCL reads its algorithm and protocol when it creates one."""

    algorithm: str
    protocol: str
    calls: list
    before: list = field(default_factory=list)

    @property
    def name(self):
        return "-".join([self.algorithm, self.protocol, *self.before])

    def steps(self):
        choice = [f"set:NCCL_ALGO={self.algorithm}", f"set:NCCL_PROTO={self.protocol}"]
        calls = [f"{operation}:{size}" for operation, size in self.calls]
        return [*choice, "create", *self.before, *calls, "destroy", f"mark:{self.name}"]

    def payload(self, nodes):
        """The bytes that must cross between so many nodes of one rank each."""
        blocks = {"allreduce": 2 * (nodes - 1), "reduce": nodes - 1, "broadcast": nodes - 1, "sendrecv": nodes}
        return sum(
            blocks.get(operation, nodes * (nodes - 1)) * (size + -size % 4 if operation in SUMS else size)
            for operation, size in self.calls
        )


RING_SIMPLE = Phase("Ring", "Simple", each(OPERATIONS, SIZES))
EVERYTHING = [
    RING_SIMPLE,
    Phase("Ring", "LL", each(COLLECTIVES, SIZES)),  # between nodes, send and receive always use Simple
    Phase("Tree", "Simple", each(["allreduce"], SIZES)),
    Phase("Tree", "LL", each(["allreduce"], SIZES)),
]


def choices(log):
    return set(re.findall(r"Bytes -> Algo (\w+) proto (\w+)", log))


def total(counters, prefix):
    return sum(n for rank in counters for name, n in rank.items() if name.startswith(prefix))


def check_engine(counters, engine, protocol):
    idle = "host" if engine == "device" else "device"
    assert counters[f"opened_bytes_{engine}"] > 0 and counters[f"opened_bytes_{idle}"] == 0
    if protocol == "LL":  # NCCL keeps LL's send buffers in host memory, whatever the network can do
        engine, idle = "host", "device"
    assert counters[f"sealed_bytes_{engine}"] > 0 and counters[f"sealed_bytes_{idle}"] == 0


def run_phases(folder, nodes, phases, gpus=1, **options):
    ranks = run(folder, nodes, [step for phase in phases for step in phase.steps()], gpus=gpus, **options)
    engines = [node["HUSHRING_ENGINE"] for node in nodes]
    assert [rank.stats()["engine"] for rank in ranks] == [engine for engine in engines for _ in range(gpus)]
    for phase in phases:
        logs, counters = zip(*(rank.phase(phase.name) for rank in ranks), strict=True)
        assert f"nNodes {len(nodes)} localRanks {gpus}" in logs[0]
        assert choices(logs[0]) == {(phase.algorithm.upper(), phase.protocol.upper())}
        for index, engine in enumerate(engines):
            node = counters[index * gpus : (index + 1) * gpus]
            check_engine({name: sum(rank[name] for rank in node) for name in node[0]}, engine, phase.protocol)
        sealed, payload = total(counters, "sealed_bytes"), phase.payload(len(nodes))
        assert sealed == total(counters, "opened_bytes") and total(counters, "auth_failures") == 0
        if phase.protocol == "Simple" and (gpus == 1 or phase.algorithm == "Tree"):
            assert sealed == payload
        else:
            assert sealed > payload  # by the flags of LL, or the further ranks of a ring
    return ranks


def test_two_nodes_host(tmp_path, host):
    run_phases(tmp_path, [host, host], EVERYTHING)


def test_two_nodes_device(tmp_path, device):
    run_phases(tmp_path, [device, device], EVERYTHING)


def test_two_nodes_one_of_each(tmp_path, device, host):
    run_phases(tmp_path, [device, host], EVERYTHING)


def test_three_nodes_host(tmp_path, host):
    run_phases(tmp_path, [host] * 3, EVERYTHING)


def test_three_nodes_mixed(tmp_path, device, host):
    run_phases(tmp_path, [device, device, host], EVERYTHING)


def test_two_nodes_of_two_gpus_host(tmp_path, host):
    run_phases(tmp_path, [host, host], EVERYTHING, gpus=2)


def test_two_nodes_of_two_gpus_device(tmp_path, device):
    run_phases(tmp_path, [device, device], EVERYTHING, gpus=2, switches=["--nvlink"])


def test_8_mib_host(tmp_path, host):
    large = [Phase("Ring", "Simple", each(OPERATIONS, [8 * MIB])), Phase("Tree", "LL", [("allreduce", MIB)])]
    run_phases(tmp_path, [host, host], large)


def test_8_mib_device(tmp_path, device):
    run_phases(tmp_path, [device, device], [Phase("Ring", "Simple", [("allreduce", 8 * MIB)])])


@pytest.mark.parametrize("cipher", ["aes256-gcm", "chacha20-poly1305"])
def test_the_other_ciphers_with_frequent_rekeys(tmp_path, device, host, cipher):
    settings = {"HUSHRING_CIPHER": cipher, "HUSHRING_REKEY_BYTES": "64K"}
    phase = Phase("Ring", "Simple", [("allreduce", MIB), ("sendrecv", 300_001)])
    for rank in run_phases(tmp_path, [device | settings, host | settings], [phase]):
        assert rank.lines("NCCL INFO", cipher) and not rank.lines("aes128-gcm")
        assert rank.stats()["rekeys"] >= MIB // (64 << 10)


def test_registered_buffers_reach_the_plugin(tmp_path, device):
    calls = each(["allreduce", "allgather", "broadcast", "sendrecv"], [1001, 300_001])
    plain, registered = Phase("Ring", "Simple", calls), Phase("Ring", "Simple", calls, before=["register"])
    for rank in run_phases(tmp_path, [device, device], [plain, registered]):
        (plain_log, plain_counters), (log, counters) = rank.phase(plain.name), rank.phase(registered.name)
        # NCCL says so only after the plugin's regMr has succeeded. It then sends whole buffers, not slots.
        assert len(set(re.findall(r"NET register userbuff (0x\w+)", log))) >= 2
        assert "register userbuff" not in plain_log
        assert counters["messages_sent"] < plain_counters["messages_sent"]


def test_registered_buffers_beside_a_host_engine(tmp_path, device, host):
    phase = Phase("Ring", "Simple", each(["allreduce", "sendrecv"], [300_001]), before=["register"])
    run_phases(tmp_path, [device, host], [phase])


def test_ll128_is_exact_on_the_device_engine(tmp_path, device):
    phases = [Phase("Ring", "LL128", each(COLLECTIVES, SIZES)), Phase("Tree", "LL128", each(["allreduce"], SIZES))]
    run_phases(tmp_path, [device, device], phases)


def test_split(tmp_path, device, host):
    work = ["allreduce:40001", "sendrecv:1001"]
    steps = ["create", "split:010", *work, "destroy", "mark:own", "share:001", *work, "destroy", *work, "destroy"]
    ranks = run(tmp_path, [device, device, host], ["set:NCCL_PROTO=Simple", *steps])
    pair, trio = 2 * 40_004 + 2 * 1001, 4 * 40_004 + 3 * 1001
    assert [total([rank.stats("own")], "sealed_bytes") for rank in ranks] == [pair // 2, 0, pair // 2]
    assert total([rank.stats() for rank in ranks], "sealed_bytes") == 2 * pair + trio
    for rank, engine in zip(ranks, ["device", "device", "host"], strict=True):
        check_engine(rank.stats(), engine, "Simple")


def test_one_node_whose_gpus_talk_through_their_nics_is_escorted(tmp_path, device):
    topology = Path(__file__).with_name("nics_beside_two_of_three_gpus.xml")
    two_devices = {"NCCL_COLLNET_ENABLE": "1", "HUSHRING_COLLNET_LEADERS": "2"}
    node = device | two_devices | {"NCCL_TOPO_FILE": str(topology), "ON_GPU": "softgpu"}
    ranks = run(tmp_path, [node], ["create", "allreduce:4000", "alltoall:1001", "destroy"], gpus=3)
    assert all(rank.lines("nNodes 1 localRanks 3") for rank in ranks)
    assert [rank.stats()["opened_bytes_device"] > 0 for rank in ranks] == [False, True, True]
    assert [rank.stats()["escort_launches"] for rank in ranks] == [0, 2, 2]


def test_ipv6(tmp_path, device, host):
    if not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback")
    # NCCL's own sockets refuse ::1, so they settle on IPv4 before the plugin reads the variable.
    steps = ["bootstrap", "set:NCCL_SOCKET_FAMILY=AF_INET6", "create", "allreduce:70000", "destroy"]
    for rank, engine in zip(run(tmp_path, [device, host], steps), ["device", "host"], strict=True):
        assert rank.lines("transport tcp (lo=::1)") and rank.stats()[f"opened_bytes_{engine}"] >= 70_000
