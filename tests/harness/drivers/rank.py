"""rank.py PLUGIN LOGGER VERSION [CUDART]: a rank of a job.Job, which runs the workload that WORKLOAD names."""

import ctypes
import os
import signal
import sys
import time
from types import SimpleNamespace

from harness.drivers.base import Failed, Server, divert_stdout
from harness.drivers.workloads import WORKLOADS, GaveUp

PR_SET_THP_DISABLE = 41


class Rank(Server):
    def __init__(self, *arguments):
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        # Where a hundred ranks start at once in a virtual machine, a first touch of huge pages can take seconds.
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self.workload = WORKLOADS[os.environ["WORKLOAD"]](*arguments)
        self.rounds = 0

    def prepare(self, plan):
        """Gives what the other ranks need to join this one."""
        self.rounds = 0
        self.workload.begin(SimpleNamespace(**plan))
        return self.workload.prepare()

    def work(self, handles, rounds):
        """Joins, if there are handles, and runs so many rounds, or with None until one fails. Gives a job.Outcome."""
        error = None
        try:
            if handles:
                self.workload.join(handles)
            while self.rounds != rounds:
                self.workload.round(self.rounds)
                self.rounds += 1
        except Failed as failure:
            name, _, *message = failure.args
            error = message[0] if message else name
        except GaveUp:
            error = "gave up"
        return error, self.rounds, time.monotonic()

    def release(self):
        """Gives the seconds that it takes to close everything and to see the GPU idle, and the GPU's status."""
        start = time.monotonic()
        self.workload.release()
        status = self.workload.memory.cuda.cudaDeviceSynchronize() if self.workload.on_gpu else 0
        return time.monotonic() - start, status


def serve(kind):
    divert_stdout()
    kind(*sys.argv[1:]).serve()


if __name__ == "__main__":
    serve(Rank)
