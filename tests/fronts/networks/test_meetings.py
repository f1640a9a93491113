"""The C API and the tools on hosts with bridges, BMC links, floating addresses, IPv6 alone and late names."""

import json
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from harness.drivers.base import Failed
from harness.drivers.soak import words
from harness.environment import FULL, environment
from harness.keys import keygen, pubkey
from harness.namespaces import Cluster
from harness.node import together
from harness.paths import BUILD, HUSHRING, PERF
from harness.processes import side_by_side
from harness.waiting import PATIENCE

LAN = "eth0 10.0.0.{n}/24 lan"
SECOND = "eth1 10.0.1.{n}/24 second"
BMC = "usb0 169.254.3.1/24"  # the same on every node
BRIDGE = "cni0 10.244.{n}.1/24"
CLUTTERED = BMC, BRIDGE, "ib0 10.9.{n}.1/24", LAN  # NCCL would take ib0
NODES = 0, 0, 1, 1  # of the ranks
MEGABYTE = words(1, 250_000)

new_cluster = partial(Cluster, driver=Path(__file__).with_name("meeting_driver.py"))


def exchange(ranks):
    """Every pair trades messages, and then all leave. No socket of a healthy job is a stranger's."""
    together(ranks, "trade", lambda rank: (rank, [each for each in range(len(ranks)) if each != rank], [0]))
    assert together(ranks, "allreduce", lambda _: (MEGABYTE,)) == [words(len(ranks), 250_000)] * len(ranks)
    together(ranks, "leave")
    assert [rank.stats()["strangers"] for rank in ranks] == [0] * len(ranks)


def begin(ranks, way):
    return [one.begin("meet", rank, len(ranks), **way(rank)) for rank, one in enumerate(ranks)]


def meet(ranks, way):
    for call in begin(ranks, way):
        call.result()


def at(first, others=None):
    """Rank 0's address, and another for the ranks that NODES puts on another node."""
    return lambda rank: {"address": f"{others if others and NODES[rank] else first}:29400"}


def test_ranks_find_each_other_with_no_interface_named(tmp_path):
    def job(case):
        interfaces, way, hosts, script = case
        with new_cluster(tmp_path, 2, *interfaces, script=script) as cluster:
            for node, lines in enumerate(hosts):
                cluster.name(node, lines)
            ranks = [cluster.start(node) for node in NODES]
            meet(ranks, way or (lambda _: {"store": cluster.folder}))
            exchange(ranks)

    only_ipv6 = "eth9 fd09:{n}::1/64", "eth0 fd00::{n}/64 lan"
    link_local = "veth0 fe80::9/64", "eth0 fe80::{n}/64 lan"
    several = "\n".join(f"{each} head" for each in ("169.254.3.1", "10.0.0.99", "10.244.1.1", "fd77::1", "10.0.0.1"))
    floating = "if [ {n} = 1 ]; then ip route add local 192.0.2.7 dev lo; else ip route add 192.0.2.7 via 10.0.0.1; fi"
    cases = [
        (CLUTTERED, at("10.0.0.1"), (), ":"),
        (CLUTTERED, at("head"), ("127.0.1.1 head", "10.0.0.1 head"), ":"),
        (CLUTTERED, at("localhost", "10.0.0.1"), (), ":"),
        (CLUTTERED, at("192.0.2.7"), (), floating),
        (CLUTTERED, at("head"), (several, several), ":"),
        (CLUTTERED, None, (), ":"),
        ((BMC, *only_ipv6), at("head"), ("127.0.1.1 head", "fd00::1 head"), "echo 1 >/proc/sys/net/ipv6/bindv6only"),
        (only_ipv6, None, (), ":"),
        (link_local, at("[fe80::1%eth0]"), (), ":"),
        (link_local, None, (), ":"),
    ]
    side_by_side(job, cases, 3)


def test_parties_find_each_other(tmp_path):
    keys = [keygen(tmp_path / f"{party}.key") for party in range(3)]
    listed = [{"public_key": pubkey(key)} for key in keys]
    (file := tmp_path / "parties.json").write_text(
        json.dumps({"version": 1, "address": "head:29400", "parties": listed})
    )
    with new_cluster(tmp_path, 3, *CLUTTERED) as cluster:
        for node in range(3):
            cluster.name(node, "10.0.0.1 head" if node else "127.0.1.1 head")
        ranks = [cluster.start(node, HUSHRING_KEY=None, HUSHRING_KEY_FILE=key) for node, key in enumerate(keys)]
        meet(ranks, lambda _: {"party_file": file})
        exchange(ranks)


