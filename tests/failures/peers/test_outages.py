"""A job that is running outlasts outages, pauses, firewalls and, under NCCL, frozen peers. A lasting cut fails it."""

import signal
import time
from contextlib import contextmanager

from harness.environment import SOAK
from harness.job import AGGREGATOR, HEAR, MARGIN, Job, Setup
from harness.namespaces import require_namespaces
from harness.processes import side_by_side
from harness.waiting import wait_for

NET, COLLNET, API = Setup("net", "ab"), Setup("collnet", "ab"), Setup("api", "ab")
AGGREGATED, AGGREGATED_COLLNET = (Setup(workload, "ab", HEAR, aggregated=True) for workload in ("api", "collnet"))
UCX = Setup("net", "ab", transport="ucx")
ROUNDS = 8
MOST_QUEUED = range(1024, 1280)  # bytes of keep-alives


@contextmanager
def running(folder, setup, isolated, timeout, words=None, **buffers):
    """A job that has run one round, and is idle."""
    with Job(folder, setup, timeout=timeout, isolated=isolated, buffers=buffers) as job:
        job.prepare(words=words)
        job.complete(1)
        yield job


def cut_for(job, seconds, busy):
    job.cut()
    end = time.monotonic() + seconds
    if busy:
        job.carry_on(job.ranks, ROUNDS)
    time.sleep(max(end - time.monotonic(), 0))
    job.mend()
    if not busy:
        job.carry_on(job.ranks, ROUNDS)
    job.expect_success(ROUNDS)
    job.release()


def an_outage_in_mid_transfer(folder, setup, isolated):
    """TCP tries again after about 3 s and then not before 6 s, which is well beyond the time-out."""
    with running(folder, setup, isolated, timeout=4) as job:
        cut_for(job, 3.6, busy=True)


def a_long_outage_while_nothing_waits(folder, setup, isolated):
    """The work that follows at once finds the control sockets backing off for another 6 s."""
    with running(folder, setup, isolated, timeout=2) as job:
        cut_for(job, 7, busy=False)


def an_outage_as_a_late_receiver_begins(folder, setup, isolated):
    """The outage drops the window update, and the sender's next window probe comes some 6 s later."""
    with running(folder, setup, isolated, timeout=2, rmem=65536, wmem=4 << 20) as job:
        job.carry_on([0], ROUNDS)
        time.sleep(7)
        job.cut()
        job.carry_on([1], ROUNDS)
        time.sleep(0.3)
        job.mend()
        job.expect_success(ROUNDS)


def a_lasting_cut(folder, setup, isolated):
    with running(folder, setup, isolated, timeout=2) as job:
        job.cut()
        start = time.monotonic()
        job.carry_on(job.ranks)
        for rank in job.ranks:
            error, _, moment = job.outcome(rank, 3 * job.timeout + MARGIN)
            assert error and moment - start > job.timeout, str(setup)
        assert all(job.names(rank, isolated) for rank in job.ranks if rank != isolated), str(setup)
        job.release()


def an_idle_firewall(folder, setup, isolated):
    """At the default time-out too, a packet passes on every socket at least once in 8 s."""
    with running(folder, setup, isolated, timeout=None if SOAK else 8) as job:
        before = job.cluster.sockets(1)
        assert len(before) >= 2
        for _ in range(2):
            time.sleep(10 if SOAK else 2.5)
            after = job.cluster.sockets(1)
            assert all(after[ends].segments > before[ends].segments for ends in after), (str(setup), before, after)
            before = after


def a_pause_of_the_whole_job(folder, setup, isolated):
    """In the middle of a wait, and the rank that waits is the first to run again."""
    with running(folder, setup, isolated, timeout=2) as job:
        job.carry_on([1], ROUNDS)
        processes = [job.process(rank) for rank in [1, 0] + [AGGREGATOR] * setup.aggregated]
        for action, pause in ((signal.SIGSTOP, 3 * job.timeout), (signal.SIGCONT, 0)):
            for process in processes:
                time.sleep(0.3)
                process.send_signal(action)
            time.sleep(pause)
        job.carry_on([0], ROUNDS)
        job.expect_success(ROUNDS)
        assert not any("no keep-alive" in job.new_log(rank) for rank in job.ranks), str(setup)


