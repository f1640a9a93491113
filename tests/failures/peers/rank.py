"""rank.py PLUGIN LOGGER VERSION [CUDART]: a rank on the front that FRONT names, on behalf of a Job (see job.py)."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("plugin", "api")]

from driver import Driver, Failed
from fronts import FRONTS, GaveUp

PR_SET_THP_DISABLE = 41


class Rank:
    outcome, serve = Driver.outcome, Driver.serve

    def __init__(self, *arguments):
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        # Where a hundred ranks start at once in a virtual machine, a first touch of huge pages can take seconds.
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self.front = FRONTS[os.environ["FRONT"]](*arguments)
        self.rounds = 0

    def prepare(self, plan):
        """Gives what the other ranks need to join this one."""
        self.rounds = 0
        self.front.begin(SimpleNamespace(**plan))
        return self.front.prepare()

    def work(self, handles, rounds):
        """Joins, if there are handles, and runs so many rounds, or with None until one fails. Gives a job.Outcome."""
        error = None
        try:
            if handles:
                self.front.join(handles)
            while self.rounds != rounds:
                self.front.round(self.rounds)
                self.rounds += 1
        except Failed as failure:
            error = str(failure.args[0])
        except GaveUp:
            error = "gave up"
        return error, self.rounds, time.monotonic()

    def release(self):
        """Gives the seconds that it takes to let go of everything and to see the GPU idle, and the GPU's status."""
        start = time.monotonic()
        self.front.release()
        status = self.front.memory.cuda.cudaDeviceSynchronize() if self.front.on_gpu else 0
        return time.monotonic() - start, status


def serve(kind):
    # NCCL and UCX log to standard output, which carries our answers.
    answers = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = open(answers, "w")  # noqa: SIM115
    ctypes.CDLL(None).setlinebuf(ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stdout"))
    kind(*sys.argv[1:]).serve()


if __name__ == "__main__":
    serve(Rank)
