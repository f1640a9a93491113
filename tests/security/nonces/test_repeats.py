"""No key meets a nonce twice and no mask is made twice, whatever happens to a job. SOAK=1 makes every job longer."""

import subprocess
import tempfile
from itertools import cycle
from pathlib import Path

import pytest
from journal import MASK, PAYLOAD

from harness import transports
from harness.abi import MAX, SUM, UINT32
from harness.collnet import check_allreduces, join
from harness.drivers.base import Failed
from harness.environment import SOAK
from harness.keys import KEY, encoded
from harness.node import COMM_ID, connect, together
from harness.paths import HUSHRING
from harness.protocol.connections import connected_to_peer
from harness.protocol.peer import ACCEPTED, Handle, Hello, Initiator, Responder, read
from harness.waiting import wait_for

ROUNDS = 20 if SOAK else 1
SIZES = [0, 1, 1, 32768, 32769, 5, 300_000, 0, 70_000]
HEAR = {"HUSHRING_ALLREDUCE": "hear"}
# The profile, the group's key and the summaries are sealed and not counted.
OWN_BYTES = 4096


def cases(names, quick, long):
    return pytest.mark.parametrize(f"recording, {names}", quick + long * SOAK, indirect=["recording"])


def conclude(recording, nodes, uncounted=0, **least_epochs):
    """Ends the nodes and checks the journal. Each may have sealed or masked `uncounted` bytes beyond its counters."""
    counters = [node.stats() for node in nodes]
    journal = recording.journal()
    print("recorded", journal.check(recording.REKEY_BYTES))
    for node, its in zip(nodes, counters, strict=True):
        assert max(journal.unreported(node.process.pid, its).values()) <= uncounted
    epochs = journal.epochs()
    assert all(epochs[stream.replace("_", " ")] >= least for stream, least in least_epochs.items()), epochs
    return journal, counters


def connect_many(sender, receiver, count):
    handles, listeners = zip(*receiver.listen_many(count), strict=True)
    accepted = receiver.begin("accept_many", listeners)
    return sender.connect_many(handles), accepted.result()


def stream(sender, receiver, connections, sizes):
    """On new connections, which it closes."""
    sending, receiving = connect_many(sender, receiver, connections)
    together([sender, receiver], "stream", [(True, sending, sizes), (False, receiving, sizes)])
    for send, receive in zip(sending, receiving, strict=True):
        sender.call("closeSend", send)
        receiver.call("closeRecv", receive)


@cases(
    "transport",
    [("libgcrypt", "tcp"), ("fastest", "plugin"), ("fastest-chacha", "tcp")],
    [("fastest", "tcp"), ("libgcrypt", "plugin"), ("libgcrypt-chacha", "tcp")],
)
def test_the_plugin_through_rekeys_short_cells_and_reconnects(recording, transport):
    # Seven connections take all that this pool admits, and have too few staging slots for their requests.
    options = {"HUSHRING_POOL_BYTES": "1M", "HUSHRING_SOCKETS": 2, "HUSHRING_THREADS": 2}
    nodes = [recording.node("net", **options | transports.variables(transport)) for _ in range(2)]
    for _ in range(ROUNDS):
        stream(*nodes, 7, SIZES)
        stream(*nodes[::-1], 2, SIZES)
    journal, _ = conclude(recording, nodes, payload=14, routes=int(transport != "tcp"), handshake=1, control=1)
    journal.check_all_opened_was_seen_sealed()


def test_headers_and_keep_alives_through_their_rekeys(recording):
    node = recording.node("net", HUSHRING_TRANSPORT="tcp")
    _, impatient = connected_to_peer(node, Hello(timeout_ms=100))
    stream(node, recording.node("net"), 1, [0] * 2100 * ROUNDS)
    for _ in range(140 * ROUNDS):
        impatient.send_control(impatient.read_control().kind)
    conclude(recording, [node], headers=ROUNDS + 1, control=ROUNDS + 1)


