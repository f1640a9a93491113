"""A send that has completed arrives, however its sender ends and however late its receiver is.

The link is cut for good once the sender has ended, so that its kernel cannot be what delivers the rest.
"""

import re
import signal
import time
from contextlib import contextmanager
from functools import partial

import pytest

from harness.drivers.base import Failed
from harness.job import MARGIN, Setup
from harness.namespaces import require_namespaces
from harness.processes import side_by_side, state
from harness.waiting import wait_for

NET, API = Setup("net", "ab"), Setup("api", "ab")
TIMEOUT = 2


@contextmanager
def sent(new_job, setup, *, before=lambda job: None):
    """Rank 0 has sent rank 1 more than its socket takes in. On the plugin's table, rank 1 has not even accepted."""
    with new_job(setup, timeout=TIMEOUT, isolated=1, buffers={"rmem": 65536, "wmem": 4 << 20}) as job:
        job.prepare()
        job.everywhere("join", lambda _: [job.handles], ranks=[0] if setup is NET else None)
        before(job)
        job.nodes[0].send_to(1)
        assert max(each.unacknowledged for each in job.cluster.sockets(0).values()) > 500_000
        yield job


def exits(job, status, seconds=MARGIN):
    job.nodes[0].begin("exit_now", status)
    return wait_for(lambda: job.process(0).poll() == status, seconds)


def arrives(job):
    job.cut()
    time.sleep(TIMEOUT)  # beyond any grace
    if job.setup is NET:
        job.nodes[1].join(job.handles)
    job.nodes[1].receive_from(0)
    with pytest.raises(Failed):
        job.nodes[1].receive_from(0)
    job.release([1])


def an_exit(new_job, setup, status):
    with sent(new_job, setup) as job:
        assert exits(job, status)
        arrives(job)


def a_destroy_and_then_a_kill(new_job):
    with sent(new_job, API) as job:
        job.release([0])
        job.nodes[0].kill_or_stop(signal.SIGKILL)
        arrives(job)


def an_ending_during_an_outage(new_job, setup):
    with sent(new_job, setup) as job:
        job.cut()
        job.nodes[0].begin("release")
        assert not exits(job, 0, 0.75 * TIMEOUT)
        job.mend()
        assert job.process(0).wait(MARGIN) == 0
        arrives(job)


def an_ending_during_a_lasting_cut(new_job, setup):
    with sent(new_job, setup) as job:
        job.cut()
        job.release([0])
        assert exits(job, 0) and job.nodes[0].lines("may not arrive")


def an_ending_with_only_the_data_socket_cut(new_job):
    """As when a second rail fails. Keep-alives pass, and no receive is posted that would find the loss."""
    with sent(new_job, NET) as job:
        sockets = job.cluster.sockets(0)
        ours, _ = max(sockets, key=lambda ends: sockets[ends].unacknowledged)
        port = ours.rpartition(":")[2]
        for side, end in enumerate(("sport", "dport")):
            job.cluster.run(side, f"ip rule add ipproto tcp {end} {port} blackhole")
        assert exits(job, 0, 3 * TIMEOUT + MARGIN) and job.nodes[0].lines("a data socket has had no answer")


def a_frozen_receiver(new_job):
    """A frozen receiver delays the sender's exit, but neither its closeSend nor a forked child's exit."""
    with sent(new_job, NET) as job:
        job.nodes[1].kill_or_stop(signal.SIGSTOP)
        job.release([0])
        child = job.nodes[0].fork("exit")
        assert wait_for(lambda: state(child) == "Z", MARGIN)
        assert not exits(job, 0, 2 * TIMEOUT) and wait_for(lambda: job.waits_for_frozen(0, 1), MARGIN)
        job.process(1).send_signal(signal.SIGCONT)
        assert job.process(0).wait(MARGIN) == 0
        arrives(job)


def a_frozen_receiver_after_a_failure(new_job, status):
    with sent(new_job, NET) as job:
        job.nodes[1].kill_or_stop(signal.SIGSTOP)
        if status == 0:
            job.nodes[0].abandon_a_transfer()
        assert exits(job, status, TIMEOUT + MARGIN) and job.nodes[0].lines("exiting after a failure")


def two_that_destroy_with_unread_sends(new_job):
    with sent(new_job, API, before=lambda job: job.nodes[1].send_to(0)) as job:
        job.release()


def test_each(new_job):
    require_namespaces()
    cases = [
        *(partial(an_exit, setup=setup, status=status) for setup, status in ((NET, 0), (API, 0), (API, 3))),
        a_destroy_and_then_a_kill,
        *(partial(an_ending_during_an_outage, setup=setup) for setup in (NET, API)),
        partial(an_ending_during_a_lasting_cut, setup=API),
        an_ending_with_only_the_data_socket_cut,
        a_frozen_receiver,
        *(partial(a_frozen_receiver_after_a_failure, status=status) for status in (0, 3)),
        two_that_destroy_with_unread_sends,
    ]

    def check(case):
        try:
            case(new_job)
        except (AssertionError, Failed) as error:
            raise AssertionError(case) from error

    side_by_side(check, cases)


def test_a_reset_is_not_called_a_death(new_job):
    with new_job(API, timeout=None) as job:
        job.prepare()
        job.complete(1)
        job.nodes[1].reset_connections()
        job.carry_on(job.ranks)
        for rank in job.ranks:
            assert job.outcome(rank).error and not re.search("died|dead", job.report(rank)), job.report(rank)
