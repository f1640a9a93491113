"""What programs rely on in a TCP socket. Each function must pass in clear and under the guard alike."""

import asyncio
import errno
import os
import random
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness.guard import (
    EVERYTHING,
    failing,
    fill,
    in_child,
    is_sealed,
    load_guard,
    port_of,
    receive_all,
    receive_exactly,
)
from harness.processes import MIB, free_port
from harness.waiting import PATIENCE, wait_for

sealed = None


def check(name, way):
    global sealed
    sealed = way != "clear"
    if way == "dlopen":
        load_guard(EVERYTHING)
    signal.alarm(4 * int(PATIENCE))
    globals()[name]()


def server(host="127.0.0.1", **options):
    listener = socket.create_server((host, 0), **options)
    assert is_sealed(listener) == sealed
    return listener


def pair():
    with server() as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    assert [is_sealed(end) for end in ends] == [sealed, sealed]
    return ends


def socket_error(connection):
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def names_and_options():
    listener = server()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    client.bind(("127.0.0.2", 0))
    bound = client.getsockname()
    client.connect(listener.getsockname())
    accepted, peer = listener.accept()
    assert peer == accepted.getpeername() == client.getsockname() == bound
    assert client.getpeername() == accepted.getsockname() == listener.getsockname()
    assert client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == 1
    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 77)
    assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 77
    assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) == 1
    copy = socket.socket(fileno=os.dup(client.fileno()))
    assert (copy.family, copy.proto, copy.getpeername()) == (socket.AF_INET, socket.IPPROTO_TCP, client.getpeername())
    with failing(errno.EISCONN):
        client.connect(listener.getsockname())
    with failing(errno.ENOTCONN):
        listener.getpeername()
    listener.listen(5)


def both_families_and_the_wildcard():
    if not socket.has_dualstack_ipv6():
        return
    listener = server("::", family=socket.AF_INET6, dualstack_ipv6=True)
    for host, seen in (
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("0.0.0.0", "::ffff:127.0.0.1"),
        ("::", "::1"),
    ):
        client = socket.create_connection((host, port_of(listener)))
        accepted, peer = listener.accept()
        assert peer[:2] == (seen, client.getsockname()[1])
        client.sendall(b"x")
        assert accepted.recv(1) == b"x"


def connects_are_accepted_later_and_in_order():
    listener = server(backlog=1000)
    clients = [socket.create_connection(listener.getsockname()) for _ in range(400)]
    for number, client in enumerate(clients):
        client.sendall(b"%d" % number)
        client.close()
    for number in range(len(clients)):
        with listener.accept()[0] as accepted:
            assert receive_all(accepted) == b"%d" % number
            assert accepted.getsockname() == listener.getsockname()


def connect_that_does_not_block():
    listener = server()
    client = socket.socket()
    client.setblocking(False)
    assert client.connect_ex(listener.getsockname()) == errno.EINPROGRESS
    assert select.select([], [client], [], PATIENCE)[1] and socket_error(client) == 0
    assert select.select([listener], [], [], 0)[0], "writable before it was queued"
    assert [client.connect_ex(listener.getsockname()) for _ in range(2)] == [0, errno.EISCONN]
    with failing(errno.EAGAIN):
        client.recv(1)
    client.send(b"x")
    assert listener.accept()[0].recv(9) == b"x"


def refusal_and_another_try_on_the_same_socket():
    address = ("127.0.0.1", free_port())
    blocking, polled = socket.socket(), socket.socket()
    blocking.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with failing(errno.ECONNREFUSED):
        blocking.connect(address)
    polled.setblocking(False)
    assert polled.connect_ex(address) == errno.EINPROGRESS
    assert select.select([], [polled], [], PATIENCE)[1]
    assert [socket_error(polled), socket_error(polled)] == [errno.ECONNREFUSED, 0]

    listener = socket.create_server(address)
    blocking.connect(address)
    assert is_sealed(blocking) == sealed and blocking.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == 1
    blocking.sendall(b"x")
    assert listener.accept()[0].recv(1) == b"x"