def test_handshakes_that_are_tried_again_or_replayed(recording):
    node = recording.node("net")
    for _ in range(ROUNDS):
        other = Responder(KEY, COMM_ID, Hello())
        connected = node.begin("connect", bytes(other.handle))
        for _ in range(3):
            other.take_socket()[0].close()
        other.accept()
        connected.result()

        handle, listener = node.listen()
        other = Initiator(KEY, Handle.parse(handle), COMM_ID, Hello())
        assert other.greet() == ACCEPTED
        for _ in range(3):
            with other.handle.dial() as replay:
                replay.sendall(other.greeting)
                assert read(replay, 1) == ACCEPTED
        other.join(1)
        node.accept(listener)
    journal, _ = conclude(recording, [node])
    assert len(journal.under("handshake", journal.seals)) == 8 * ROUNDS


@pytest.mark.parametrize("handlers", [True, False], ids=["fork", "_Fork"])
def test_the_plugin_through_aborts_and_forks(recording, handlers):
    sender, receiver = nodes = [recording.node("net", HUSHRING_THREADS=2) for _ in range(2)]
    if not handlers:
        sender.fork_without_handlers()
    for _ in range(ROUNDS):
        sending, receiving = connect(sender, receiver)
        # An empty message needs no staging, which a child lacks. Closing would seal a record too.
        inherited = [("isend", sending, None, 0, None), ("call", "closeSend", sending)]
        for _ in range(2):
            outcomes = sender.in_forked_child(inherited + [("start_afresh", COMM_ID)] * handlers)
            assert [outcome for outcome, _ in outcomes] == ["failed", "returned", *["returned"] * handlers]
        sender.start_afresh(COMM_ID)
        sender.send(sending, b"", b"after the forks")
        assert receiver.receive(receiving, 0, 15) == [b"", b"after the forks"]

        ((region, requests),) = sender.post_many([sending], 8, 4 << 20)
        sender.call("deregMr", sending, region)
        with pytest.raises(Failed):
            sender.wait(*requests)
        sender.call("closeSend", sending)
        stream(sender, receiver, 1, SIZES)
    journal, _ = conclude(recording, nodes, uncounted=ROUNDS * 16 * recording.REKEY_BYTES, payload=14)
    assert len({use.process for use in journal.seals}) == 2 + 2 * ROUNDS * handlers