def test_a_rank_that_finds_rank_0_through_a_tunnel_takes_its_default_route(tmp_path):
    with new_cluster(tmp_path, 2, BMC, LAN, script="ip route add default via 10.0.0.254") as cluster:
        ranks = [cluster.start(node) for node in range(2)]
        cluster.start(1).begin("forward", 29400, "10.0.0.1")
        meet(ranks, at("localhost"))
        exchange(ranks)


def test_each_communicator_takes_its_own_interface_even_with_one_port(tmp_path):
    with new_cluster(tmp_path, 2, LAN, SECOND) as cluster:
        ranks = [cluster.start(node, HUSHRING_PORTS=29000) for node in range(2)]
        for interface, host in (("eth1", "10.0.1.1"), ("eth0", "10.0.0.1")):
            assert cluster.received(1, interface) < len(MEGABYTE) / 4
            meet(ranks, lambda _, host=host: {"address": f"{host}:29400", "name": host})
            together(ranks, "allreduce", lambda _: (MEGABYTE,))
            assert cluster.received(1, interface) >= len(MEGABYTE)


@pytest.mark.parametrize("told", ["nccl.conf", "MASTER_ADDR"])
def test_of_two_good_interfaces_it_takes_the_one_that_it_is_told(tmp_path, told):
    (configuration := tmp_path / "nccl.conf").write_text("# eth0\r\nNCCL_SOCKET_IFNAME=eth1\r\n")
    with new_cluster(tmp_path, 2, LAN, SECOND) as cluster:
        variables = {"NCCL_CONF_FILE": configuration} if told == "nccl.conf" else {"MASTER_ADDR": "10.0.1.1"}
        ranks = [cluster.start(node, **variables) for node in range(2)]
        meet(ranks, at("10.0.0.1") if told == "nccl.conf" else lambda _: {"store": tmp_path})
        exchange(ranks)
        assert cluster.received(1, "eth0") < len(MEGABYTE) / 4 < cluster.received(1, "eth1")


def test_only_rails_that_lead_to_the_peer_carry_data(tmp_path):
    """Of the other rails, one has the sender's own address, one has no route, and one drops every packet."""
    with new_cluster(tmp_path, 2, BMC, BRIDGE, "eth2 10.0.2.{n}/24", LAN, SECOND) as cluster:
        variables = {"NCCL_SOCKET_IFNAME": "^lo", "HUSHRING_SOCKETS": 5, "HUSHRING_PORTS": 29000, "HUSHRING_TIMEOUT": 6}
        ranks = [cluster.start(node, **variables) for node in range(2)]
        meet(ranks, at("10.0.0.1"))
        for _ in range(5):
            together(ranks, "allreduce", lambda _: (MEGABYTE,))
        exchange(ranks)
        assert min(cluster.received(1, "eth0"), cluster.received(1, "eth1")) > len(MEGABYTE) / 2
        assert all(len(rank.lines("not striping over a rail")) == 1 for rank in ranks)


