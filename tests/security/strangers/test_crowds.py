"""Strangers by the hundred at each kind of listener keep no real peer out, and get few of a process's descriptors."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from hashlib import sha256

import pytest
from rendezvous import meet
from strangers import EACH, Strangers, backlogs, dial

from harness.drivers.base import Failed
from harness.drivers.soak import words
from harness.keys import KEY
from harness.namespaces import in_own_network
from harness.node import COMM_ID, join_all, payload, together
from harness.processes import KIB, MIB, cap_memory, descriptors, free_address, free_port, limit_descriptors
from harness.protocol.frames import PREAMBLE, Client, Guest, team
from harness.protocol.peer import (
    ACCEPTED,
    NOISE_BYTES,
    NOT_AUTHENTIC,
    PATIENCE,
    Handle,
    Hello,
    Initiator,
    Responder,
    read,
    server,
)
from harness.waiting import until

LIMIT = 256  # descriptors, which is far fewer than there are strangers
CANDIDATES = 16  # the handshakes that a listener keeps until one of them joins
SHARE = LIMIT // 8  # of the descriptors, which strangers may hold
AN_HOUR = {"HUSHRING_TIMEOUT": 3600}  # so that no time-out closes the strangers' sockets


def with_limits(process):
    limit_descriptors(process, LIMIT)
    cap_memory(process, 128 * MIB)
    return process


def check_allreduce(ranks):
    assert together(ranks, "allreduce", lambda i: (words(i + 1, 9),)) == [words(3, 9)] * 2


def test_at_the_plugin(node, kernel):
    sender, receiver = node(), node(**AN_HOUR)
    handles, listeners = zip(*receiver.listen_many(60), strict=True)
    first, spare = Handle.parse(handles[0]), LIMIT - descriptors(with_limits(receiver.process))
    with Strangers(receiver.process, first.port, first.listener) as strangers:
        assert descriptors(receiver.process) <= LIMIT - spare + SHARE + 1
        accepted = receiver.begin("accept_many", listeners)
        comms = sender.connect_many(handles), accepted.result()
        together([sender, receiver], "stream", lambda i: (i == 0, comms[i], [1000]))
    stats = receiver.stats()
    unseen = EACH if kernel == "deferring" else 0
    assert stats["connections"] == 60
    assert stats["strangers"] + stats["auth_failures"] >= len(strangers.kinds) * EACH - unseen - SHARE


def test_the_share_is_for_all_ports_together(rank):
    zero, one = rank(**AN_HOUR), rank()
    address = free_address()
    joined = zero.begin("join", address, 0, "ab")
    until(lambda: len(backlogs(zero.process)) == 2)
    before = descriptors(with_limits(zero.process))
    per_port = [Strangers(zero.process, port) for port in backlogs(zero.process)]
    for strangers in per_port:
        strangers.connect_many(strangers.stalled)
    until(lambda: SHARE <= descriptors(zero.process) - before <= SHARE + 8)  # a port always has room for 8
    assert one.join(address, 1, "ab") == joined.result() == 2


def test_at_a_rendezvous(rank, kernel):
    zero, one = rank(**AN_HOUR), rank()
    address = f"127.0.0.1:{(port := free_port())}"
    joined = zero.begin("join", address, 0, "ab")
    until(lambda: port in backlogs(zero.process))
    (member_port,) = set(backlogs(zero.process)) - {port}
    listener_for_rank_one = sha256(bytes(8) + b"soak").digest()[:10] + bytes.fromhex("00000001ffff")
    with Strangers(with_limits(zero.process), port, listener_for_rank_one), Strangers(zero.process, member_port):
        assert one.join(address, 1, "ab") == joined.result() == 2
        check_allreduce([zero, one])
    assert zero.stats()["auth_failures"] >= EACH  # so they did reach rank 1's listener


def test_at_a_group(rank, kernel):
    ranks = [rank(HUSHRING_POOL_BYTES="16M", **AN_HOUR) for _ in range(2)]
    join_all(ranks)
    with ExitStack() as stack:
        for one in ranks:
            (port,) = backlogs(one.process)
            stack.enter_context(Strangers(with_limits(one.process), port))
        together(ranks, "trade", lambda i: (i, [1 - i], range(32)))
        check_allreduce(ranks)


def test_naming_every_lane_of_a_group_takes_no_memory(rank):
    zero = rank()
    one, port, joined = meet(zero)
    down = one.join(port, b"bid")
    joined.result()
    handle = one.open[-1].handle

    def forge_handshake(lane):
        with dial(handle.port, handle.preamble(0)[:-3] + bytes([0, lane, 0]) + os.urandom(NOISE_BYTES)) as stranger:
            assert read(stranger, 1) == NOT_AUTHENTIC

    for lane in [6, 7] * 10:
        forge_handshake(lane)
    before = zero.heap()
    for lane in range(8, 72):
        forge_handshake(lane)
    assert zero.heap() - before < 8 * KIB
    assert zero.receive_from(1, 5, 10) == b"bid" and down


@pytest.mark.parametrize("recorded", [1, 40], ids=["one message", "many messages"])
def test_replays_from_an_earlier_job_at_a_rendezvous(rank, recorded):
    """With the same key and name, an old first message is still authentic."""
    zero = rank(**AN_HOUR)
    one, port, joined = meet(zero)
    visits = [one.knock(port)[0] for _ in range(recorded)]
    before, replays = descriptors(zero.process), []
    for i in range(EACH):
        replays.append(dial(port, visits[i % recorded].greeting))
        assert read(replays[-1], 1) == ACCEPTED
    until(lambda: descriptors(zero.process) <= before + max(CANDIDATES - recorded, 1))
    down = one.join(port, b"bid")
    assert joined.result() == 2 and zero.receive_from(1, 5, 10) == b"bid" and down


@pytest.mark.parametrize("ahead", [0, CANDIDATES - 2])
def test_replays_around_the_real_message_do_not_push_it_out(node, ahead):
    receiver = node()
    handle, listener = receiver.listen()
    real = Initiator(KEY, Handle.parse(handle), COMM_ID, Hello())
    early = [dial(real.handle.port, real.greeting) for _ in range(ahead)]
    assert [read(replay, 1) for replay in early] == [ACCEPTED] * ahead
    assert real.greet() == ACCEPTED
    replays = [dial(real.handle.port, real.greeting) for _ in range(EACH)]
    assert [read(replay, 1) for replay in replays] == [ACCEPTED] * EACH
    real.join(1)
    real.send(payload(9))
    assert receiver.receive(receiver.accept(listener), 9) == [payload(9)]


def test_a_data_socket_that_was_dropped_before_it_spoke_comes_again(node):
    sender, other = node(), Responder(KEY, COMM_ID, Hello())
    handle = bytes(other.handle)
    assert sender.try_connect(handle) is None and sender.try_connect(handle) is None
    other.hear_greeting()
    other.server.listen(0)
    with dial(other.handle.port):  # fills the queue, so that the data socket connects only after the sender's call
        other.answer()
        assert sender.try_connect(handle) is None and sender.try_connect(handle) is None
        for _ in range(2):
            other.server.accept()[0].close()
    assert sender.connect(handle)
    assert other.take_socket()[1] == 1


def unjoined_clients(port, count):
    """Strangers that finish a handshake, as anyone can with an aggregator that has no key, and never join."""
    return [Client(port, os.urandom(16), 0, 2, join=False) for _ in range(count)]


def test_at_an_aggregator(aggregator, rank, kernel):
    server = aggregator(under=["prlimit", f"--nofile={LIMIT}"], **AN_HOUR)
    running, name = team(server.port, 2), os.urandom(16)
    gathering = Client(server.port, name, 0, 2)
    ranks = [rank(**server.clients) for _ in range(2)]
    with Strangers(with_limits(server), server.port):
        waiting = unjoined_clients(server.port, LIMIT + 50)
        assert descriptors(server) <= LIMIT // 2 + 16
        join_all(ranks)
        check_allreduce(ranks)
        gathered = [gathering, Client(server.port, name, 1, 2)]
        for clients in (running, gathered):
            for client in clients * (clients is gathered):
                client.receive()
            for client in clients:
                client.contribute(words(2, 1))
            assert [client.total() for client in clients] == [words(4, 1)] * 2 and waiting
    assert ranks[0].stats()["masked_bytes"] > 0


def forward(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def test_a_client_that_strangers_push_out_of_an_aggregator_applies_again(aggregator, rank):
    real = aggregator(under=["prlimit", f"--nofile={LIMIT}"], **AN_HOUR)
    with server() as slow_path, ThreadPoolExecutor(4) as threads:
        detour = {"HUSHRING_AGGREGATOR": f"127.0.0.1:{slow_path.getsockname()[1]}"}
        ranks = [rank(**real.clients | detour), rank(**real.clients)]
        joined = threads.submit(join_all, ranks)
        with slow_path.accept()[0] as near, dial(real.port, read(near, len(PREAMBLE) + NOISE_BYTES)) as far:
            near.sendall(read(far, 49))
            waiting = unjoined_clients(real.port, LIMIT)
            assert far.recv(1) == b"" and waiting  # it has been pushed out, with its Join still on the way
        near, far = slow_path.accept()[0], dial(real.port)
        threads.submit(forward, near, far), threads.submit(forward, far, near)
        joined.result()
        check_allreduce(ranks)
        together(ranks, "leave")


def test_an_aggregator_that_always_hangs_up_is_named(rank):
    with server() as hanging_up, server() as silent, ThreadPoolExecutor(1) as thread:
        places = (f"127.0.0.1:{each.getsockname()[1]}" for each in (hanging_up, silent))
        ranks = [rank(HUSHRING_ALLREDUCE="hear", HUSHRING_AGGREGATOR=place) for place in places]
        joined = thread.submit(join_all, ranks)
        for _ in range(5):
            Guest(hanging_up).socket.close()
        with pytest.raises(Failed, match=f"aggregator 127.0.0.1:{hanging_up.getsockname()[1]}: it hung up"):
            joined.result()


@in_own_network
@pytest.mark.parametrize("tool", ["doctor", "tune"])
def test_at_a_tool(command, tmp_path, kernel, tool):
    """The ports of a tool's measurements are open for moments only, so strangers keep trying where they will be."""
    bootstrap, inner = 29500, 29501

    def launch(role, **variables):
        options = ["--quick", "-o", tmp_path / role[2:]] if tool == "tune" else []
        return command(tool, *options, role, f"127.0.0.1:{bootstrap}", awaited="waiting for the peer", **variables)

    leader = launch("--listen", HUSHRING_PORTS=inner, **AN_HOUR)
    until(lambda: bootstrap in backlogs(leader))
    limit_descriptors(leader, 64)
    with Strangers(leader, bootstrap, opening=f"hushring {tool} ".encode()), Strangers(leader, inner):
        assert [each.wait(PATIENCE * 5) for each in (launch("--connect"), leader)] == [0, 0]
