"""`hushring aggregate`, with clients of the test's own and with the library's."""

import os
import random
import re
import select
import signal
import socket
import time
from contextlib import suppress

import numpy as np
import pytest

from harness.abi import INT32, SUM
from harness.keys import keygen, read_key
from harness.paths import HUSHRING
from harness.processes import descriptors, status
from harness.protocol.frames import FRAME_BYTES, JOIN, KEEP_ALIVE, MASKED, PREAMBLE, UINT32_SUM, Aborted, Client, team
from harness.protocol.peer import ACCEPTED, NOT_AUTHENTIC, read
from harness.waiting import wait_for

HFP_FLOAT32 = 13


@pytest.fixture
def aggregate(start_program, port):
    """Starts the server at `port`. Whatever a test does to it, it must end cleanly at a signal."""
    servers = []

    def call(*arguments, **variables):
        command = [HUSHRING, "aggregate", "--listen", f"127.0.0.1:{port}", *arguments]
        servers.append(start_program(*command, HUSHRING_KEY_FILE="", **variables))
        assert f"aggregating on 127.0.0.1:{port}" in servers[-1].stdout.readline()
        return servers[-1]

    yield call
    for server in servers:
        server.terminate()
        assert server.wait(60) == 0


def words(*values):
    return np.array(values, "u4").tobytes()


def check_it_adds(clients):
    for member, client in enumerate(clients):
        client.contribute(words(member, 0xFFFFFFFF))
    count = len(clients)
    assert [client.total() for client in clients] == [words(count * (count - 1) // 2, 2**32 - count)] * count


def test_it_listens_on_loopback_unless_told_otherwise(hushring):
    assert re.search(r"--listen HOST:PORT.*127\.0\.0\.1:29700", hushring("aggregate", "--help"))


@pytest.mark.parametrize("flag, value", [("--listen", "7"), ("--memory", "lots"), ("--memory", "1M")])
def test_bad_arguments_are_named(start_program, flag, value):
    process = start_program(HUSHRING, "aggregate", flag, value)
    assert f'{flag} is "{value}"' in process.communicate(timeout=60)[0] and process.returncode == 1


def test_teams_do_not_wait_for_each_other(aggregate, port):
    aggregate()
    stuck, moving = team(port, 2), team(port, 5)
    stuck[0].contribute(words(1))
    for _ in range(100):
        check_it_adds(moving)
    stuck[1].contribute(words(2))
    assert [client.total() for client in stuck] == [words(3)] * 2


def test_what_rounds_is_added_in_one_order_whoever_comes_first(aggregate, port):
    aggregate()
    clients, chance, totals = team(port, 4), random.Random(1), set()
    # Exponents that are close, so that every addition rounds.
    lanes = [words(*(chance.getrandbits(22) | 0x40000000 for _ in range(1000))) for _ in clients]
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]):
        for member in order:
            clients[member].contribute(lanes[member], HFP_FLOAT32 << 8)
            time.sleep(0.01)
        totals |= {client.total() for client in clients}
    assert len(totals) == 1
    for client, other in zip(clients, lanes[::-1], strict=True):
        client.contribute(other, HFP_FLOAT32 << 8)
    assert clients[0].total() not in totals  # so the order does matter


