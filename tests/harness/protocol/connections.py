"""Connections between a Node and the independent peer."""

from harness.keys import KEY
from harness.node import COMM_ID
from harness.protocol.peer import Handle, Hello, Initiator, Responder


def connected_to_peer(node, hello=None):
    """Gives the node's end of a new connection and the independent peer, which receives."""
    other = Responder(KEY, COMM_ID, hello or Hello())
    connected = node.begin("connect", bytes(other.handle))
    other.accept()
    return connected.result(), other


def accepted_from_peer(node, hello=None, comm_id=COMM_ID):
    """Gives the node's end of a new connection and the independent peer, which sends."""
    handle, listener = node.listen()
    other = Initiator(KEY, Handle.parse(handle), comm_id, hello or Hello())
    accepted = node.begin("accept", listener)
    other.connect()
    return accepted.result(), other
