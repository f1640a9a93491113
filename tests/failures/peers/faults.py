"""Kills, freezes or cuts off one process of a job after a chosen step, and checks all that must follow."""

import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import pytest
from harness.namespaces import Island
from harness.namespaces import obstacle
from harness.job import AGGREGATOR
from harness.job import MARGIN
from harness.environment import SOAK
from harness.job import Job
from harness.waiting import wait_for

BLOWS = ("kill", "freeze", "partition")
# They must outlast the pauses of a busy machine, which an emulated kernel and a long run make longer.
TIMEOUTS = {"host": 4 if SOAK else 2, "device": 4}


class Finding(NamedTuple):
    blow: str
    noticed: float | None  # after so many seconds, or never where the docs say so
    released: float


def stopped(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].startswith("T")


def strike(job, victim, blow, step):
    """Gives the time of the blow."""
    job.prepare()
    job.wires[victim].stop_after(step)
    job.work()
    process = job.process(victim)
    assert wait_for(lambda: stopped(process)), "the step was not reached"
    struck = time.monotonic()
    if blow == "kill":
        process.kill()
    elif blow == "partition":
        job.island.cut()
        process.send_signal(signal.SIGCONT)
    return struck


def await_failures(job, ranks, since, frozen=None):
    """Gives the seconds until the last has failed. Or None if one waits where nothing can tell it of the loss, or has
    said that it waits for the rank `frozen`, as it must under NCCL."""

    def tolerated():
        return frozen is not None and any(job.waits_for_frozen(rank, frozen) for rank in ranks)

    # Two limits may follow each other: that of a handshake, and that of a rank that waits for its outcome.
    in_bootstrap = job.setup.front == "non-blocking nccl"
    limit = 3 * job.timeout + (0 if in_bootstrap else MARGIN)
    wait_for(lambda: tolerated() or all(job.futures[rank].done() or job.waits_unheard(rank) for rank in ranks), limit)
    waiting = [rank for rank in ranks if not job.futures[rank].done()]
    job.give_up.touch()
    outcomes = {rank: job.outcome(rank, MARGIN) for rank in ranks}
    job.give_up.unlink()
    for rank in waiting:
        excused = tolerated() or job.waits_unheard(rank) or (in_bootstrap and outcomes[rank].rounds == 0)
        assert excused, f"rank {rank} hangs"
    assert all(outcome.error for outcome in outcomes.values())
    return None if waiting else max(outcome.time for outcome in outcomes.values()) - since


def lose(job, victim, blow, step):
    others = [rank for rank in job.ranks if rank != victim]
    frozen = victim if blow == "freeze" and job.setup.under_nccl() else None
    noticed = await_failures(job, others, strike(job, victim, blow, step), frozen)
    if noticed is not None:
        assert all(job.names(rank, victim) for rank in others), [job.said(rank) for rank in others]
        # CollNet's `connect` has a limit, since no abort can interrupt it.
        assert frozen is None or job.setup.front == "collnet", "a frozen peer was given up"
    elif job.setup.front == "net" and not job.waits_for_frozen(others[0], victim):
        assert victim == 0 and step <= 2, "only a peer that has sent nothing is unheard"
    released = job.release(others)

    if blow == "kill":
        job.process(victim).wait()
        job.start(victim)
    else:
        job.process(victim).send_signal(signal.SIGCONT)
        if victim != AGGREGATOR:
            await_failures(job, [victim], time.monotonic())
            released = max(released, job.release([victim]))
    if blow == "partition":
        job.island.mend()
    job.succeed(1)
    return Finding(blow, noticed, released)


def campaign(folder, setup, victim, blow, choose):
    """One job takes one blow after another, at the steps that `choose` picks of those of its first two rounds."""
    with ExitStack() as stack:
        island = stack.enter_context(closing(Island())) if blow == "partition" else None
        job = stack.enter_context(Job(folder, setup, timeout=TIMEOUTS[setup.engine], island=island, islander=victim))
        job.succeed()
        steps, findings = range(1, job.wires[victim].steps() + 1), []
        for step in choose(steps):
            try:
                findings.append(lose(job, victim, blow, step))
            except AssertionError as error:
                raise AssertionError(f"{setup}: {blow} {victim} after step {step} of {len(steps)}") from error
        report(f"{setup}, victim {victim}, {len(steps)} steps", findings)
        return findings


def report(title, findings):
    for blow in sorted({finding.blow for finding in findings}):
        ours = [finding for finding in findings if finding.blow == blow]
        times = sorted(finding.noticed for finding in ours if finding.noticed is not None) or [0]
        print(
            f"{title}, {blow}: {len(ours)} cases, {sum(finding.noticed is None for finding in ours)} waited for;",
            f"named after {times[len(times) // 2]:.2f} s (median), {times[-1]:.2f} s (most);",
            f"released within {max(finding.released for finding in ours):.2f} s",
        )


def possible(blows):
    if "partition" in blows and obstacle():
        pytest.skip(obstacle())
    return blows
