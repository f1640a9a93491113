"""Kills, freezes or cuts off one process of a job after a chosen step, and checks all that must follow."""

import signal
import time
from typing import NamedTuple

from harness.environment import SOAK
from harness.job import AGGREGATOR, MARGIN, Job
from harness.namespaces import require_namespaces
from harness.processes import state
from harness.waiting import wait_for

FAULTS = ("kill", "freeze", "partition")
# A time-out must be longer than a busy machine's pauses, which grow with an emulated kernel or a long run.
TIMEOUTS = {"host": 4 if SOAK else 2, "device": 4}


class Finding(NamedTuple):
    fault: str
    noticed: float | None  # after so many seconds, or never where the docs say so
    released: float


def inject(job, victim, fault, step):
    """Runs the job until the victim has taken that step, injects the fault, and gives the time of it."""
    job.prepare()
    job.counters[victim].stop_after(step)
    job.work()
    process = job.process(victim)
    assert wait_for(lambda: state(process.pid) == "T"), "the step was not reached"
    injected = time.monotonic()
    if fault == "kill":
        process.kill()
    elif fault == "partition":
        job.cut()
        process.send_signal(signal.SIGCONT)
    return injected


def await_failures(job, ranks, since, frozen=None):
    """Gives the seconds until the last of the ranks has failed. Gives None if a rank rightly goes on waiting: because
    nothing can tell it of the loss, or for the rank `frozen`, which it must not give up under NCCL."""

    def tolerated():
        return frozen is not None and any(job.waits_for_frozen(rank, frozen) for rank in ranks)

    # Two limits may follow each other: that of a handshake, and that of a rank that waits for its outcome.
    in_bootstrap = job.setup.workload == "non-blocking nccl"
    limit = 3 * job.timeout + (0 if in_bootstrap else MARGIN)
    wait_for(
        lambda: tolerated() or all(job.futures[rank].done() or job.waits_for_connection(rank) for rank in ranks), limit
    )
    waiting = [rank for rank in ranks if not job.futures[rank].done()]
    job.give_up.touch()
    outcomes = {rank: job.outcome(rank, MARGIN) for rank in ranks}
    job.give_up.unlink()
    for rank in waiting:
        excused = tolerated() or job.waits_for_connection(rank) or (in_bootstrap and outcomes[rank].rounds == 0)
        assert excused, f"rank {rank} hangs"
    assert all(outcome.error for outcome in outcomes.values())
    return None if waiting else max(outcome.time for outcome in outcomes.values()) - since


def lose(job, victim, fault, step):
    others = [rank for rank in job.ranks if rank != victim]
    frozen = victim if fault == "freeze" and job.setup.under_nccl() else None
    noticed = await_failures(job, others, inject(job, victim, fault, step), frozen)
    if noticed is not None:
        assert all(job.names(rank, victim) for rank in others), [job.report(rank) for rank in others]
        # CollNet's `connect` has a limit, since no abort can interrupt it.
        assert frozen is None or job.setup.workload == "collnet", "a frozen peer was given up"
    elif job.setup.workload == "net" and not job.waits_for_frozen(others[0], victim):
        assert victim == 0 and step <= 2, "only the loss of a peer that has sent nothing goes unnoticed"
    released = job.release(others)

    if fault == "kill":
        job.process(victim).wait()
        job.start(victim)
    else:
        job.process(victim).send_signal(signal.SIGCONT)
        if victim != AGGREGATOR:
            await_failures(job, [victim], time.monotonic())
            released = max(released, job.release([victim]))
    if fault == "partition":
        job.mend()
    job.succeed(1)
    return Finding(fault, noticed, released)


def inject_faults(folder, setup, victim, fault, choose):
    """Injects the fault into one job again and again: after each step that `choose` picks from its first two rounds."""
    isolated = victim if fault == "partition" else None
    with Job(folder, setup, timeout=TIMEOUTS[setup.engine], isolated=isolated) as job:
        job.succeed()
        steps, findings = range(1, job.counters[victim].steps() + 1), []
        for step in choose(steps):
            try:
                findings.append(lose(job, victim, fault, step))
            except AssertionError as error:
                raise AssertionError(f"{setup}: {fault} {victim} after step {step} of {len(steps)}") from error
        report(f"{setup}, victim {victim}, {len(steps)} steps", findings)
        return findings


def report(title, findings):
    for fault in sorted({finding.fault for finding in findings}):
        ours = [finding for finding in findings if finding.fault == fault]
        times = sorted(finding.noticed for finding in ours if finding.noticed is not None) or [0]
        print(
            f"{title}, {fault}: {len(ours)} cases, {sum(finding.noticed is None for finding in ours)} waited for;",
            f"named after {times[len(times) // 2]:.2f} s (median), {times[-1]:.2f} s (most);",
            f"released within {max(finding.released for finding in ours):.2f} s",
        )


def possible(faults):
    """Gives the faults, or skips the test if this machine cannot inject one."""
    if "partition" in faults:
        require_namespaces()
    return faults