def test_a_member_that_runs_ahead_is_held_back(aggregate, port):
    server = aggregate()
    fast, slow = team(port, 2, timeout_ms=800)
    before, unsent, frames = status(server, "VmHWM"), b"", 0
    fast.socket.setblocking(False)
    while select.select([], [fast.socket], [], 0.3)[1]:
        if not unsent:
            unsent = fast.frame(MASKED, words(frames) * (FRAME_BYTES // 4), segments=UINT32_SUM)
            frames += 1
        assert frames < 2000
        with suppress(BlockingIOError):
            unsent = unsent[fast.socket.send(unsent) :]
    assert status(server, "VmHWM") - before < 4 << 20
    fast.socket.settimeout(60)
    assert fast.next_frame()[0].kind == KEEP_ALIVE
    for frame in range(frames - 1):
        slow.contribute(words(1) * (FRAME_BYTES // 4))
        assert slow.total() == fast.total() == words(frame + 1) * (FRAME_BYTES // 4)


def test_a_member_may_leave_once_it_has_its_totals(aggregate, port):
    aggregate()
    early, late = team(port, 2)
    for client in (early, late):
        client.contribute(words(4))
    assert early.total() == words(8)
    early.socket.close()
    time.sleep(0.05)
    assert late.total() == words(8)
    late.contribute(words(1))
    with pytest.raises(Aborted, match="node 0 has left"):
        late.total()


@pytest.mark.parametrize(
    "misdeed, reason",
    [
        (lambda client: client.socket.sendall(os.urandom(64)), "failed authentication"),
        (lambda client: client.send(MASKED, size=1 << 40), "over its limit"),
        (lambda client: client.contribute(b""), "holds no codewords"),
        (lambda client: client.send(JOIN), "holds no codewords"),
        (lambda client: client.contribute(b"12345"), "within a codeword"),
        (lambda client: client.contribute(words(1), 0xFF00), "node 1"),
        (lambda client: client.contribute(words(1), UINT32_SUM | 0xFF), "node 1"),
        (lambda client: client.contribute(words(1, 2)), "disagree"),
        (lambda client: client.contribute(words(1), tag=1), "disagree"),
        (lambda client: (client.send(MASKED, b"12", size=4), client.socket.close()), "node 1 has left"),
    ],
)
def test_a_bad_member_ends_only_its_own_team(aggregate, port, misdeed, reason):
    aggregate()
    (good, bad), others = team(port, 2), team(port, 2)
    good.contribute(words(1))
    misdeed(bad)
    with pytest.raises(Aborted, match=reason):
        good.total()
    check_it_adds(others)
    check_it_adds(team(port, 3))


def test_it_outlives_junk_and_idle_sockets(aggregate, port):
    aggregate()
    chance, idle, running = random.Random(2), [], team(port, 2)
    for attempt in range(200):
        idle.append(socket.create_connection(("127.0.0.1", port)))
        idle[-1].sendall(PREAMBLE[: attempt % 40] + chance.randbytes(chance.choice([0, 1, 240, 5000])))
    idle += [Client(port, bytes(16), 0, 2, join=False).socket for _ in range(5)]
    for member, members, timeout in ((2, 2, 100), (0, 0, 100), (0, 1 << 31, 100), (0, 2, 0)):
        with pytest.raises(Aborted, match="the limits are"):
            Client(port, bytes(16), member, members, timeout_ms=timeout).receive()
    check_it_adds(running)
    check_it_adds(team(port, 2))


def test_any_combination_is_computed_or_refused(aggregate, port):
    aggregate()
    chance, computed = random.Random(3), 0
    clients = team(port, 2)
    for kind in range(26):
        for op in chance.sample(range(11), 4):
            for client in clients:
                with suppress(OSError):
                    client.contribute(chance.randbytes(1024), kind << 8 | op)
            try:
                assert clients[0].total() == clients[1].total()
                computed += 1
            except Aborted:
                clients = team(port, 2)
    assert 20 < computed < 80


def test_a_place_is_taken_once_and_an_incomplete_team_expires(aggregate, port):
    aggregate(HUSHRING_TIMEOUT=1)
    first = Client(port, bytes(16), 0, 2)
    for member, members in ((0, 2), (1, 3)):
        with pytest.raises(Aborted, match="no place"):
            Client(port, bytes(16), member, members).receive()
    with pytest.raises(Aborted, match="only 1 of 2 nodes came"):
        first.receive()


def test_memory_is_bounded_and_comes_back(aggregate, port):
    aggregate("--memory", "5M")
    teams = [team(port, 2), team(port, 2)]
    with pytest.raises(Aborted, match=r"full.*--memory"):
        team(port, 2)
    leaving, staying = teams.pop()
    leaving.socket.close()
    staying.contribute(words(1))
    with pytest.raises(Aborted):
        staying.total()
    assert staying.socket.recv(1) == b""
    check_it_adds(team(port, 2))


def test_a_key_keeps_strangers_and_replays_out(aggregate, port, masked_job, tmp_path):
    key = read_key(keygen(tmp_path / "aggregator.key"))
    aggregate(HUSHRING_AGGREGATOR_KEY_FILE=tmp_path / "aggregator.key")
    assert Client(port, bytes(16), 0, 2).verdict == NOT_AUTHENTIC

    first = Client(port, bytes(16), 0, 2, key=key, join=False)
    with socket.create_connection(("127.0.0.1", port)) as replay:
        joining = first.frame(JOIN)
        replay.sendall(first.opening + joining)
        assert read(replay, 1) == ACCEPTED
        first.socket.sendall(joining)
        clients = [first, Client(port, bytes(16), 1, 2, key=key)]
        assert [client.receive()[0].kind for client in clients] == [JOIN] * 2
        check_it_adds(clients)

    stranger, member = masked_job(port), masked_job(port, HUSHRING_AGGREGATOR_KEY_FILE=tmp_path / "aggregator.key")
    for job in (stranger, member):
        job.begin((INT32, SUM, 1, [words(1), words(2)]))
    assert all(code and "HUSHRING_AGGREGATOR_KEY_FILE" in text for ((code, text, _),) in stranger.answers())
    assert member.answers() == [[(0, "", words(3))]] * 2


def test_jobs_share_it_and_one_that_is_killed_harms_no_other(aggregate, port, masked_job):
    server = aggregate()
    before = descriptors(server)
    count = 100_000
    killed, *jobs = (masked_job(port) for _ in range(3))
    killed.begin(*[(INT32, SUM, count, [words(1) * count] * 2)] * 2000)
    while len(os.listdir(f"/proc/{server.pid}/task")) < 3:  # until it has a team
        assert killed.process.poll() is None
        time.sleep(0.005)
    for value, job in enumerate(jobs):
        job.begin(*[(INT32, SUM, count, [words(value) * count] * 3)] * 5)
    killed.process.send_signal(signal.SIGKILL)
    for value, job in enumerate(jobs):
        assert job.answers() == [[(0, "", words(3 * value) * count)] * 5] * 3
    assert wait_for(lambda: descriptors(server) == before, 30), "it has kept sockets"


def test_an_absent_server_is_named(port, masked_job):
    job = masked_job(port, HUSHRING_TIMEOUT=2)
    job.begin((INT32, SUM, 1, [words(1), words(2)]))
    assert all(f"aggregator 127.0.0.1:{port}: Connection refused" in text for ((_, text, _),) in job.answers())
