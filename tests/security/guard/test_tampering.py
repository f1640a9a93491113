"""A relay changes, cuts, repeats or drops each part of a guarded conversation. Neither program may read a byte that the
other did not write, nor an orderly end before the last one."""

import contextlib
import select
import socket
import threading

import pytest

from harness.environment import SOAK
from harness.guard import Library, port_of, run
from harness.processes import side_by_side
from harness.waiting import PATIENCE

QUESTION, ANSWER = b"MARKER: the question", b"MARKER: the answer"
UP, DOWN = 0, 1
# The parts of each direction: greeting, Join, a payload's header, the payload, Close.
PARTS = [(208, 32, 32, 32 + len(QUESTION), 32), (208, 43, 32, 32 + len(ANSWER), 32)]
STRIDE = 1 if SOAK else 5


class Relay(threading.Thread):
    """Passes one connection on, part by part. `change` takes a part's direction, number and bytes, and gives the bytes
    to send, and whether to end the connection after them."""

    def __init__(self, port, change):
        super().__init__(daemon=True)
        self.server, self.port, self.change, self.seen = socket.create_server(("127.0.0.1", 0)), port, change, b""
        self.start()

    def run(self):
        with self.server:
            caller = self.server.accept()[0]
        with caller, socket.create_connection(("127.0.0.1", self.port)) as listener, contextlib.suppress(OSError):
            self.forward([caller, listener])

    def forward(self, ends):
        pending, number = [b"", b""], [0, 0]
        # A dropped part leaves both ends waiting, as a silent network does, until the relay ends the connection.
        while ready := select.select(
            ends, [], [], 0.5 if self.change.silences and number[self.change.way] > self.change.part else PATIENCE
        )[0]:
            way = ends.index(ready[0])
            if not (data := ends[way].recv(1 << 16)):
                return ends[1 - way].sendall(pending[way])
            self.seen += data
            pending[way] += data
            while number[way] < len(PARTS[way]) and len(pending[way]) >= (size := PARTS[way][number[way]]):
                part, pending[way] = pending[way][:size], pending[way][size:]
                changed, last = self.change(way, number[way], part)
                number[way] += 1
                ends[1 - way].sendall(changed)
                if last:
                    return None
        return None


class Change:
    def __init__(self, how, way, part, offset=0):
        self.how, self.way, self.part, self.offset, self.history = how, way, part, offset, [[], []]
        self.silences, self.made = how == "drop", False

    def __repr__(self):
        return f"{self.how} at direction {self.way}, part {self.part}, byte {self.offset}"

    def __call__(self, way, number, data):
        self.history[way].append(data)
        if (way, number) != (self.way, self.part):
            return data, False
        self.made, at = True, self.offset
        if self.how == "flip":
            return data[:at] + bytes([data[at] ^ 0x80 >> at % 5]) + data[at + 1 :], False
        if self.how == "repeat":  # the part before, in its place
            return self.history[way][number - 1] + data, False
        if self.how == "reflect":
            return self.history[1 - way][-1] + data, False
        return {"cut": (data[:at], True), "drop": (b"", False), "none": (data, False)}[self.how]


def read(connection):
    """What came, and whether its end was orderly."""
    data = b""
    try:
        while more := connection.recv(1 << 16):
            data += more
    except ConnectionResetError:
        return data, False
    return data, True


def write(connection, data):
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


def converse(library, change):
    # The store's listener, since the relay has a port of its own.
    with library.listen("0.0.0.0") as listener:
        relay = Relay(port_of(listener), change)
        try:
            caller = library.connect(port_of(relay.server))
        except (PermissionError, ConnectionError):
            caller = None
        queued = bool(select.select([listener], [], [], 0)[0])
        # Once the caller's Join is in, it has the key, and only its answer can have been lost.
        assert queued == (change.part > 1 or (change.way, change.part) == (DOWN, 1) or change.how == "none"), change
        assert bool(caller) == (change.part > 1 or change.how == "none"), change
        heard = [None, None]
        if caller:
            write(caller, QUESTION)
        if queued:
            with listener.accept()[0] as accepted:
                accepted.settimeout(PATIENCE)
                heard[UP] = read(accepted)
                write(accepted, ANSWER)
        if caller:
            heard[DOWN] = read(caller)
            caller.close()
    relay.join()
    assert change.made and b"MARKER" not in relay.seen, change
    if change.how == "none":
        assert heard == [(QUESTION, True), (ANSWER, True)]
        return
    data, orderly = heard[change.way] or (b"", False)
    assert not orderly and data == ((QUESTION, ANSWER)[change.way] if change.part == 4 else b""), (change, heard)


def sweep(how):
    library, changes = Library("libtorch_cpu.so"), [Change("none", UP, 0)]
    for way, sizes in enumerate(PARTS):
        for part, size in enumerate(sizes):
            if how in ("flip", "cut"):
                changes += [Change(how, way, part, at) for at in sorted({*range(0, size, STRIDE), 8, 9, 10, size - 1})]
            elif part > 0:
                changes.append(Change(how, way, part))
    side_by_side(lambda change: converse(library, change), changes, 4)
    print(len(changes), "trials")


@pytest.mark.parametrize("how", ["flip", "cut", "repeat", "reflect", "drop"])
def test_no_change_goes_unnoticed(how):
    printed = run(sweep, how)
    print(printed)
    assert "bytes were changed on the way" in printed if how != "cut" else "without an authentic close" in printed
