"""A trial is repeated only for a time-out that a measured scheduling delay explains."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from scheduling import DelayMeter, longest_delay
from verdict import Error, Expected, ExplainedByLoad, Observed, Violation, check_errors, wait_after_unread_bytes

from harness.waiting import until

REMOTE, INTERNAL = 6, 3
FORGERY = Error(10.1, REMOTE, "a record failed authentication")
HUNG_UP = Error(10.1, REMOTE, "the peer hung up")
TIME_OUT = Error(11.3, REMOTE, "no keep-alive for 2 s (HUSHRING_TIMEOUT): the peer is frozen or cut off")
GRACE_OVER = Error(10.3, REMOTE, "rank 1 has left or was cut off, and did not confirm the member table")
LOST_BYTES = Error(14, REMOTE, "bytes that the peer sent did not arrive within 2 s (HUSHRING_TIMEOUT)")
HEAVY_LOAD = 100  # time-outs of scheduling delay
SPIN = """
import time
input()
end = time.process_time() + 0.1
while time.process_time() < end: pass
print()
input()
"""


def check(errors, delay, tampered_at=10, auth_failures=1, since_tampering=None, **changes):
    """By default a forged record at the moment 10, which every end must name."""
    expected = Expected(True, {REMOTE}, "failed authentication", everyone_names_it=True, counted=True, latest=1.5)
    since_tampering = delay if since_tampering is None else since_tampering
    observed = Observed(errors, tampered_at, auth_failures, delay, since_tampering)
    return check_errors(expected._replace(**changes), observed)


@pytest.mark.parametrize("delay", [0, HEAVY_LOAD])
def test_the_right_errors_pass(delay):
    assert check([FORGERY, FORGERY._replace(moment=11)], delay) == 1
    assert check([FORGERY, TIME_OUT], delay, everyone_names_it=False) == pytest.approx(1.3)


@pytest.mark.parametrize(
    ("errors", "changes", "complaint"),
    [
        ([FORGERY, HUNG_UP], {}, "should say"),
        ([HUNG_UP, HUNG_UP], {"everyone_names_it": False}, "should say"),
        ([FORGERY], {"auth_failures": 0}, "did not grow"),
        ([FORGERY, TIME_OUT], {"auth_failures": 0, "everyone_names_it": False}, "did not grow"),
        ([HUNG_UP], {"auth_failures": 0, "cause": ""}, "did not grow"),
        ([TIME_OUT], {"auth_failures": 2}, "grew by 2"),
        ([TIME_OUT._replace(status=INTERNAL)], {}, "other than the network"),
        ([HUNG_UP], {"tampered_at": None}, "before the manipulation"),
        ([FORGERY], {"tampered_at": 11}, "before the manipulation"),
        ([HUNG_UP], {"may_fail": False}, "it failed"),
    ],
)
def test_no_load_excuses_a_wrong_text_status_or_counter(errors, changes, complaint):
    with pytest.raises(Violation, match=complaint):
        check(errors, HEAVY_LOAD, **changes)


@pytest.mark.parametrize(
    ("errors", "changes", "needed"),
    [
        ([FORGERY, TIME_OUT], {}, 0.5),
        ([TIME_OUT, HUNG_UP], {"tampered_at": None}, 0.5),
        ([TIME_OUT], {"may_fail": False}, 0.5),
        ([TIME_OUT], {"auth_failures": 0, "cause": ""}, 0.5),
        ([GRACE_OVER], {"may_fail": False}, 0.125),
        ([FORGERY._replace(moment=11.75)], {}, 0.25),
        ([FORGERY._replace(moment=12.5)], {}, 1),
        ([LOST_BYTES], {"cause": "", "since_tampering": 0}, 0.25),
    ],
)
def test_a_time_out_is_repeated_only_with_enough_delay(errors, changes, needed):
    with pytest.raises(ExplainedByLoad):
        check(errors, needed, **changes)
    with pytest.raises(Violation, match="scheduling delay"):
        check(errors, needed - 0.01, **changes)


def test_delay_before_the_manipulation_does_not_excuse_a_late_error():
    with pytest.raises(Violation, match=r"came after 2\.50"):
        check([FORGERY._replace(moment=12.5)], HEAVY_LOAD, since_tampering=0.1)


def test_a_hang_gets_more_time_only_after_a_delay_that_can_leave_bytes_unread():
    assert [wait_after_unread_bytes(delay, timeout=2) for delay in (0, 0.24, 2)] == [0, 0, 8.25]


def test_delays_of_threads_are_not_added_up():
    assert longest_delay({"old": 5}, {"old": 6, "new": 2, "other": 1.5}) == 2


def test_the_meter_counts_a_wait_for_a_core():
    """Three processes that each need 0.1 s of one core."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    rivals = [subprocess.Popen([sys.executable, "-uSc", SPIN], **pipes) for _ in range(3)]
    meter = DelayMeter(*(rival.pid for rival in rivals))
    before = meter.sample()
    for rival in rivals:
        os.sched_setaffinity(rival.pid, {min(os.sched_getaffinity(0))})
    for rival in rivals:
        rival.stdin.write(b"\n")
    assert [rival.stdout.readline() for rival in rivals] == [b"\n"] * 3
    after = meter.sample()
    for rival in rivals:
        rival.communicate(b"\n")
    assert longest_delay(before, after) > 0.05


def test_the_meter_does_not_count_a_process_that_blocks():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as blocked:
        until(lambda: "\nState:\tS" in Path(f"/proc/{blocked.pid}/status").read_text())
        meter = DelayMeter(blocked.pid)
        before = meter.sample()
        time.sleep(0.2)
        after = meter.sample()
    assert longest_delay(before, after) < 0.1


def test_the_meter_counts_only_what_a_sleep_overruns():
    meter = DelayMeter()
    meter.slept(asked=1, taken=0.25)
    meter.slept(asked=1, taken=1.5)
    meter.slept(asked=0, taken=0.25)
    assert longest_delay({}, meter.sample()) == 0.75