def test_the_device_engine_through_a_full_mailbox_and_cancelled_jobs(recording):
    # This pool's mailbox has room for 258 jobs, and its staging slots would allow over 300.
    sender = recording.node("net", engine="device", HUSHRING_POOL_BYTES="15M")
    receiver = recording.node("net")
    connections, messages, cancelled = 24, 16, 20
    for _ in range(1 + ROUNDS // 5):
        sending, receiving = connect_many(sender, receiver, connections)
        before = len(recording.journal().seals)
        sender.hold_workers(True)
        posts = sender.post_many(sending, messages, 20)
        # The CPU takes over what finds the mailbox full, and the jobs that have waited too long.
        assert wait_for(lambda start=before: sum(use.on_device for use in recording.journal().seals[start:]) > 258)
        for comm, (region, _) in zip(sending[:cancelled], posts, strict=False):
            sender.call("deregMr", comm, region)
        sender.hold_workers(False)
        sender.wait(*(request for _, requests in posts[cancelled:] for request in requests))
        for comm in receiving[cancelled:]:
            assert receiver.receive(comm, *[20] * messages) == [bytes(20)] * messages
        for send, receive in zip(sending, receiving, strict=True):
            sender.call("closeSend", send)
            receiver.call("closeRecv", receive)
        stream(sender, receiver, 1, [1, 70_000, 0, 32_769])
    journal, counters = conclude(
        recording, [sender, receiver], uncounted=(1 + ROUNDS // 5) * 20 * cancelled * messages, payload=5
    )
    journal.check_all_opened_was_seen_sealed()
    assert counters[0]["sealed_bytes_device"] > 100_000 and counters[0]["helper_bytes"] > 0


@cases(
    "engine, aborts",
    [("libgcrypt", "host", False), ("fastest", "device", True), ("libgcrypt-chacha", "device", False)],
    [("libgcrypt", "host", True), ("fastest", "host", True), ("fastest", "host", False), ("fastest", "device", False)],
)
def test_collnet(recording, engine, aborts):
    nodes = [recording.node("collnet", engine=each, **HEAR) for each in (engine, "host", "host")]
    shapes = [(20_000, UINT32, SUM)] * (5 if engine == "device" else 12) + [(4, UINT32, SUM), (40_000, UINT32, MAX)]
    lives = 2 + ROUNDS // 5 if engine == "device" else 2 * ROUNDS
    for _ in range(lives):
        groups = join(nodes)
        check_allreduces(nodes, groups, shapes)
        if aborts:
            buffers = [node.buffer(group, bytes(20_000)) for node, group in zip(nodes, groups, strict=True)]
            call = ("iallreduce", groups[1], buffers[1], buffers[1], 5000)
            assert nodes[1].in_forked_child([call, ("call", "closeColl", groups[1])])[0][0] == "failed"
            for node, group, buffer in zip(nodes[:2], groups, buffers, strict=False):
                node.iallreduce(group, buffer, buffer, 5000)
            nodes[0].call("deregMr", groups[0], buffers[0][2])
        together(nodes, "call", [("closeColl", group) for group in groups])
    uncounted = lives * (OWN_BYTES + 20_000 * aborts)
    journal, counters = conclude(recording, nodes, uncounted, hear_mask=3)
    journal.check_all_opened_was_seen_sealed()
    assert aborts or all(
        journal.unreported(n.process.pid, c)["masked_bytes"] == 0 for n, c in zip(nodes, counters, strict=True)
    )
    assert {use.on_device for use in journal.under(MASK, journal.keystreams)} == {False, engine == "device"}


def create(recording, nodes, public_keys=None):
    """Gives each node's call that makes a communicator of them all."""
    folder = Path(tempfile.mkdtemp(dir=recording.folder))
    return [("create", rank, len(nodes), folder, public_keys) for rank in range(len(nodes))]


@pytest.mark.parametrize("kind", ["sealed", "parties", "masked", "aggregator", "device"])
def test_the_c_api_through_repeated_plans_forks_and_aborts(recording, aggregator, kind):
    options, public_keys = [{} if kind in ("sealed", "parties") else dict(HEAR) for _ in range(3)], None
    if kind == "parties":
        options = [{"HUSHRING_KEY": encoded(bytes([rank + 1]) * 32)} for rank in range(3)]
        command = [HUSHRING, "pubkey", "/dev/stdin"]
        public_keys = [subprocess.check_output(command, input=each["HUSHRING_KEY"].encode()) for each in options]
    elif kind == "aggregator":
        options = [aggregator(**recording.variables).clients] * 3
    elif kind == "device":
        options[0]["engine"] = "device"
    nodes = [recording.node("api", **each) for each in options]
    size, times, lives = (20_000, 3, 2 + ROUNDS // 5) if kind == "device" else (200_000, 2, 2 * ROUNDS)

    for _, aborts in zip(range(lives), cycle([True, False])):
        together(nodes, "create", [call[1:] for call in create(recording, nodes, public_keys)])
        together(nodes, "allreduces", [(size, times)] * 3)
        together(nodes, "allreduces", [(1000, 4)] * 3)  # these share an epoch
        if aborts and kind != "device":  # CUDA does not survive a fork
            anew = [("allreduces", size, 1), ("end", "comm_destroy")]
            calls = [([*anew, call, *anew],) for call in create(recording, nodes, public_keys)]
            for outcomes in together(nodes, "in_forked_child", calls):
                assert [outcome for outcome, _ in outcomes] == ["failed", *["returned"] * 4]
            together(nodes, "allreduces", [(size, 1)] * 3)
        if aborts:
            together(nodes[:2], "begin_allreduce", [(size,)] * 2)
            nodes[0].end("comm_abort")
        together(nodes, "end", [("comm_destroy",)] * 3)
    streams = {"payload": 4} if kind in ("sealed", "parties") else {"hear_mask": 5, "frames": int(kind == "aggregator")}
    journal, _ = conclude(recording, nodes, lives * OWN_BYTES + lives // 2 * 32_768, **streams)
    journal.check_all_opened_was_seen_sealed()
    assert journal.under(PAYLOAD, journal.seals)
