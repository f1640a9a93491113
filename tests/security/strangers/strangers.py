"""Strangers of every kind, at a loopback port of a process that the test has started."""

import itertools
import os
import random
import resource
import socket
import struct
from collections import deque
from contextlib import suppress
from threading import Event, Thread

from harness.environment import SOAK
from harness.namespaces import OWN_NETWORK
from harness.protocol.peer import HASH_BYTES, HEADER_BYTES, MAGIC, NOISE_BYTES, PATIENCE
from harness.waiting import until

EACH = 500 if SOAK else 100  # of a kind
MOST_OPEN = min(6000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 3)
HTTP = b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a health check\r\n\r\n"


def listening_sockets():
    """Yields each listening socket's port, queue length and inode. /proc/net/tcp is too slow to poll."""
    sock_diag, by_family, dump, listening = 4, 20, 0x301, 1 << 10
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, sock_diag) as kernel:
        kernel.send(struct.pack("IHH8xBB2xI48x", 72, by_family, dump, socket.AF_INET, socket.IPPROTO_TCP, listening))
        answer = b""
        while True:
            answer = answer or kernel.recv(1 << 16)
            length, kind = struct.unpack_from("IH", answer)
            if kind != by_family:
                return
            port, queued, inode = struct.unpack_from("20xH50xI8xI", answer)
            yield socket.ntohs(port), queued, inode
            answer = answer[length:]


def backlogs(process):
    """For each port that the process listens on, how many connections it has yet to accept."""
    own = set()
    for descriptor in os.scandir(f"/proc/{process.pid}/fd"):
        with suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    return {port: queued for port, queued, inode in listening_sockets() if f"socket:[{inode}]" in own}


def dial(port, data=b""):
    stranger = socket.create_connection(("127.0.0.1", port), PATIENCE)
    with suppress(ConnectionError):
        stranger.sendall(data)
    return stranger


class Strangers:
    """Connections without the key. EACH of every kind are made on entering the `with` block, and more until it ends.

    `listener` is a listener id that they have learnt. `opening` is a real peer's first bytes, by default a preamble.
    """

    def __init__(self, process, port, listener=bytes(16), opening=None):
        self.process, self.port, self.listener = process, port, listener
        self.opening = opening or MAGIC + listener + b"\0"
        self.rng, self.count = random.Random(0), 0
        self.open, self.trickling = deque(), deque(maxlen=EACH)
        self.kinds = [
            self.junk,
            self.http,
            self.half_closed,
            self.reset,
            self.unknown_listener,
            self.other_version,
            self.forged_handshake,
            self.forged_join,
        ]
        self.kinds += [self.stalled, self.slow, self.silent]
        self.stopping = Event()
        self.thread = Thread(target=self.keep_connecting)

    def dial(self, data=b""):
        self.open.append(dial(self.port, data))
        self.count += 1
        if len(self.open) > MOST_OPEN:
            self.open.popleft().close()
        return self.open[-1]

    def part_of_an_opening(self):
        return self.opening[: self.rng.randint(1, len(self.opening))]

    def junk(self):
        self.dial(self.rng.randbytes(self.rng.choice((1, 26, 27, 267, 5000))))

    def http(self):
        self.dial(HTTP)

    def silent(self):
        self.dial()

    def stalled(self):
        self.dial(self.part_of_an_opening())

    def slow(self):
        self.trickling.append((self.dial(self.opening[:1]), iter(self.opening[1:])))

    def half_closed(self):
        with suppress(OSError):
            self.dial(self.part_of_an_opening()).shutdown(socket.SHUT_WR)

    def reset(self):
        with self.dial(self.part_of_an_opening()) as stranger:
            stranger.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def unknown_listener(self):
        self.dial(MAGIC + self.rng.randbytes(16) + b"\0" + self.rng.randbytes(NOISE_BYTES))

    def other_version(self):
        self.dial(b"hushring\1" + self.rng.randbytes(self.rng.choice((1, 18, 5000))))

    def forged_handshake(self):
        self.dial(MAGIC + self.listener + b"\0" + self.rng.randbytes(NOISE_BYTES))

    def forged_join(self):
        number = bytes([self.rng.choice((1, 8, 255))])
        self.dial(MAGIC + self.listener + number + self.rng.randbytes(HASH_BYTES + HEADER_BYTES))

    def connect_many(self, *kinds):
        """Makes EACH connections of these kinds, and waits until the process has emptied its accept queue."""
        for kind in kinds:
            for _ in range(EACH):
                kind()
            until(lambda: backlogs(self.process)[self.port] == 0)

    def keep_connecting(self):
        for kind in itertools.islice(itertools.cycle(self.kinds), 100_000):
            if self.stopping.wait(0.001):
                return
            try:
                kind()
            except ConnectionError:
                if not OWN_NETWORK:
                    return  # the port has closed, and may next be another program's
            if self.trickling:
                self.trickling.rotate()
                stranger, rest = self.trickling[0]
                with suppress(OSError):
                    stranger.send(bytes(itertools.islice(rest, 1)))

    def __enter__(self):
        if self.port in backlogs(self.process):
            self.connect_many(*self.kinds)
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.thread.join()
        self.close()
        print(f"{self.count} strangers came to a port")

    def close(self):
        while self.open:
            self.open.pop().close()
