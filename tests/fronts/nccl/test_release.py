"""What must hold on every release of NCCL. scripts/compat.sh names one in EXPECTED_NCCL, and puts it on the path."""

import os
import re
import signal

import pytest

from harness.nccl_job import BY_HAND, COLLECTIVES, FROM_2_28, GROUPS, NCCL_ERROR, launch, run
from harness.paths import GUARD, HUSHRING, TEST_LIB

RELEASE = os.environ.get("EXPECTED_NCCL") or pytest.skip("`make compat` names the release", allow_module_level=True)
MINOR = int(RELEASE.split(".")[1])
ABI = 5 + sum(first <= MINOR for first in (0, 19, 20, 24, 26, 28, 30))
BEST_ENGINE = "device" if MINOR >= 28 else "host"
LOADS_ENV_PLUGIN = tuple(map(int, RELEASE.split(".")[1:])) >= (28, 7)
HAS_TUNER = MINOR >= 22
GPU = ["--shared-kib", "227"] * (MINOR < 26)  # an H100's: these releases expect as much of any newer GPU

SIZE = 40_004
MARKER = b"\x9eBar"  # as in operations.cc: one word, which LL's flags cannot cut up
CHANCE = 2  # times that it may occur in ciphertext


def tapped(folder, nodes, steps, **options):
    """Runs a job on this release. Gives its ranks, and all that they wrote to TCP sockets."""
    (folder / "wire").mkdir()
    preload = f"{nodes[0].get('LD_PRELOAD', '')} {TEST_LIB / 'libdemo_tap.so'}"
    tap = {"LD_PRELOAD": preload, "TAP_FOLDER": str(folder / "wire")}
    ranks = run(folder, [node | tap for node in nodes], steps, switches=GPU, **options)
    assert ranks[0].lines(f"NCCL version {RELEASE}+cuda{os.environ.get('EXPECTED_NCCL_CUDA', '')}")
    return ranks, b"".join(stream.read_bytes() for stream in (folder / "wire").iterdir())


def magic(folder):
    """With which NCCL greets on every socket of the first communicator."""
    return (folder / "id0").read_bytes()[:8]


def by_hand(node):
    path = ":".join(filter(None, [BY_HAND["LD_LIBRARY_PATH"], os.environ.get("LD_LIBRARY_PATH")]))
    return BY_HAND | node | {"LD_LIBRARY_PATH": path}


def sealed(folder, node, steps, *flags):
    """Runs a job of two nodes, of which the first picks its engine. Gives each rank's counters."""
    nodes = [node, node | {"HUSHRING_ENGINE": "host"}]
    ranks, wire = tapped(folder, nodes, steps, launcher=(HUSHRING, "run", *flags, "--"))
    for rank, engine in zip(ranks, [BEST_ENGINE, "host"], strict=True):
        assert set(re.findall(r"NCCL (\S+) calls with ABI v(\d+)", rank.log)) == {(RELEASE, str(ABI))}
        assert rank.stats()["engine"] == engine, rank.lines("key fingerprint")
        assert set(re.findall(r"(?:Using network |via NET/)(\w+)", rank.log)) == {"hushring"}
        excused = rank.lines("has no tuner") * (not HAS_TUNER) + rank.lines("falling back", "2.28") * (MINOR < 28)
        assert set(rank.lines("NCCL WARN NET/hushring")) <= set(excused)
        assert rank.stats()["auth_failures"] == 0
    # Beside the plugin's bytes there are only the guard's, and neither shows payload or NCCL's magic.
    assert len(wire) > sum(rank.stats()["wire_bytes_sent"] for rank in ranks) > 2 * SIZE
    assert wire.count(MARKER) <= CHANCE and magic(folder) not in wire
    return ranks


def test_the_tap_finds_the_marker_on_nccls_own_sockets(tmp_path):
    node = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
    _, wire = tapped(tmp_path, [node, node], ["create", f"marked:{SIZE}", "destroy"], launcher=())
    assert wire.count(MARKER) >= SIZE // len(MARKER) and magic(tmp_path) in wire


def test_net(tmp_path, keyed):
    operations = ["marked", "reduce", "reducescatter", "allgather", "broadcast", "sendrecv", "alltoall"]
    ring = ["set:NCCL_ALGO=Ring", "set:NCCL_PROTO=Simple", "create", *(f"{name}:{SIZE}" for name in operations)]
    registered = ["register", f"marked:{SIZE}", f"sendrecv:{SIZE}"] * (MINOR >= 20)
    splits = ["split:00", "marked:8", "destroy", "share:00", "marked:8", "destroy"]
    # NCCL unloads the plugin with its last communicator.
    again = ["set:NCCL_ALGO=Tree", "set:NCCL_PROTO=LL", "create", f"marked:{SIZE}", "destroy"]
    steps = [*ring, "sendrecv:0", *registered, *splits, "destroy", *again]
    first, second = (rank.stats() for rank in sealed(tmp_path, keyed, steps))
    assert min(first[f"sealed_bytes_{BEST_ENGINE}"], first[f"opened_bytes_{BEST_ENGINE}"]) >= 5 * SIZE
    assert first["sealed_bytes_device"] + first["sealed_bytes_host"] == second["opened_bytes_host"]
    assert first[f"opened_bytes_{BEST_ENGINE}"] == second["sealed_bytes_host"]


