"""Rank 0 of the library's, whose rank 1 is the independent one of tests/fronts/api/test_protocol.py."""

import importlib.util
from pathlib import Path

from node import KEY
from processes import free_port

# By its path, since tests/fronts/plugin has a module of the same name.
_spec = importlib.util.spec_from_file_location("group_protocol", Path(__file__).parents[1] / "api/test_protocol.py")
protocol = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(protocol)


def meet(zero):
    """Gives rank 1, the port of the rendezvous, and rank 0's call."""
    port = free_port()
    joined = zero.begin("join", f"127.0.0.1:{port}", 0, "ab", protocol.CREATION, protocol.NAME)
    return protocol.RankOne(KEY), port, joined
