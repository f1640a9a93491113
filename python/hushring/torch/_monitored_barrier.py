"""A barrier at which rank 0 names the ranks that do not come."""

import time
from datetime import timedelta

import torch

from hushring._library import Error, PeerError
from hushring.torch._collectives import INTERNAL_TAGS_LANE, Collectives
from hushring.torch._communicator import Communicator
from hushring.torch._work import Work

LONGEST_SLEEP = 0.01  # seconds


def monitored_barrier(communicator: Communicator, do: Collectives, timeout: timedelta, wait_all_ranks: bool) -> None:
    tag, nothing = do.take_tag(), torch.empty(0, device="cpu")

    def start(sending: bool, peer: int) -> Work:
        with communicator.begin("monitored_barrier", [], peer) as work:
            (do.send_tagged if sending else do.receive_tagged)(work, nothing, peer, tag, INTERNAL_TAGS_LANE)
        return work

    if do.rank > 0:
        try:
            start(True, 0).wait()
            start(False, 0).wait()
        except Error as error:
            raise PeerError(f"hushring: rank {do.rank} reached monitored_barrier, but see rank 0: {error}") from error
        return

    began, arrivals = time.monotonic(), {peer: start(False, peer) for peer in range(1, do.size)}
    while absent := [peer for peer, work in arrivals.items() if not work.is_completed()]:
        waited = time.monotonic() - began
        if waited > timeout.total_seconds():
            named = absent if wait_all_ranks else absent[:1]
            who = f"rank{'s' * (len(named) > 1)} {', '.join(map(str, named))}"
            communicator.abort(f"hushring: {who} did not reach monitored_barrier within {timeout.total_seconds():g} s")
            raise PeerError(communicator.reason)
        time.sleep(min(waited / 8, LONGEST_SLEEP))
    for work in arrivals.values():
        work.wait()
    for work in [start(True, peer) for peer in arrivals]:
        work.wait()