def every_operation(size):
    names = COLLECTIVES + GROUPS + FROM_2_28 * (MINOR >= 28)
    # Under softgpu the kernels of the oldest releases fault on collectives and sends in one group. 2.18 does so on
    # NCCL's own sockets too.
    return [f"{name}:{size}" for name in names if name != "medley" or MINOR >= 24]


def test_mixed_engines_between_nodes_with_the_plugin_alone(tmp_path, keyed):
    steps = ["create", *every_operation(1001), *every_operation(SIZE), "broadcasts:400000", "destroy"]
    node = by_hand(keyed) | ({} if LOADS_ENV_PLUGIN else {"LD_PRELOAD": GUARD})
    ranks, wire = tapped(tmp_path, [node, node | {"HUSHRING_ENGINE": "host"}], steps, launcher=())
    assert ranks[0].stats()[f"opened_bytes_{BEST_ENGINE}"] and ranks[1].stats()["opened_bytes_host"]
    assert magic(tmp_path) not in wire


@pytest.mark.skipif(LOADS_ENV_PLUGIN, reason="this release starts the guard by itself")
def test_the_plugin_alone_stops_an_unguarded_release(tmp_path, host):
    # Releases that connect in ncclCommInitRank leave their proxy thread on freed memory when that call fails. 2.22
    # connects at the first collective, and crashes in its own asyncJobLaunch (group.cc:360) when that fails.
    statuses = [NCCL_ERROR, -signal.SIGSEGV] if MINOR < 23 else [NCCL_ERROR]
    for rank in launch(tmp_path, [by_hand(host)] * 2, ["create", f"marked:{SIZE}"], launcher=(), switches=GPU):
        assert rank.status in statuses and not rank.lines("passed marked")
        assert rank.lines("hushring: error", f"export LD_PRELOAD={GUARD}")


def test_a_program_that_chooses_sockets_is_overruled_or_stopped(tmp_path, host):
    steps = ["set:NCCL_NET=Socket", "alone"]
    (rank,) = launch(tmp_path, [host], steps, switches=GPU)
    if LOADS_ENV_PLUGIN:
        assert rank.status == 0 and rank.lines("Using network hushring")
    else:
        assert rank.status == NCCL_ERROR and rank.lines("hushring: ", "NCCL_NET")


def test_the_plugin_alone_outlasts_its_last_communicator(tmp_path, host):
    line = {} if LOADS_ENV_PLUGIN else {"LD_PRELOAD": GUARD, "NCCL_NET_PLUGIN_REF_COUNT": 1}
    (rank,) = run(tmp_path, [by_hand(host) | line], ["alone", "alone"], launcher=(), switches=GPU)
    assert set(re.findall(r"Using network (\w+)", rank.log)) == {"hushring"}


@pytest.mark.skipif(BEST_ENGINE == "host", reason="this release has only the host engine")
def test_mixed_engines_within_a_node(tmp_path, keyed):
    steps = ["create", *every_operation(SIZE), "share:0000", "medley:1001", "destroy", "destroy"]
    node = keyed | {"NCCL_NET_GDR_LEVEL": "SYS"}
    ranks, _ = tapped(tmp_path, [node, node], steps, gpus=2, overrides={1: {"HUSHRING_ENGINE": "host"}})
    assert [rank.stats()["engine"] for rank in ranks] == ["device", "host", "device", "device"]
    assert [rank.stats()["opened_bytes_device"] > 0 for rank in ranks] == [False, False, True, True]


@pytest.mark.skipif(MINOR < 28, reason="after an error in a transfer, older releases may wait for ever, even to abort")
def test_ll128_is_refused_in_host_memory(tmp_path, host):
    for rank in launch(tmp_path, [host | {"NCCL_PROTO": "LL128"}] * 2, ["create", f"allreduce:{SIZE}"], switches=GPU):
        assert rank.status == NCCL_ERROR and rank.lines("NCCL WARN", "LL128 in host memory")


def test_collnet(tmp_path, keyed):
    registered = ["register", f"marked:{SIZE}"] * (MINOR >= 20)
    steps = ["set:NCCL_ALGO=CollNetChain", "create", f"marked:{SIZE}", f"floats:{SIZE}", *registered, "destroy"]
    for rank, engine in zip(sealed(tmp_path, keyed, steps, "--collnet"), [BEST_ENGINE, "host"], strict=True):
        assert rank.stats()["collnet_allreduces"] >= 2 and rank.stats()[f"sealed_bytes_{engine}"] >= 2 * SIZE


def test_hear(tmp_path, keyed):
    choice = ["set:NCCL_ALGO=CollNetChain"] * (not HAS_TUNER)
    steps = [*choice, "create", f"marked:{SIZE}", f"floats:{SIZE}", "destroy"]
    for rank in sealed(tmp_path, keyed | {"HUSHRING_ALLREDUCE": "hear"}, steps):
        assert rank.stats()["masked_bytes"] >= 2 * SIZE and rank.stats()["mask_fallbacks"] == 0
        assert bool(rank.lines("NCCL WARN", "has no tuner")) != HAS_TUNER
