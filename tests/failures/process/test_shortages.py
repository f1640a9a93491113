"""Descriptors or pinned memory run out at each point of setting up. The rank says so, and nobody hangs."""

import itertools
import resource
from pathlib import Path

import pytest

from harness.environment import SOAK
from harness.job import HEAR, Setup
from harness.processes import side_by_side
from harness.waiting import PATIENCE, wait_for

TIMEOUT = 2
ADVICE = "Too many open files (raise the limit with `ulimit -n`)"


def attempt(job, victim, *causes):
    """Gives whether a new communicator worked. If it did not, the victim has named one of the causes."""
    job.prepare()
    job.work(1)

    def ended(rank):
        return job.futures[rank].done() or job.waits_for_connection(rank)

    assert wait_for(lambda: all(map(ended, job.ranks)), 2 * job.timeout + PATIENCE), f"{job.setup} hangs"
    job.give_up.touch()
    errors = [job.outcome(rank).error for rank in job.ranks]
    assert not any(errors) or any(cause in job.report(victim) for cause in causes), (str(job.setup), errors)
    job.release()
    return not any(errors)


def holds_sockets(node):
    return any(link.is_socket() for link in Path(f"/proc/{node.process.pid}/fd").iterdir())


def test_descriptors(new_job):
    """In a process that is fresh, or that has had a communicator."""

    def starve(setup, victim, fresh, spare):
        """Gives whether that many were enough."""
        with new_job(setup, timeout=TIMEOUT) as job:
            node = job.nodes[victim]
            if not fresh:
                job.succeed(1)
            assert wait_for(lambda: not holds_sockets(node))  # a closed connection lingers for a moment
            held = node.descriptors()
            node.spare_descriptors(spare)
            enough = attempt(job, victim, ADVICE)
            node.limit(resource.RLIMIT_NOFILE, None)
            # NCCL keeps the devices that the plugin first reported, so a failure to start is final.
            if "Nothing will be sent between nodes" not in node.log():
                job.succeed(1)
            assert fresh or wait_for(lambda: node.descriptors() == held)
            return enough

    def sweep(row):
        return next(spare for spare in itertools.count() if starve(*row, spare))

    net, api = Setup("net", "ab"), Setup("api", "aab")
    if not SOAK:
        cases = [(net, 0, True, 0), (net, 1, False, 2), (api, 0, True, 3), (api, 1, False, 2), (api, 1, False, 6)]
        assert not any(side_by_side(lambda case: starve(*case), cases))
        return
    victims = [(net, 0), (net, 1), (Setup("collnet", "ab"), 1), (api, 0), (api, 1)]
    victims.append((Setup("api", "ab", HEAR, aggregated=True), 1))
    needs = side_by_side(sweep, [(*victim, fresh) for victim in victims for fresh in (True, False)])
    print(f"descriptors ran out at {sum(needs)} points: {needs}")
    assert all(needs)


@pytest.mark.parametrize("workload, nodes", [("api", "ab")] + [("api", "aa"), ("net", "ab"), ("collnet", "ab")] * SOAK)
def test_pinned_memory(new_job, workload, nodes):
    setup = Setup(workload, nodes, HEAR if workload != "net" else {}, engine="device")

    def starve(spare):
        with new_job(setup, timeout=2 * TIMEOUT) as job:
            node = job.nodes[1]
            if not node.spare_pinnings(spare):
                pytest.skip("only softgpu can be told to refuse pinned memory")
            enough = attempt(job, 1, "pinning")
            node.spare_pinnings(-1)
            if "Nothing will be sent between nodes" not in node.log():
                job.succeed(1)
            return enough

    spares = itertools.count() if SOAK else [2]
    failures = sum(1 for _ in itertools.takewhile(lambda spare: not starve(spare), spares))
    print(f"{setup}: pinned memory ran out at {failures} points")
    assert failures > 0