def epoll_registered_first():
    listener, client, watch = socket.socket(), socket.socket(), select.epoll()
    watch.register(listener, select.EPOLLIN)
    watch.register(client, select.EPOLLIN | select.EPOLLOUT)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    client.connect(listener.getsockname())
    assert dict(watch.poll(PATIENCE)) == {listener.fileno(): select.EPOLLIN, client.fileno(): select.EPOLLOUT}
    accepted = listener.accept()[0]
    watch.modify(client, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
    assert watch.poll(0.05) == []
    accepted.sendall(b"x")
    assert watch.poll(PATIENCE) == [(client.fileno(), select.EPOLLIN)]
    assert watch.poll(0.05) == []
    accepted.shutdown(socket.SHUT_WR)
    assert watch.poll(PATIENCE) == [(client.fileno(), select.EPOLLIN | select.EPOLLRDHUP)]
    client.close()
    assert watch.poll(0.05) == []


def half_close():
    client, accepted = pair()
    client.sendall(b"question")
    client.shutdown(socket.SHUT_WR)
    with failing(errno.EPIPE):
        client.send(b"x")
    assert receive_all(accepted) == b"question"
    answer = random.Random(1).randbytes(5 * MIB)
    threading.Thread(target=lambda: (accepted.sendall(answer), accepted.close())).start()
    assert receive_all(client) == answer


def close_delivers_all_to_a_reader_that_half_closes_late():
    client, accepted = pair()
    size = fill(client)
    client.close()
    time.sleep(0.1)
    accepted.shutdown(socket.SHUT_WR)
    assert len(receive_all(accepted)) == size


def resets():
    client, accepted = pair()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.sendall(b"last")
    client.close()
    assert receive_exactly(accepted, 4) == b"last"
    with failing(errno.ECONNRESET):
        accepted.recv(1)

    client, accepted = pair()
    accepted.sendall(b"never read")
    assert select.select([client], [], [], PATIENCE)[0]
    client.close()
    with failing(errno.ECONNRESET):
        accepted.recv(1)


def writing_to_a_closed_peer_fails():
    client, accepted = pair()
    accepted.close()
    assert client.recv(1) == b""
    with failing(errno.EPIPE, errno.ECONNRESET):
        for _ in range(int(PATIENCE) * 100):
            client.sendall(b"x")
            time.sleep(0.01)


def a_reset_wakes_a_writer_that_does_not_read():
    client, accepted = pair()
    fill(client), fill(accepted)
    accepted.close()
    with failing(errno.EPIPE, errno.ECONNRESET):
        for _ in range(100):
            client.sendall(bytes(MIB))


def time_outs():
    listener, client = server(), socket.socket()
    brief = struct.pack("ll", 0, 50_000)
    for end in (listener, client):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, brief)
    with failing(errno.EAGAIN):
        listener.accept()
    client.connect(listener.getsockname())
    for end in (client, accepted := listener.accept()[0]):
        with failing(errno.EAGAIN):
            end.recv(1)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, brief)
    with failing(errno.EAGAIN):
        for _ in range(1000):
            client.sendall(bytes(MIB))
    accepted.close()


def closing_a_listener_frees_its_port_at_once():
    address = ("127.0.0.1", free_port())
    for _ in range(50):
        socket.create_server(address).close()
    with failing(errno.ECONNREFUSED):
        socket.create_connection(address)


def shutdown_wakes_accept():
    listener = server()
    threading.Timer(0.05, listener.shutdown, [socket.SHUT_RDWR]).start()
    with failing(errno.EINVAL):
        listener.accept()


def a_child_uses_what_it_inherits():
    listener, (client, accepted) = server(), pair()

    def child():
        assert accepted.getpeername() == client.getsockname()
        accepted.sendall(b"inherited")
        late, peer = listener.accept()
        assert late.getpeername() == peer
        late.sendall(b"accepted")
        own, other = pair()
        own.sendall(b"its own")
        assert other.recv(9) == b"its own"

    process = in_child(child)
    accepted.close()
    assert receive_all(socket.create_connection(listener.getsockname())) == b"accepted"
    assert receive_all(client) == b"inherited"
    assert os.waitpid(process, 0)[1] == 0


