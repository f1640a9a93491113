"""A rendezvous between the library, as rank 0, and the independent rank 1."""

from harness.keys import KEY
from harness.processes import free_port
from harness.protocol.group import CREATION, NAME, RankOne


def meet(zero):
    """Gives rank 1, the port of the rendezvous, and the future of rank 0's call."""
    port = free_port()
    joined = zero.begin("join", f"127.0.0.1:{port}", 0, "ab", CREATION, NAME)
    return RankOne(KEY), port, joined
