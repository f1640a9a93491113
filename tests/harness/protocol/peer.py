"""Both ends of the wire protocol, written from protocol.md alone, on PyPI's noiseprotocol and cryptography.

It asserts whatever that page promises of the other end, and lets a test break the page's rules on purpose.
"""

import functools
import hashlib
import ipaddress
import os
import socket
import struct
from dataclasses import astuple, dataclass

from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from noise.connection import NoiseConnection

MAGIC = b"hushring\0\2"  # with the version
CIPHERS = {"aes128-gcm": 1, "aes256-gcm": 2, "chacha20-poly1305": 3}
AEADS = {1: (AESGCM, 16), 2: (AESGCM, 32), 3: (ChaCha20Poly1305, 32)}  # with the bytes of a key
TCP, UCX, PLUGIN = 1, 2, 4
JOIN, DATA, KEEP_ALIVE, CLOSE, ABORT = range(1, 6)
NEW_PAYLOAD_EPOCH, LAST_OF_EPOCH = 0x01, 0x02
ACCEPTED, UNKNOWN_LISTENER, NOT_AUTHENTIC, OTHER_VERSION = b"\1", b"\2", b"\3", b"\4"
PREAMBLE_BYTES, NOISE_BYTES, HASH_BYTES, HEADER_BYTES, CONTROL_BYTES, TAG_BYTES = 27, 240, 32, 32, 256, 16
SEGMENT_BYTES, MAX_SEGMENTS, ROUTE_BYTES = 32768, 16, 1024
PATIENCE = 60  # seconds


def expand(secret, label, size):
    return HKDFExpand(SHA256(), size, label.encode()).derive(secret)


def fingerprint(key):
    return expand(key, "hushring fingerprint", 8)


def read(connection, size):
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise EOFError
        data += more
    return data


def server():
    listening = socket.create_server(("127.0.0.1", 0))
    listening.settimeout(PATIENCE)
    return listening


