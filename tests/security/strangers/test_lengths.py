"""A length past its limit is refused as soon as it is read, by a process that has no memory to spare.

Only the header is sent and the time-out is an hour, so neither a wait for the body nor a time-out can pass for a
refusal. The peers have the keys: without them no length is ever read.
"""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from rendezvous import meet

from harness import transports
from harness.abi import INVALID_USAGE, REMOTE_ERROR
from harness.drivers.base import Failed
from harness.drivers.soak import words
from harness.environment import SOAK
from harness.keys import KEY
from harness.node import COMM_ID, join_all, together
from harness.processes import MIB, cap_memory, status
from harness.protocol.connections import accepted_from_peer
from harness.protocol.frames import FRAME_BYTES, MASKED, UINT32_SUM, Aborted, Client, team, welcome
from harness.protocol.group import RENDEZVOUS_LANE
from harness.protocol.peer import ABORT, JOIN, KEEP_ALIVE, PLUGIN, Handle, Hello, Initiator, server

AN_HOUR = {"HUSHRING_TIMEOUT": 3600}
ROOM = 32 * MIB  # for the stacks of threads that start later
HUGE = [1 << 26, (1 << 31) - 1, 1 << 31, 1 << 32, (1 << 32) + 4, 1 << 40, (1 << 40) + 1, 1 << 63, (1 << 64) - 1]


def past(limit):
    return [limit + 1, *HUGE]


def sample_past(limit):
    """Fewer lengths in the quick form, for cases that each take seconds."""
    return past(limit) if SOAK else [limit + 1, 1 << 32]


def test_the_cap_is_felt(rank):
    one = rank()
    one.heap()
    cap_memory(one.process, ROOM)
    assert one.can_allocate(MIB) and not one.can_allocate(min(HUGE))


def test_messages_at_the_plugin(node):
    receiver = node(**AN_HOUR)
    receiver.heap()
    cap_memory(receiver.process, ROOM)
    for size in past(100):
        comm, other = accepted_from_peer(receiver)
        other.send_record(b"", 0, 0, size=size, segments=1)
        with receiver.fails(INVALID_USAGE, f"{size} bytes is larger than its receive"):
            receiver.receive(comm, 100)
        assert other.read_farewell().kind == ABORT
    for segments in (17, 65535):
        comm, other = accepted_from_peer(receiver)
        other.send_record(b"", 0, 0, size=MIB, segments=segments)
        with receiver.fails(REMOTE_ERROR, "does not fit"):
            receiver.receive(comm, MIB)


def test_sockets_in_a_hello(node):
    receiver = node(**AN_HOUR)
    receiver.listen()  # keeps the port open
    cap_memory(receiver.process, ROOM)
    for sockets in (9, 255):
        handle, listener = receiver.listen()
        with pytest.raises(EOFError):
            Initiator(KEY, Handle.parse(handle), COMM_ID, Hello(sockets=sockets)).greet()
        with receiver.fails(REMOTE_ERROR, f"{sockets} sockets"):
            receiver.accept(listener)


def test_routes(node):
    receiver = node(**transports.variables("plugin"), **AN_HOUR)
    receiver.listen()
    cap_memory(receiver.process, ROOM)
    for size in past(992):
        handle, listener = receiver.listen()
        other = Initiator(KEY, Handle.parse(handle), COMM_ID, Hello(transports=PLUGIN))
        other.greet()
        other.send_routes([b""], size=size)
        with receiver.fails(REMOTE_ERROR, "in place of a route"):
            receiver.accept(listener)


def capped_rank(rank, **variables):
    """A rank whose memory is capped once it has made its pool and its threads."""
    one = rank(**AN_HOUR | variables)
    join_all([one])
    one.leave()
    cap_memory(one.process, ROOM)
    return one


def test_rows_at_a_rendezvous(rank):
    zero = capped_rank(rank)
    for size in past(128):
        one, port, joined = meet(zero)
        visit, _ = one.knock(port)
        visit.join(1)
        visit.send_record(b"", 0, 0, size=size, segments=1)
        with pytest.raises(Failed, match=f"{size} bytes is larger than its receive of 128"):
            joined.result()


def test_ranks_in_a_row(rank):
    zero = capped_rank(rank)
    for ranks in (65537, 1 << 31, (1 << 32) - 1):
        one, port, joined = meet(zero)
        visit, _ = one.knock(port)
        visit.join(1)
        visit.send(one.row[:64] + struct.pack(">I", ranks) + one.row[68:])
        one.accept(RENDEZVOUS_LANE).receive()
        with pytest.raises(Failed, match=str(ranks)):
            joined.result()


def test_messages_in_a_group(rank):
    zero = capped_rank(rank)
    for size in past(100):
        one, port, joined = meet(zero)
        down = one.join(port, b"bid")
        joined.result()
        assert zero.receive_from(1, 5, 100) == b"bid"
        one.open[1].send_record(b"", 0, 0, size=size, segments=1)
        with pytest.raises(Failed, match=f"{size} bytes is larger than its receive of 100"):
            zero.receive_from(1, 5, 100)
        assert down.read_farewell().kind == ABORT
        zero.leave()


def test_frames_and_teams_at_an_aggregator(aggregator):
    real = aggregator(**AN_HOUR)
    cap_memory(real, ROOM)
    team(real.port, 1)  # the first takes 7 MiB, mostly for the pages of the cipher libraries
    before = status(real, "VmHWM")
    for kind, limit in ((MASKED, FRAME_BYTES), (ABORT, 256), (JOIN, 0), (KEEP_ALIVE, 0)):
        for size in past(limit):
            for client in (Client(real.port, bytes(16), 0, 2, join=False), *team(real.port, 1)):
                client.send(kind, size=size, segments=UINT32_SUM)
                with pytest.raises(Aborted, match=f"{size} bytes, over its limit of {limit}"):
                    client.receive()
    for members in (4097, 1 << 31, (1 << 32) - 1):
        with pytest.raises(Aborted, match="the limits are 4096"):
            Client(real.port, bytes(16), 0, members).receive()
    # The largest team takes its memory only when it is complete.
    waiting = [Client(real.port, bytes([number]) * 16, 0, 4096) for number in range(20)]
    assert team(real.port, 1) and waiting and status(real, "VmHWM") - before < 8 * MIB


def test_frames_from_an_aggregator(rank):
    with server() as listening, ThreadPoolExecutor(1) as thread:
        address = f"127.0.0.1:{listening.getsockname()[1]}"
        ranks = [capped_rank(rank, HUSHRING_ALLREDUCE="hear", HUSHRING_AGGREGATOR=address) for _ in range(2)]
        for kind, limit in ((MASKED, FRAME_BYTES), (ABORT, 256), (KEEP_ALIVE, 0)):
            for size in sample_past(limit):
                guests = thread.submit(welcome, listening, 2)
                join_all(ranks)
                for guest in guests.result():
                    guest.send(kind, size=size)
                for call in [one.begin("allreduce", words(1, 9)) for one in ranks]:
                    with pytest.raises(Failed, match=f"{size} bytes, over its limit of {limit}"):
                        call.result()
                together(ranks, "leave")
