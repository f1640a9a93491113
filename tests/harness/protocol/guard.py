"""Both ends of a guarded connection, written from protocol.md alone, on the same libraries as peer.py."""

import ipaddress
import socket
import struct
from dataclasses import dataclass

from noise.connection import NoiseConnection

from harness.protocol.peer import CLOSE, DATA, HEADER_BYTES, JOIN, MAGIC, PATIENCE, Header, Stream, read

CONTINUE, BAD_HANDSHAKE, OTHER_VERSION, BUSY, CLOSED = (MAGIC + bytes([code]) for code in (1, 3, 4, 5, 6))
GREETING = CLOSED
ANSWER_BYTES, MESSAGE_BYTES, MAX_PAYLOAD, AES_256 = 11, 197, 32752, 2


@dataclass
class Hello:
    host: str
    port: int
    any_address: bool = False
    job: bytes = b""

    LAYOUT = struct.Struct(">B16sH?B128s")

    def __bytes__(self):
        host = ipaddress.ip_address(self.host)
        return self.LAYOUT.pack(host.version, host.packed, self.port, self.any_address, len(self.job), self.job)

    @classmethod
    def parse(cls, data):
        version, host, port, any_address, size, job = cls.LAYOUT.unpack(data)
        return cls(str(ipaddress.ip_address(host[:4] if version == 4 else host)), port, any_address, job[:size])


class End:
    def __init__(self, key, connection, calls):
        self.connection, self.noise = connection, NoiseConnection.from_name(b"Noise_NNpsk0_25519_AESGCM_SHA256")
        (self.noise.set_as_initiator if calls else self.noise.set_as_responder)()
        self.noise.set_psks(key)
        self.noise.set_prologue(GREETING)
        self.noise.start_handshake()
        self.sent = b""

    def write(self, data):
        self.sent += data
        self.connection.sendall(data)

    def read(self, size=ANSWER_BYTES):
        return read(self.connection, size)

    def write_hello(self, lead, hello):
        self.write(lead + self.noise.write_message(bytes(hello)))

    def read_hello(self):
        self.their_hello = Hello.parse(self.noise.read_message(self.read(MESSAGE_BYTES)))

    def derive_streams(self):
        state = self.noise.noise_protocol
        roots = state.cipher_state_encrypt.k, state.cipher_state_decrypt.k
        self.outgoing, self.incoming = (Stream(root, "hushring guard", AES_256) for root in roots)

    def bare(self, kind, **fields):
        return self.outgoing.seal_header(Header(kind, **fields))

    def read_header(self):
        return self.incoming.open_header(self.read(HEADER_BYTES))

    def send(self, payload, flags=(0, 0)):
        header = self.bare(DATA, flags=flags[0], size=len(payload))
        body = Header(DATA, flags[1], size=len(payload), text=payload)
        self.write(header + self.outgoing.seal_header(body, HEADER_BYTES + len(payload)))

    def receive(self):
        """Gives all payloads, and the kind of the record that ends them."""
        data = b""
        while (header := self.read_header()).kind == DATA:
            assert 1 <= header.size <= MAX_PAYLOAD
            body = self.incoming.open_header(self.read(HEADER_BYTES + header.size))
            assert (body.kind, body.size) == (DATA, header.size)
            data += body.text.ljust(header.size, b"\0")
        return data, header.kind

    def finish(self):
        self.write(self.bare(CLOSE))


class Caller(End):
    def __init__(self, key, port):
        super().__init__(key, socket.create_connection(("127.0.0.1", port), PATIENCE), True)
        self.port = port

    def greet(self, **fields):
        """Gives the listener's answer."""
        self.write_hello(GREETING, Hello(**{"host": "127.0.0.1", "port": self.port} | fields))
        if (answer := self.read()) == CONTINUE:
            self.read_hello()
            self.derive_streams()
        return answer

    def connect(self, **fields):
        assert self.greet(**fields) == CONTINUE
        self.write(self.bare(JOIN))
        assert self.read() == CONTINUE and self.read_header() == Header(JOIN)
        return self


class Listener(End):
    def __init__(self, key, server):
        super().__init__(key, server.accept()[0], False)
        self.connection.settimeout(PATIENCE)
        assert self.read() == GREETING
        self.read_hello()

    def answer(self, **fields):
        host, port = self.connection.getsockname()
        self.write_hello(CONTINUE, Hello(**{"host": host, "port": port} | fields))
        self.derive_streams()
        return self

    def admit(self):
        assert self.read_header() == Header(JOIN)
        self.write(CONTINUE + self.bare(JOIN))
        return self
