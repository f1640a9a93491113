"""Both ends of the aggregator's protocol, written from protocol.md alone."""

import os
import socket
import struct

from noise.connection import NoiseConnection

from harness.protocol.peer import (
    ABORT,
    ACCEPTED,
    HEADER_BYTES,
    JOIN,
    KEEP_ALIVE,
    MAGIC,
    NOISE_BYTES,
    PATIENCE,
    Header,
    Stream,
    read,
)

MASKED, FRAME_BYTES = 6, 65536
NO_KEY, PREAMBLE = b"\xff" * 32, MAGIC + bytes(17)
APPLICATION = struct.Struct(">16sIII164x")
UINT32_SUM = 3 << 8


class Aborted(Exception):
    pass


class End:
    def __init__(self, connection, key, initiator):
        self.socket = connection
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.noise = NoiseConnection.from_name(b"Noise_NNpsk0_25519_AESGCM_SHA256")
        (self.noise.set_as_initiator if initiator else self.noise.set_as_responder)()
        self.noise.set_psks(key)
        self.noise.set_prologue(MAGIC + b"\5" + bytes(16 + 8))
        self.noise.start_handshake()

    def derive_streams(self):
        state = self.noise.noise_protocol
        self.out = Stream(state.cipher_state_encrypt.k, "hushring frames", 2)
        self.into = Stream(state.cipher_state_decrypt.k, "hushring frames", 2)

    def frame(self, kind, body=b"", **fields):
        return self.out.seal_header(Header(kind, **{"size": len(body)} | fields)) + body

    def send(self, kind, body=b"", **fields):
        self.socket.sendall(self.frame(kind, body, **fields))

    def next_frame(self):
        header = self.into.open_header(read(self.socket, HEADER_BYTES))
        return header, read(self.socket, header.size)

    def receive(self):
        """Gives the next frame that is no keep-alive."""
        for _ in range(1000):
            header, body = self.next_frame()
            if header.kind == ABORT:
                raise Aborted(body.decode())
            if header.kind != KEEP_ALIVE:
                return header, body
        raise AssertionError("only keep-alives came")


class Client(End):
    def __init__(self, port, team, member, members, key=NO_KEY, timeout_ms=60_000, join=True):
        super().__init__(socket.create_connection(("127.0.0.1", port)), key, True)
        application = APPLICATION.pack(team, members, member, timeout_ms)
        self.opening = PREAMBLE + self.noise.write_message(application)
        self.socket.sendall(self.opening)
        self.verdict = read(self.socket, 1)
        if self.verdict == ACCEPTED:
            self.noise.read_message(read(self.socket, 48))
            self.derive_streams()
            if join:
                self.send(JOIN)

    def contribute(self, lanes, combination=UINT32_SUM, tag=0):
        self.send(MASKED, lanes, segments=combination, tag=tag)

    def total(self):
        header, lanes = self.receive()
        assert header.kind == MASKED
        return lanes


def team(port, members, **options):
    name = os.urandom(16)
    clients = [Client(port, name, member, members, **options) for member in range(members)]
    assert all(client.receive()[0] == Header(JOIN) for client in clients)
    return clients


class Guest(End):
    """A client, as an aggregator with no key sees it."""

    def __init__(self, listening):
        super().__init__(listening.accept()[0], NO_KEY, False)
        assert read(self.socket, len(PREAMBLE)) == PREAMBLE
        application = self.noise.read_message(read(self.socket, NOISE_BYTES))
        self.team, self.members, self.member, _ = APPLICATION.unpack(application)
        self.socket.sendall(ACCEPTED + self.noise.write_message(b""))
        self.derive_streams()
        assert self.receive()[0] == Header(JOIN)


def welcome(listening, members):
    """Gives the guests of the next team, in their order."""
    guests = sorted((Guest(listening) for _ in range(members)), key=lambda guest: guest.member)
    assert [(each.team, each.members, each.member) for each in guests] == [
        (guests[0].team, members, member) for member in range(members)
    ]
    for guest in guests:
        guest.send(JOIN)
    return guests
