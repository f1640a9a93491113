"""The network between the ends of a trial. It cuts each stream into chunks, and lets a manipulation have some."""

import ctypes
import os
import select
import socket
import struct
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from threading import Event
from typing import NamedTuple

from harness.protocol.peer import PREAMBLE_BYTES, UNKNOWN_LISTENER

LOOPBACK = "127.0.0.1"
NET, AGGREGATOR = "net", "aggregator"  # in place of a lane
LISTENER_ID = slice(10, 26)  # in a preamble


class Connection(NamedTuple):
    sender: int  # a rank, or a number among connections that are otherwise alike
    lane: int | str


class Wire(NamedTuple):
    """One direction of one socket."""

    connection: Connection
    socket: int
    back: bool = False

    def __str__(self):
        return f"{self.connection.sender}/{self.connection.lane} socket {self.socket}{' back' * self.back}"


def listens_here(port):
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            probe = socket.socket(fileno=int(name))
            try:
                if probe.getsockname() == (LOOPBACK, port) and probe.getsockopt(
                    socket.SOL_SOCKET, socket.SO_ACCEPTCONN
                ):
                    return True
            finally:
                probe.detach()
    return False


def prepared(end):
    end.setblocking(False)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # or TIME_WAIT uses up the ports
    return end


class Flow:
    """The bytes on a wire. A manipulation may `send` others, and set the fields of the second paragraph."""

    def __init__(self, relay, wire, port, source, sink):
        self.relay, self.wire, self.port, self.source, self.sink = relay, wire, port, source, sink
        self.sizes = [chunk.size for chunk in relay.layout.get(wire, ())]
        self.received, self.chunks, self.taken = bytearray(), [], 0
        self.out, self.delivered = bytearray(), bytearray()
        self.ended = self.shut = False
        self.opposite = None

        self.into = self.out  # where `send` puts bytes
        self.spliced = bytearray()  # what is delivered behind `out`
        self.behind_next = b""
        self.due, self.pace = 0, 0  # when the next byte may go, and the seconds for each

    def send(self, data):
        self.into += data

    def release(self):
        """Ends a stall, and delivers what it held back."""
        if self.into is not self.out:
            self.out += self.into
            self.into = self.out

    def came_too_early(self):
        """Whether the port turned this socket away for want of a listener, and so read only its preamble."""
        intact = self.delivered.startswith(self.received[:PREAMBLE_BYTES])
        return intact and self.opposite.received.startswith(UNKNOWN_LISTENER)

    def hang_up(self):
        for flow in (self, self.opposite):
            flow.ended = True

    def read(self):
        try:
            data = self.source.recv(1 << 20)
        except OSError:
            data = b""
        self.ended |= not data
        self.receive(data)

    def receive(self, data):
        self.received += data
        while len(self.chunks) < len(self.sizes):
            index, start = len(self.chunks), sum(map(len, self.chunks))
            end, wanted = start + self.sizes[index], self.relay.wants(self.wire, index)
            if len(self.received) < end:
                if (wanted or self.behind_next) and not self.ended:
                    return
                break
            self.chunks.append(bytes(self.received[start:end]))
            chunk, held = bytes(self.received[self.taken : end]), self.behind_next
            self.taken, self.behind_next = end, b""
            (partial(self.relay.on_chunk, self) if wanted else self.send)(chunk)
            self.send(held)
            if self.ended:
                return
        self.send(self.received[self.taken :])
        self.taken = len(self.received)

    def write(self):
        if (queue := self.out or self.spliced) and time.monotonic() >= self.due:
            try:
                count = self.sink.send(queue[:1] if self.pace else queue)
            except BlockingIOError:
                return
            except OSError:
                count = len(queue)
            self.delivered += queue[:count]
            del queue[:count]
            self.due = time.monotonic() + self.pace
        if self.ended and not self.out and self.into is self.out and not self.shut:
            self.shut = True
            with suppress(OSError):
                self.sink.shutdown(socket.SHUT_WR)


class Relay:
    """Takes all of this process's connections (see detour.c), and forwards them only to this process or `server`.

    `name(port, listener id)` gives a socket's Connection. If `wants(wire, index)`, that chunk goes to `on_chunk(flow,
    bytes)` instead of on its way. `meter` is told how long each wait took.
    """

    def __init__(self, layout, name, wants, on_chunk, server, meter):
        self.layout, self.name, self.wants, self.on_chunk, self.server = layout, name, wants, on_chunk, server
        self.meter = meter
        self.listener = socket.create_server((LOOPBACK, 0))
        ctypes.c_int.in_dll(ctypes.CDLL(None), "detourPort").value = self.listener.getsockname()[1]
        self.unidentified, self.flows, self.sockets = {}, [], [self.listener]
        self.attempts = Counter()  # handshakes that each connection has begun
        self.answered = Event()  # a listener's port has answered a handshake, or hung up on one
        self.splices = defaultdict(bytearray)  # for each wire, the bytes of the wire that it is spliced with

    def close(self):
        for each in self.sockets:
            each.close()

    def recording(self):
        """The chunks on each wire, and then whatever followed them."""
        return {flow.wire: [*flow.chunks, bytes(flow.received[sum(flow.sizes) :])] for flow in self.flows}

    def dial(self, port):
        if port != self.server and not listens_here(port):
            return None
        self.sockets.append(far := socket.socket())
        far.bind(("127.2.0.1", 0))
        return prepared(far) if far.connect_ex((LOOPBACK, port)) == 0 else None

    def inject(self, port, data):
        """Sends `data` on a new socket of the relay's own."""
        if far := self.dial(port):
            self.flows.append(flow := Flow(self, None, port, far, far))
            flow.send(data)
            flow.into = bytearray()  # for the answers

    def injecting(self):
        return any(not flow.wire and not flow.ended for flow in self.flows)

    def admit(self, near):
        try:
            data = near.recv(1 << 20)
        except OSError:
            data = b""
        port = self.unidentified.pop(near)
        if len(data) < PREAMBLE_BYTES or not (far := self.dial(port)):  # the library writes an opening in one piece
            return near.close()
        wire = Wire(self.name(port, data[LISTENER_ID]), data[PREAMBLE_BYTES - 1])
        self.attempts[wire.connection] += wire.socket == 0
        there, back = Flow(self, wire, port, near, far), Flow(self, wire._replace(back=True), port, far, near)
        there.opposite, back.opposite = back, there
        self.flows += there, back
        there.receive(data)

    def step(self, seconds):
        """Waits that long for bytes, and forwards them. Gives whether any came."""
        readers = {flow.source: flow for flow in self.flows if not flow.ended}
        began = time.monotonic()
        ready, _, _ = select.select([self.listener, *self.unidentified, *readers], [], [], seconds)
        self.meter.slept(seconds, time.monotonic() - began)
        for each in ready:
            if each is self.listener:
                near, (source, _) = self.listener.accept()
                self.sockets.append(prepared(near))
                self.unidentified[near] = int.from_bytes(socket.inet_aton(source)[2:], "big")
            elif each in self.unidentified:
                self.admit(each)
            elif not readers[each].ended:
                readers[each].read()
                if readers[each].wire and readers[each].wire.back:
                    self.answered.set()
        for flow in self.flows:
            flow.write()
        return bool(ready)