def test_an_aggregators_late_name_is_waited_for_and_each_of_its_addresses_tried(tmp_path, request):
    with new_cluster(tmp_path, 2, LAN) as cluster:
        serve = [*cluster.within(0), HUSHRING, "aggregate", "--listen", "10.0.0.1:29700"]
        request.addfinalizer(subprocess.Popen(serve, env=environment()).kill)
        hear = {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_AGGREGATOR": "adder:29700", "HUSHRING_TIMEOUT": 8}
        ranks = [cluster.start(node, **hear) for node in range(2)]
        calls = begin(ranks, at("10.0.0.1"))
        time.sleep(1)
        for node in range(2):
            cluster.name(node, "127.0.0.9 adder\n10.0.0.99 adder\n10.0.0.1 adder")
        for call in calls:
            call.result()
        exchange(ranks)
        assert all(rank.stats()["masked_bytes"] >= len(MEGABYTE) for rank in ranks)


def test_a_late_name_a_changed_name_and_late_ranks_are_waited_for(tmp_path):
    with new_cluster(tmp_path, 2, BMC, LAN) as cluster:
        ranks = [cluster.start(node) for node in NODES]
        calls = []
        for rank, lines in ((3, ""), (1, "10.0.0.99 head"), (0, "10.0.0.99 head"), (2, "10.0.0.1 head")):
            for node in range(2):
                cluster.name(node, lines)
            calls.append(ranks[rank].begin("meet", rank, len(ranks), address="head:29400"))
            time.sleep(0.3)
        for call in calls:
            call.result()
        exchange(ranks)


def test_an_outage_or_a_stop_of_the_whole_job_does_not_end_a_meeting(tmp_path):
    timeout = 4

    def job(case):
        stored, stopped = case
        with new_cluster(tmp_path, 2, BMC, LAN, script="sysctl -qew net.ipv4.tcp_syn_linear_timeouts=0") as cluster:
            for node in range(2):  # or the outage would show as a failure of ARP, and TCP would not back off
                address = cluster.run(1 - node, "cat /sys/class/net/eth0/address").strip()
                cluster.run(node, f"ip neighbour add 10.0.0.{2 - node} lladdr {address} dev eth0")
            ranks = [cluster.start(node, HUSHRING_TIMEOUT=timeout) for node in range(2)]
            together(ranks, "heap")
            cluster.cut(0, 1)
            calls = begin(ranks, lambda _: {"store": cluster.folder} if stored else {"address": "10.0.0.1:29400"})
            time.sleep(0.5 if stopped else timeout - 0.7)
            for number, pause in ((signal.SIGSTOP, 1.5 * timeout), (signal.SIGCONT, 0.5)) * stopped:
                for rank in ranks:
                    rank.process.send_signal(number)
                time.sleep(pause)
            cluster.mend(0, 1)
            for call in calls:
                call.result()
            exchange(ranks)

    side_by_side(job, [(stored, stopped) for stored in (False, True) for stopped in (False, True)])


def test_a_rank_whose_store_is_held_up_by_tcps_back_off_is_waited_for(tmp_path):
    """Rank 0 waits for the row of one that is slow to write, and for the listeners of one that is slow to read."""

    def job(slow):
        with new_cluster(tmp_path, 2, LAN) as cluster:
            ranks = [cluster.start(node, HUSHRING_TIMEOUT=2, NCCL_SOCKET_IFNAME="eth0") for node in range(2)]
            together(ranks, "heap")
            meet(ranks, lambda rank: {"store": cluster.folder, "delays": {slow: 3.5} if rank else {}})
            exchange(ranks)

    side_by_side(job, ["before", "after"])


def test_a_job_that_cannot_run_names_the_cause(tmp_path):
    def job(case):
        host, named, rank, phrase = case
        with new_cluster(tmp_path, 2, BMC, LAN) as cluster:
            ranks = [cluster.start(node, HUSHRING_TIMEOUT=2, NCCL_SOCKET_IFNAME=named) for node in range(2)]
            together(ranks, "heap")
            calls = begin(ranks, at(host))
            assert all(isinstance(call.exception(), Failed) for call in calls)
            assert phrase in str(calls[rank].exception())

    cases = [
        ("nowhere", None, 1, "cannot resolve the host nowhere"),
        ("192.0.2.7", None, 1, "192.0.2.7:29400 (Network is unreachable)"),
        ("10.0.0.1", "usb0", 0, "This machine has that address too, on usb0"),
    ]
    side_by_side(job, cases)


TRAINING = """
import torch, torch.distributed as dist, hushring.torch
dist.init_process_group("cpu:hushring")
for group in (None, dist.new_group([1, 2, 3])):
    dist.all_reduce(one := torch.ones(1), group=group)
    assert one == max(dist.get_world_size(group), 1)
dist.destroy_process_group()
"""
PROGRAMS = {
    "pingpong": [PERF, "pingpong", "-b", "8", "-e", "8", "-n", "1", "-w", "0"],
    "allreduce": [PERF, "allreduce", "-b", "8", "-e", "8", "-n", "1", "-w", "0"],
    "tune": [HUSHRING, "tune", "--collectives", "--quick", "-o"],
    "pytorch": [os.environ.get("TORCH_PYTHON"), "-c", TRAINING],
}


@pytest.mark.parametrize("program", list(PROGRAMS)[: None if FULL else 2])
def test_programs_under_a_launcher(tmp_path, processes, program):
    command = PROGRAMS[program] + [tmp_path / "profile.json"] * (program == "tune")
    variables = {"NCCL_SOCKET_IFNAME": None, "HUSHRING_TRANSPORT": "tcp", "PYTHONPATH": BUILD / "python"}
    variables |= {"WORLD_SIZE": len(NODES), "MASTER_ADDR": "head", "MASTER_PORT": 29400}
    with new_cluster(tmp_path, 2, *CLUTTERED) as cluster:
        cluster.name(0, "127.0.1.1 head")
        for rank, node in enumerate(NODES):
            own = environment(**variables, RANK=rank, NCCL_HOSTID=f"node{node}")
            processes.start([*cluster.within(node), *command], own)
        time.sleep(0.5)
        cluster.name(1, "169.254.3.1 head\n10.0.0.1 head")
        assert [rank.wait(4 * PATIENCE) for rank in processes] == [0] * len(NODES)