def children_that_end_or_exec_leave_the_parent_alone():
    client, accepted = pair()
    assert os.waitpid(in_child(lambda: None), 0)[1] == 0
    listing = subprocess.run(["ls", "-l", "/proc/self/fd"], close_fds=False, capture_output=True, text=True).stdout
    assert "socket:" not in listing and "eventpoll" not in listing
    with failing(errno.ENOENT):
        subprocess.run(["/no/such/program"])
    with failing(errno.ENOENT):
        os.execv("/no/such/program", ["program"])
    client.sendall(b"x")
    assert accepted.recv(1) == b"x"


def a_lingering_child_does_not_hide_its_parents_death():
    listener = server()
    hold, release = os.pipe()

    def parent():
        connection = socket.create_connection(listener.getsockname())
        in_child(lambda: (connection.close(), os.close(release), os.read(hold, 1)))
        os.kill(os.getpid(), signal.SIGKILL)

    process = in_child(parent)
    accepted = listener.accept()[0]
    os.waitpid(process, 0)
    assert select.select([accepted], [], [], PATIENCE)[0]
    os.close(release)


def forks_amid_connects():
    listener, stop = server(), threading.Event()
    pair()  # Python imports a codec at its first connect, and a child that is forked meanwhile would wait for that lock

    def churn():
        while not stop.is_set():
            with socket.create_connection(listener.getsockname()), listener.accept()[0]:
                pass

    with ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        try:
            for _ in range(30):
                assert os.waitpid(in_child(pair), 0)[1] == 0
        finally:
            stop.set()
        churning.result()


def descriptors_and_threads_stay_flat():
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    listener = server()
    before = held()
    ends = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(300)]
    assert held()[1] == before[1]
    assert max(end.fileno() for both in ends for end in both) < 700, "select() must still take them"
    for number, (client, accepted) in enumerate(ends):
        if number % 2:
            client.close()
            assert accepted.recv(1) == b""
        else:
            accepted.close()
    del ends, client, accepted
    wait_for(lambda: held() == before)


def seeded_traffic_both_ways():
    """Writes and reads of all sizes on several connections at once, with pauses that fill and empty the buffers."""

    def send(end, seed):
        chance = random.Random(seed)
        data = memoryview(chance.randbytes(3 * MIB))
        while data:
            data = data[end.send(data[: int(2 ** chance.uniform(0, 20))]) :]
        end.shutdown(socket.SHUT_WR)

    def receive(end, seed):
        chance, data = random.Random(-seed), bytearray()
        while more := end.recv(int(2 ** chance.uniform(0, 20))):
            data += more
            time.sleep(0.02 * (chance.random() < 0.02))
        assert data == random.Random(seed).randbytes(3 * MIB), f"seed {seed}"

    with ThreadPoolExecutor(16) as threads:
        work = []
        for seed in range(1, 9, 2):
            a, b = pair()
            jobs = (send, a, seed), (receive, b, seed), (send, b, seed + 1), (receive, a, seed + 1)
            work += [threads.submit(*job) for job in jobs]
    for each in work:
        each.result()


def asyncio_streams():
    async def answer(reader, writer):
        writer.write((await reader.read())[::-1])
        writer.close()

    async def ask(address, question):
        reader, writer = await asyncio.open_connection(*address)
        assert is_sealed(writer.get_extra_info("socket")) == sealed
        writer.write(question)
        writer.write_eof()
        assert await reader.read() == question[::-1]

    async def main():
        address = (await asyncio.start_server(answer, "127.0.0.1", 0)).sockets[0].getsockname()
        await asyncio.gather(*(ask(address, random.Random(size).randbytes(size * 9973)) for size in range(40)))

    asyncio.run(main())


ALL = [
    names_and_options,
    both_families_and_the_wildcard,
    connects_are_accepted_later_and_in_order,
    connect_that_does_not_block,
    refusal_and_another_try_on_the_same_socket,
    epoll_registered_first,
    half_close,
    close_delivers_all_to_a_reader_that_half_closes_late,
    resets,
    writing_to_a_closed_peer_fails,
    a_reset_wakes_a_writer_that_does_not_read,
    time_outs,
    closing_a_listener_frees_its_port_at_once,
    shutdown_wakes_accept,
    a_child_uses_what_it_inherits,
    children_that_end_or_exec_leave_the_parent_alone,
    a_lingering_child_does_not_hide_its_parents_death,
    forks_amid_connects,
    descriptors_and_threads_stay_flat,
    seeded_traffic_both_ways,
    asyncio_streams,
]
