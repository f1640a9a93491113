"""Polling, always with a limit."""

import time

PATIENCE = 60  # seconds, after which something has hung


def poll(attempt):
    """Repeats an attempt until it gives something other than None."""
    deadline = time.monotonic() + PATIENCE
    while (outcome := attempt()) is None:
        assert time.monotonic() < deadline, "no progress"
        time.sleep(0.0005)
    return outcome


def until(condition):
    poll(lambda: condition() or None)


def wait_for(condition, seconds=PATIENCE):
    """Gives whether the condition came true in time. It looks less and less often, so long waits cost little CPU."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.002 + waited / 16, 0.05))
    return True