@contextmanager
def frozen(folder, setup, victim):
    """Gives a job whose other ranks have said that they wait for the victim, and those ranks. Windows fill soon."""
    with running(folder, setup, victim, timeout=2, words=5000, rmem=4096, wmem=16384) as job:
        job.process(victim).send_signal(signal.SIGSTOP)
        others = [rank for rank in job.ranks if rank != victim]
        job.carry_on(others, ROUNDS)
        assert wait_for(lambda: all(job.waits_for_frozen(rank, victim) for rank in others), 4 * MARGIN), str(setup)
        yield job, others


def a_frozen_peer(folder, setup, victim):
    """The peer stays frozen until even the control socket's window is full."""
    with frozen(folder, setup, victim) as (job, others):
        if victim != AGGREGATOR:
            assert wait_for(lambda: any(each.unacknowledged in MOST_QUEUED for each in job.cluster.sockets(0).values()))
        time.sleep(2 * job.timeout)
        assert not any(job.futures[rank].done() for rank in others), str(setup)
        job.process(victim).send_signal(signal.SIGCONT)
        job.carry_on({victim} - {AGGREGATOR}, ROUNDS)
        job.expect_success(ROUNDS)


def a_frozen_peer_that_is_then_cut_off(folder, setup, victim):
    with frozen(folder, setup, victim) as (job, _):
        job.cut()
        job.expect_failures(victim, 3 * job.timeout + MARGIN)


def a_team_that_is_cut_off(folder, setup, isolated):
    """The aggregator drops a team whose last member's machine has gone."""
    with running(folder, setup, isolated, timeout=2) as job:
        job.cut()
        job.process(0).kill()
        assert wait_for(lambda: not job.cluster.sockets(0), 3 * job.timeout + MARGIN)


QUICK = [
    *((an_outage_in_mid_transfer, *each) for each in ((NET, 1), (API, 1), (AGGREGATED, AGGREGATOR))),
    *((a_long_outage_while_nothing_waits, *each) for each in ((NET, 1), (AGGREGATED, 1))),
    (an_outage_as_a_late_receiver_begins, NET, 1),
    (a_lasting_cut, NET, 1),
    (an_idle_firewall, AGGREGATED, 1),
    (a_pause_of_the_whole_job, AGGREGATED, 1),
    *((a_frozen_peer, *each) for each in ((NET, 1), (COLLNET, 1))),
    (a_frozen_peer_that_is_then_cut_off, NET, 0),
    (a_team_that_is_cut_off, AGGREGATED, 1),
]
FURTHER = [
    *((an_outage_in_mid_transfer, *each) for each in ((COLLNET, 1), (AGGREGATED, 1), (UCX, 1))),
    *((a_long_outage_while_nothing_waits, *each) for each in ((COLLNET, 1), (AGGREGATED, AGGREGATOR), (UCX, 1))),
    *((a_lasting_cut, *each) for each in ((COLLNET, 1), (API, 1), (AGGREGATED, AGGREGATOR), (UCX, 1))),
    *((an_idle_firewall, each, 1) for each in (NET, COLLNET)),
    *((a_pause_of_the_whole_job, each, 1) for each in (NET, COLLNET)),
    *((a_frozen_peer, *each) for each in ((NET, 0), (UCX, 0), (UCX, 1))),
    *((a_frozen_peer, AGGREGATED_COLLNET, victim) for victim in (1, AGGREGATOR)),
    *((a_frozen_peer_that_is_then_cut_off, *each) for each in ((NET, 1), (COLLNET, 1), (AGGREGATED_COLLNET, 1))),
]


def test_each(tmp_path):
    require_namespaces()

    def check(case):
        scenario, setup, victim = case
        try:
            scenario(tmp_path, setup, victim)
        except AssertionError as error:
            raise AssertionError(f"{scenario.__name__}: {setup}, victim {victim}") from error

    side_by_side(check, QUICK + FURTHER * SOAK, len(QUICK))
