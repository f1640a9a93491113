"""Measures how long the machine kept a trial from running, which is the only evidence that allows a repeat."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

OVERSLEPT = "overslept"  # in place of a thread


class DelayMeter:
    """Follows the threads of some processes.

    The kernel counts the time for which a thread was ready to run and had no core. A thread that sleeps or blocks adds
    nothing to that, so a stall in the product cannot pass for load. The kernel does not count a stop of the process or
    of a virtual machine, so the caller also reports how much longer than asked its own sleeps took.
    """

    def __init__(self, *pids):
        self.pids = pids
        self.totals = Counter()  # seconds, by thread

    def slept(self, asked, taken):
        self.totals[OVERSLEPT] += max(taken - asked, 0)

    def sample(self):
        """Gives the totals so far. A thread that has ended keeps the total of its last sample."""
        for pid in self.pids:
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                    self.totals[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
        return dict(self.totals)


def longest_delay(earlier, later):
    """The most seconds that any one thread lost between two samples."""
    return max((total - earlier.get(thread, 0) for thread, total in later.items()), default=0)
