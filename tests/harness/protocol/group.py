"""Rank 1 of a group, written from protocol.md on PyPI's noiseprotocol, against the library as rank 0."""

import base64
import json
import os
import struct
import time
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from noise.connection import Keypair, NoiseConnection

from harness.protocol import peer

NAME, CREATION = b"auction", 9
RENDEZVOUS, GROUP = 2, 3
TREE_LANE, RENDEZVOUS_LANE = 72, 0xFFFF


def private_key(key):
    return peer.expand(key, "hushring party key", 32)


def public_key(key):
    return X25519PrivateKey.from_private_bytes(private_key(key)).public_key().public_bytes_raw()


def printed(public):
    return "x25519:" + base64.b64encode(public).decode()


class RankOne:
    """With `pinned`, rank 0's public key, it is a party."""

    def __init__(self, key, pinned=None):
        self.key, self.pinned = key, pinned
        self.server, self.prefix, self.table_hash = peer.server(), os.urandom(10), bytes(32)
        self.fingerprint = sha256(pinned + public_key(key)).digest()[:8] if pinned else peer.fingerprint(key)
        handle = peer.Handle(*self.server.getsockname(), self.prefix + bytes(6), self.fingerprint)
        self.row = (bytes(handle) + struct.pack(">IBB", 2, 1, 0) + os.urandom(16)).ljust(128, b"\0")

    def end(self, kind, address, prefix, lane):
        sender = int(kind is peer.Initiator)
        purpose, cipher = (RENDEZVOUS, 2) if lane == RENDEZVOUS_LANE else (GROUP, 1)
        handle = peer.Handle(*address, prefix + struct.pack(">IH", sender, lane), self.fingerprint)
        end = kind.__new__(kind)
        peer.End.__init__(end, self.key, handle, 0, peer.Hello(cipher))
        end.noise = noise = NoiseConnection.from_name(
            b"Noise_%s_25519_AESGCM_SHA256" % (b"KK" if self.pinned else b"NNpsk0")
        )
        (noise.set_as_initiator if sender else noise.set_as_responder)()
        if self.pinned:
            noise.set_keypair_from_private_bytes(Keypair.STATIC, private_key(self.key))
            noise.set_keypair_from_public_bytes(Keypair.REMOTE_STATIC, self.pinned)
        else:
            noise.set_psks(self.key)
        context = sha256(NAME).digest() + self.table_hash + struct.pack(">IIH", sender, 1 - sender, lane)
        noise.set_prologue(peer.MAGIC + bytes([purpose]) + handle.listener + CREATION.to_bytes(8, "big") + context)
        noise.start_handshake()
        return end

    def accept(self, lane):
        end = self.end(peer.Responder, self.server.getsockname(), self.prefix, lane)
        end.server, end.rekeys_in_mid_message, end.longest_epoch = self.server.dup(), 0, 0
        end.server.settimeout(peer.PATIENCE)
        end.accept()
        return end

    def knock(self, port):
        """Gives the connection to the rendezvous and its verdict, once rank 0 listens."""
        prefix = sha256(CREATION.to_bytes(8, "big") + NAME).digest()[:10]
        for _ in range(1000):
            end = self.end(peer.Initiator, ("127.0.0.1", port), prefix, RENDEZVOUS_LANE)
            try:
                if (verdict := end.greet()) != peer.UNKNOWN_LISTENER:
                    return end, verdict
            except ConnectionRefusedError:
                pass
            time.sleep(0.05)
        raise AssertionError("rank 0 never listened")

    def join(self, port, message, spoil=False):
        """Also sends the message, with the wrong key if it is to be spoilt. Gives the connection down the tree."""
        visit, verdict = self.knock(port)
        assert verdict == peer.ACCEPTED
        visit.join(1)
        visit.send(self.row)
        table = self.accept(RENDEZVOUS_LANE).receive()
        host = peer.Handle.parse(table[:64])
        assert (table[128:], table[64:70], host.fingerprint) == (self.row, self.row[64:70], self.fingerprint)
        assert any(table[86:128]) != bool(self.pinned), "a party offers no shared memory"
        self.table_hash = sha256(table).digest()

        down = self.accept(TREE_LANE)
        lane, up = (self.end(peer.Initiator, (host.address, host.port), host.listener[:10], n) for n in (5, TREE_LANE))
        lane.connect()
        if spoil:
            lane.payload.rekey()
        lane.send(message)
        up.connect()
        up.send(b"")
        assert down.receive() == b""
        up.send(b"")
        assert "link" in json.loads(down.receive())
        self.open = visit, lane, up
        return down

    def take_part(self, port):
        down = self.join(port, message := os.urandom(40_000))
        assert self.accept(7).receive() == message
        assert down.receive() == struct.pack(">QB24x", 0, 1)
        assert down.read_farewell().kind == peer.CLOSE
