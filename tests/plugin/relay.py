"""Stands on loopback between the two ends of a connection, and flips one bit."""

import socket
from contextlib import suppress
from dataclasses import replace
from threading import Thread

from peer import PREAMBLE_BYTES, Handle, read, server


class Relay:
    """Flips a bit in the byte at `offset` on socket `number`, counted after the preamble, or in the replies."""

    def __init__(self, number, offset, bit, *, in_replies=False):
        self.place, self.offset, self.mask = (number, in_replies), offset, 1 << bit
        self.server = server()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.shutdown(socket.SHUT_RDWR)
        self.server.close()

    def reroute(self, handle):
        self.target = Handle.parse(handle)
        Thread(target=self.accept, daemon=True).start()
        return bytes(replace(self.target, port=self.server.getsockname()[1]))

    def accept(self):
        with suppress(OSError, EOFError):
            while True:
                near, _ = self.server.accept()
                preamble, far = read(near, PREAMBLE_BYTES), self.target.dial()
                far.sendall(preamble)
                for source, sink in ((near, far), (far, near)):
                    place = (preamble[-1], source is far)
                    Thread(target=self.forward, args=(source, sink, place), daemon=True).start()

    def forward(self, source, sink, place):
        passed = 0
        with suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if place == self.place and 0 <= self.offset - passed < len(data):
                    data[self.offset - passed] ^= self.mask
                passed += len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
