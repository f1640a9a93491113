"""What only a real libibverbs and a real driver show: the choice of `auto`, limits, faults, and the path taken."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import transports
from harness.abi import REMOTE_ERROR, SYSTEM_ERROR
from harness.environment import environment
from harness.nccl_job import run
from harness.node import connect
from harness.paths import HUSHRING, PERF

MIB = 1 << 20
PACKETS_PER_MIB = 256
FRONT = {"NCCL_SOCKET_IFNAME": "front0", "HUSHRING_POOL_BYTES": "32M"}
# Without the second, UCX drops every datagram of Soft-RoCE's.
UCX = {"HUSHRING_TRANSPORT": transports.UCX, "UCX_UD_VERBS_ETH_DGID_CHECK": "n"}


def locking(limit):
    """Words in front of a command. Root is otherwise exempt from the limit."""
    return ["setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={limit}"]


@pytest.fixture
def pair(start, cable):
    """Two nodes of the plugin, with a device each."""
    return lambda **both: [start(driver="transport", NCCL_IB_HCA=f"rxe{n}", **FRONT | both) for n in (0, 1)]


def carry(sender, receiver, ends=None, sizes=(0, 5, MIB)):
    sending, receiving = ends or connect(sender, receiver)
    received = receiver.begin("stream", False, [receiving], sizes)
    sender.stream(True, [sending], sizes)
    received.result()
    return sending, receiving


def command(*words, within=(), **variables):
    variables = environment(**FRONT | {"NCCL_NET": None, "NCCL_NET_PLUGIN": None, "HUSHRING_SOCKETS": None} | variables)
    return subprocess.run([*within, *words], env=variables, capture_output=True, text=True, timeout=300)


def both(call):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(call, (0, 1)))


def allreduce(folder, *launcher, own=lambda rank: {"NCCL_IB_HCA": f"rxe{rank}"}, **variables):
    """Two ranks of the C API reduce 2 MiB and check it. Gives their standard errors and transports."""
    variables |= {"WORLD_SIZE": 2, "HUSHRING_RENDEZVOUS": "198.51.100.1:29500"}
    words = [*launcher, PERF, "allreduce", "-b", "2M", "-e", "2M", "-n", "1", "-w", "0"]

    def rank(n):
        stats = folder / f"stats{n}"
        done = command(*words, RANK=n, NCCL_HOSTID=n, HUSHRING_STATS_FILE=stats, **own(n), **variables)
        assert done.returncode == 0, done.stderr
        return done.stderr, json.loads(stats.read_text())["transport"]

    return both(rank)


def doctor(*words, **options):
    report = json.loads(command(HUSHRING, "doctor", "--json", *words, **options).stdout)
    return report["ok"], "\n".join(f"{each['status']} {each['check']}: {each['detail']}" for each in report["findings"])


def test_auto_takes_verbs_and_a_record_is_copied_by_no_socket(pair, cable):
    sender, receiver = pair()
    carry(sender, receiver)
    assert sender.lines("transport verbs (rxe0:1; RoCE, GID 1, 192.0.2.10)") and not sender.lines("WARN")
    assert PACKETS_PER_MIB < cable.grown("rxe0") < 1.2 * PACKETS_PER_MIB
    assert cable.grown("rxe1", "rcvd_pkts") > PACKETS_PER_MIB


def test_the_c_api_stripes_over_two_rails(tmp_path, cable):
    assert allreduce(tmp_path, own=lambda rank: {}) == [("", "verbs")] * 2
    assert min(cable.grown("rxe0"), cable.grown("rxe1")) > PACKETS_PER_MIB


@pytest.mark.parametrize(
    "wish", [{}, {"NCCL_IB_DISABLE": 1}, {"NCCL_NET": "Socket"}], ids=["none", "disable", "socket"]
)
def test_only_the_users_own_wish_for_sockets_counts(tmp_path, cable, wish):
    for errors, transport in allreduce(tmp_path, HUSHRING, "run", "--", HUSHRING, "run", "--", **wish):
        assert transport == ("tcp" if wish else "verbs") and ("asks for sockets" in errors) == bool(wish)
    assert (cable.grown("rxe0") > 0) != bool(wish)


@pytest.mark.parametrize("collnet", [False, True], ids=["net", "collnet"])
def test_real_nccl(tmp_path, cable, key, collnet):
    node = FRONT | {"HUSHRING_KEY_FILE": key, "NCCL_IB_DISABLE": None, "NCCL_PROTO": "Simple", "ON_GPU": "softgpu"}
    engines = ["host", "host" if collnet else "device"]
    nodes = [node | {"NCCL_IB_HCA": f"rxe{n}", "HUSHRING_ENGINE": engine} for n, engine in enumerate(engines)]
    steps = [*["set:NCCL_ALGO=allreduce:collnetchain"] * collnet, "create", "allreduce:70004", "destroy"]
    ranks = run(tmp_path, nodes, steps, launcher=[HUSHRING, "run", *["--collnet"] * collnet, "--"])
    for rank, engine in zip(ranks, engines, strict=True):
        stats = rank.stats()
        assert stats["transport"] == "verbs" and stats[f"sealed_bytes_{engine}"] > 0
        assert (stats["collnet_allreduces"] > 0) == collnet
    assert min(cable.grown("rxe0"), cable.grown("rxe1")) > 70_004 // 4096


def test_some_lost_packets_are_sent_again(pair, cable):
    sender, receiver = pair(NCCL_IB_TIMEOUT=15)
    ends = connect(sender, receiver)
    cable.lose(1)
    carry(sender, receiver, ends, [MIB, 5, MIB, MIB])
    assert cable.grown("rxe1", "out_of_seq_request") > 0


@pytest.mark.parametrize("fault", ["lost", "unplugged"])
def test_a_cable_that_fails_under_a_connection_fails_both_ends(pair, cable, fault):
    sender, receiver = pair(HUSHRING_TIMEOUT=4)
    sending, receiving = carry(sender, receiver)
    cable.lose(100) if fault == "lost" else cable.unplug()
    with sender.fails(REMOTE_ERROR, "verbs", "rxe0:1", "192.0.2.11"):
        sender.send(sending, b"hello")
    with receiver.fails(REMOTE_ERROR, "the peer reports", "verbs"):
        receiver.receive(receiving, 5)


def test_a_cable_that_loses_everything_is_tcp_for_auto(pair, cable):
    sender, receiver = pair(HUSHRING_TIMEOUT=8)
    cable.lose(100)
    carry(sender, receiver)
    assert sender.lines("hushring: ", "using TCP with", "verbs does not reach") and receiver.lines("using TCP with")


def test_a_cable_that_loses_everything_is_an_error_for_verbs(pair, cable):
    sender, receiver = pair(HUSHRING_TIMEOUT=4, HUSHRING_TRANSPORT="verbs")
    cable.lose(100)
    handle, listener = receiver.listen()
    with sender.fails(REMOTE_ERROR, "verbs", "192.0.2.1"):
        sender.connect(handle)
    with receiver.fails(REMOTE_ERROR, "the peer reports", "verbs"):
        receiver.accept(listener)


def test_dead_ports(tmp_path, cable):
    cable.unplug()
    for errors, transport in allreduce(tmp_path, own=lambda rank: {"NCCL_IB_HCA": "rxe0"}):
        assert transport == "tcp" and "no RDMA port is active (rxe0:1)" in errors
    healthy, report = doctor(NCCL_IB_HCA="rxe0", HUSHRING_TRANSPORT="verbs")
    assert not healthy and "failure network: HUSHRING_TRANSPORT asks for verbs, but no RDMA port is active" in report


@pytest.mark.parametrize("limit", [64 << 10, 8 * MIB])
def test_too_little_lockable_memory(tmp_path, pair, limit):
    for errors, transport in allreduce(tmp_path, within=locking(limit)):
        assert transport == "tcp" and "using TCP although" in errors and "ulimit -l" in errors
    healthy, report = doctor(within=locking(limit))
    assert healthy and "warning network: using TCP although" in report and "ulimit -l" in report
    for choice in ("verbs", *["ucx"] * transports.built_with_ucx()):
        healthy, report = doctor(within=locking(limit), HUSHRING_TRANSPORT=choice)
        assert not healthy and "ulimit -l" in report


def test_a_pool_that_cannot_be_locked_fails_both_ends(start, cable):
    sender = start(driver="transport", HUSHRING_TRANSPORT="verbs", **FRONT)
    receiver = start(driver="transport", HUSHRING_TRANSPORT="verbs", within=locking(8 * MIB), **FRONT)
    handle, listener = receiver.listen()
    sending = sender.connect(handle)
    with receiver.fails(SYSTEM_ERROR, "verbs cannot register", "only 8388608 bytes may be locked"):
        receiver.accept(listener)
    with sender.fails(REMOTE_ERROR, "the peer reports", "ulimit -l"):
        sender.send_until_failure(sending)


@pytest.mark.parametrize("lost", [False, True])
def test_two_doctors_agree_with_the_job(cable, lost):
    def one(n):
        words = ["--connect" if n else "--listen", "198.51.100.1:29501"]
        return doctor(*words, NCCL_IB_HCA=f"rxe{n}", HUSHRING_TIMEOUT=20)

    if lost:
        cable.lose(100)
    for healthy, report in both(one):
        assert healthy and "ok network: transport verbs" in report and "ok peer: has the same key" in report
        assert ("warning peer: using TCP with" in report) == lost


def test_ucx_outranks_variables_that_were_meant_for_mpi(pair, cable):
    transports.require("ucx")
    sender, receiver = pair(**UCX, UCX_TLS="tcp", UCX_NET_DEVICES="front0", NCCL_IB_TC=41, NCCL_IB_SL=0)
    carry(sender, receiver)
    assert sender.lines("ignoring UCX_TLS") and not sender.lines("UCX  WARN")
    assert cable.grown("rxe0") + cable.grown("rxe1") > PACKETS_PER_MIB


def test_ucx_takes_nccls_gid_index_unless_it_has_its_own(cable):
    transports.require("ucx")
    assert not doctor(**UCX, NCCL_IB_HCA="rxe0", NCCL_IB_GID_INDEX=7)[0]
    assert doctor(**UCX, NCCL_IB_HCA="rxe0", NCCL_IB_GID_INDEX=7, UCX_IB_GID_INDEX=1)[0]


def test_lost_packets_do_not_let_ucx_end_the_process(pair, cable):
    transports.require("ucx")
    sender, receiver = pair(**UCX, HUSHRING_TIMEOUT=20)
    sending, receiving = carry(sender, receiver)
    cable.lose(100)
    received = receiver.begin("receive", receiving, MIB)
    with sender.fails(REMOTE_ERROR):
        sender.send(sending, bytes(MIB))
    with receiver.fails(REMOTE_ERROR):
        received.result()
    sender.exit()
    receiver.exit()
