"""Judges the errors of a trial, and decides whether a trial that went wrong may be repeated.

A repeat needs two things: the fault is a time-out that came unasked or late, and the scheduling delay that was measured
during the trial is long enough to have caused it. Everything else fails the suite at once.
"""

import re
from typing import NamedTuple

# The text of each kind of time-out, and its shortest limit. All times here are in units of HUSHRING_TIMEOUT.
TIME_OUTS = {
    r"\(HUSHRING_TIMEOUT\)|did not send the member table": 1,
    r"has left or was cut off, and did not confirm": 1 / 4,  # the grace for a closed connection's last bytes
}
# A receiver that has left bytes unread for UNREAD allows for TCP's back-off before it gives this error, and so gives it
# much later (docs/reference/protocol.md, "Silence").
LOST_BYTES, UNREAD = "bytes that the peer sent did not arrive", 1 / 2


class Violation(Exception):
    """A wrong outcome. It fails the suite."""


class ExplainedByLoad(Exception):
    """A time-out that the measured scheduling delay accounts for. The trial is repeated."""


class Error(NamedTuple):
    moment: float
    status: int
    text: str


class Observed(NamedTuple):
    errors: list[Error]  # one for each end that failed
    tampered_at: float | None  # None unless every chunk of the manipulation was met
    auth_failures: int  # the counter's growth
    delay: float  # the scheduling delay in the whole trial
    delay_since_tampering: float


class Expected(NamedTuple):
    may_fail: bool
    statuses: set[int]
    cause: str  # a pattern
    everyone_names_it: bool  # or else one end does
    counted: bool  # once, in auth_failures
    latest: float  # from the tampering to the last error


def delay_to_outrun(limit):
    """A limit is spent by two ends' threads in turn, and the measured delay is that of one thread."""
    return limit / 2


def timing_fault(what, delay, needed):
    """The exception for something that `needed` of scheduling delay would cause, where `delay` was measured."""
    kind = ExplainedByLoad if delay >= needed else Violation
    return kind(f"{what}, with a scheduling delay of {delay:.2f} time-outs where {needed:.2f} would explain it")


def wrong_errors(what, errors, delay):
    """The exception for errors that should not have come. Load can explain them only if one is a time-out."""
    limits = [limit for text, limit in TIME_OUTS.items() if any(re.search(text, error.text) for error in errors)]
    return timing_fault(what, delay, delay_to_outrun(min(limits))) if limits else Violation(what)


def wait_after_unread_bytes(delay, timeout):
    """How much longer a receiver may wait if this delay kept it from reading. `timeout` is in seconds."""
    return 3 * (1.125 * max(delay, UNREAD) + 1 / timeout) if delay >= delay_to_outrun(UNREAD) else 0


def check_in_time(what, moment, latest, observed):
    """Gives the time from the tampering to `moment`."""
    if (taken := moment - observed.tampered_at) <= latest:
        return taken
    what, excess = f"{what} came after {taken:.2f} time-outs", taken - latest
    if excess > observed.delay_since_tampering and any(LOST_BYTES in error.text for error in observed.errors):
        raise timing_fault(what, observed.delay, delay_to_outrun(UNREAD))
    raise timing_fault(what, observed.delay_since_tampering, excess)


def check_errors(expected, observed):
    """Gives the time from the tampering to the last error."""
    errors, delay = observed.errors, observed.delay
    if not {error.status for error in errors} <= expected.statuses:
        raise Violation("an error blames something other than the network")
    if expected.counted and observed.auth_failures > 1:
        raise Violation(f"auth_failures grew by {observed.auth_failures}")
    if observed.tampered_at is None or min(errors).moment < observed.tampered_at:
        raise wrong_errors("it failed before the manipulation", errors, delay)
    if not expected.may_fail:
        raise wrong_errors("it failed", errors, delay)
    others = [error for error in errors if not re.search(expected.cause, error.text)]
    if others if expected.everyone_names_it else others == errors:
        raise wrong_errors(f"an error should say {expected.cause!r}", others, delay)
    if expected.counted and observed.auth_failures == 0:
        # An end that names the forgery has seen it, so no time-out can have come between it and the counter.
        seen = expected.cause and others != errors
        raise wrong_errors("auth_failures did not grow", [] if seen else errors, delay)
    return check_in_time("the last error", max(errors).moment, expected.latest, observed)