@dataclass(frozen=True)
class Handle:
    address: str
    port: int
    listener: bytes
    fingerprint: bytes

    LAYOUT = struct.Struct(">10sB16sH16s8s3x")

    @classmethod
    def parse(cls, data):
        _, version, address, *rest = cls.LAYOUT.unpack_from(data)
        handle = cls(str(ipaddress.ip_address(address[:4] if version == 4 else address)), *rest)
        assert bytes(handle) == data
        return handle

    @staticmethod
    def finish(body):
        """Adds the checksum."""
        return body + hashlib.sha256(body).digest()[:8]

    def __bytes__(self):
        address = ipaddress.ip_address(self.address)
        return self.finish(self.LAYOUT.pack(MAGIC, address.version, address.packed, *astuple(self)[1:]))

    def dial(self):
        assert ipaddress.ip_address(self.address).is_loopback
        connection = socket.create_connection((self.address, self.port), PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def preamble(self, number):
        return MAGIC + self.listener + bytes([number])


@dataclass(frozen=True)
class Hello:
    cipher: int = 1
    sockets: int = 1
    timeout_ms: int = 60_000
    transports: int = TCP
    rails: int = 1
    name: bytes = b"the Python peer"
    job: bytes = b""

    LAYOUT = struct.Struct(">BBIBB56s128s")

    def __bytes__(self):
        return self.LAYOUT.pack(*astuple(self))


@dataclass
class Header:
    kind: int
    flags: int = 0
    segments: int = 0
    tag: int = 0
    size: int = 0
    text: bytes = b""  # of a control record

    LAYOUT = struct.Struct(">BBHiQ")


class Stream:
    def __init__(self, root, label, cipher):
        (self.algorithm, self.key_bytes), self.epoch = AEADS[cipher], -1
        self.next_secret = expand(root, label, 32)
        self.rekey()

    def rekey(self):
        secret = self.next_secret
        self.aead = self.algorithm(expand(secret, "hushring key", self.key_bytes))
        self.iv = int.from_bytes(expand(secret, "hushring iv", 12), "big")
        self.next_secret = expand(secret, "hushring next", 32)
        self.epoch += 1
        self.records = self.bytes = 0  # in this epoch

    def nonce(self, counter, position):
        return (self.iv ^ (counter << 32 | position)).to_bytes(12, "big")

    def seal_header(self, header, size=HEADER_BYTES):
        plain = (Header.LAYOUT.pack(*astuple(header)[:-1]) + header.text).ljust(size - TAG_BYTES, b"\0")
        sealed = self.aead.encrypt(self.nonce(self.records, 0), plain, None)
        self.advance(header)
        return sealed

    def open_header(self, sealed):
        plain = self.aead.decrypt(self.nonce(self.records, 0), sealed, None)
        header = Header(*Header.LAYOUT.unpack_from(plain), plain[Header.LAYOUT.size :].rstrip(b"\0"))
        assert header.flags & ~(NEW_PAYLOAD_EPOCH | LAST_OF_EPOCH) == 0
        self.advance(header)
        return header

    def advance(self, header):
        self.records += 1
        if header.flags & LAST_OF_EPOCH:
            self.rekey()

    def segment_nonce(self, message, index, size):
        last = (index + 1) * SEGMENT_BYTES >= size
        return self.nonce(message, index + 0x80000000 * last)


class End:
    """What both ends have: the handshake, the streams and the control records."""

    def __init__(self, key, handle, comm_id, hello):
        self.handle, self.hello, self.data = handle, hello, []
        self.messages = self.records = self.data_bytes = 0
        self.noise = NoiseConnection.from_name(b"Noise_NNpsk0_25519_AESGCM_SHA256")
        (self.noise.set_as_initiator if isinstance(self, Initiator) else self.noise.set_as_responder)()
        self.noise.set_psks(key)
        self.noise.set_prologue(MAGIC + b"\1" + handle.listener + comm_id.to_bytes(8, "big"))
        self.noise.start_handshake()

    def write_hello(self):
        return bytes(self.noise.write_message(bytes(self.hello)))

    def read_hello(self):
        self.their_hello = Hello(*Hello.LAYOUT.unpack(self.noise.read_message(read(self.control, NOISE_BYTES))))

    def derive_streams(self):
        state, cipher = self.noise.noise_protocol, self.hello.cipher
        ours, theirs = state.cipher_state_encrypt.k, state.cipher_state_decrypt.k
        initiators = ours if isinstance(self, Initiator) else theirs
        self.control_out, self.control_in = (Stream(root, "hushring control", cipher) for root in (ours, theirs))
        self.routes_out, self.routes_in = (Stream(root, "hushring routes", cipher) for root in (ours, theirs))
        self.headers = [Stream(initiators, f"hushring headers {k + 1}", cipher) for k in range(self.hello.sockets)]
        self.payload = Stream(initiators, "hushring payload", cipher)

    def send_routes(self, routes, **fields):
        for route in routes:
            header = Header(**{"kind": JOIN, "size": len(route), "text": route} | fields)
            self.control.sendall(self.routes_out.seal_header(header, ROUTE_BYTES))

    def read_routes(self):
        headers = [self.routes_in.open_header(read(self.control, ROUTE_BYTES)) for _ in range(self.hello.sockets)]
        assert all(header.kind == JOIN and len(header.text) <= header.size for header in headers)
        return [header.text.ljust(header.size, b"\0") for header in headers]

    def send_control(self, kind, **fields):
        written = self.data_bytes if isinstance(self, Initiator) else 0
        self.control.sendall(self.control_out.seal_header(Header(kind, **{"size": written} | fields), CONTROL_BYTES))

    def read_control(self):
        header = self.control_in.open_header(read(self.control, CONTROL_BYTES))
        assert header.kind in (KEEP_ALIVE, CLOSE, ABORT) and header.segments == header.tag == 0
        assert header.kind == ABORT or not header.text
        assert isinstance(self, Responder) or header.size == 0
        return header

    def read_farewell(self):
        """Gives the Close or Abort behind any keep-alives."""
        for _ in range(1000):
            if (header := self.read_control()).kind != KEEP_ALIVE:
                return header
        raise AssertionError("only keep-alives came")

    def hang_up(self):
        for connection in (self.control, *self.data):
            connection.close()


class Initiator(End):
    @functools.cached_property
    def greeting(self):
        return self.handle.preamble(0) + self.write_hello()

    def greet(self):
        """Sends message 1 and gives the verdict."""
        self.control = self.handle.dial()
        self.control.sendall(self.greeting)
        if (verdict := read(self.control, 1)) == ACCEPTED:
            self.read_hello()
            self.derive_streams()
        return verdict

    def join(self, number, kind=JOIN):
        header = self.headers[number - 1].seal_header(Header(kind))
        self.joining = self.handle.preamble(number) + self.noise.get_handshake_hash() + header
        self.data.append(self.handle.dial())
        self.data[-1].sendall(self.joining)

    def connect(self):
        assert self.greet() == ACCEPTED
        for number in range(1, self.hello.sockets + 1):
            self.join(number)

    def send_record(self, message, first, count, **fields):
        """Sends `count` segments of a message. Any fields replace the proper ones."""
        header = Header(**{"kind": DATA, "segments": count, "size": len(message)} | fields)
        if header.flags & NEW_PAYLOAD_EPOCH:
            self.payload.rekey()
        lane = self.records % len(self.data)
        record = self.headers[lane].seal_header(header)
        for index in range(first, first + count):
            plain = message[index * SEGMENT_BYTES :][:SEGMENT_BYTES]
            sealed = self.payload.aead.encrypt(
                self.payload.segment_nonce(self.messages, index, len(message)), plain, None
            )
            record += sealed[-TAG_BYTES:] + sealed[:-TAG_BYTES]
        self.records += 1
        self.data_bytes += len(record)
        self.data[lane].sendall(record)

    def send(self, message, tag=0, random=None):
        """With a generator, records end and keys change at random."""
        first, total = 0, -(-len(message) // SEGMENT_BYTES)
        while True:
            count = min(total - first, random.choice((1, 2, 3, MAX_SEGMENTS)) if random else MAX_SEGMENTS)
            self.send_record(message, first, count, tag=tag, flags=random.randrange(4) if random else 0)
            if (first := first + count) == total:
                break
        self.messages += 1


class Responder(End):
    def __init__(self, key, comm_id, hello):
        self.server = server()
        super().__init__(key, Handle(*self.server.getsockname(), os.urandom(16), fingerprint(key)), comm_id, hello)
        self.rekeys_in_mid_message = self.longest_epoch = 0

    def take_socket(self):
        """Gives the next socket and its number."""
        connection, _ = self.server.accept()
        connection.settimeout(PATIENCE)
        preamble = read(connection, PREAMBLE_BYTES)
        assert preamble == self.handle.preamble(preamble[-1])
        return connection, preamble[-1]

    def hear_greeting(self):
        self.control, number = self.take_socket()
        assert number == 0
        self.read_hello()

    def answer(self):
        self.control.sendall(ACCEPTED + self.write_hello())
        self.derive_streams()

    def accept(self):
        self.hear_greeting()
        assert (self.their_hello.cipher, self.their_hello.sockets) == (self.hello.cipher, self.hello.sockets)
        self.answer()
        self.data = [None] * self.hello.sockets
        for _ in self.data:
            connection, number = self.take_socket()
            assert read(connection, HASH_BYTES) == self.noise.get_handshake_hash() and not self.data[number - 1]
            assert self.headers[number - 1].open_header(read(connection, HEADER_BYTES)) == Header(JOIN)
            self.data[number - 1] = connection
        self.server.close()

    def read_data(self, lane, size):
        self.data_bytes += size
        return read(self.data[lane], size)

    def receive(self, tag=0):
        message, size = b"", None
        while len(message) != size:
            lane = self.records % len(self.data)
            header = self.headers[lane].open_header(self.read_data(lane, HEADER_BYTES))
            self.records += 1
            assert (header.kind, header.tag) == (DATA, tag) and size in (None, header.size)
            size = header.size
            assert 1 <= header.segments <= MAX_SEGMENTS if size else header.segments == 0
            if header.flags & NEW_PAYLOAD_EPOCH:
                self.payload.rekey()
                self.rekeys_in_mid_message += bool(message)
            for _ in range(header.segments):
                length = min(SEGMENT_BYTES, size - len(message))
                assert length > 0
                sealed = self.read_data(lane, TAG_BYTES + length)
                nonce = self.payload.segment_nonce(self.messages, len(message) // SEGMENT_BYTES, size)
                message += self.payload.aead.decrypt(nonce, sealed[TAG_BYTES:] + sealed[:TAG_BYTES], None)
                self.payload.bytes += length
            self.longest_epoch = max(self.longest_epoch, self.payload.bytes)
        self.messages += 1
        return message
