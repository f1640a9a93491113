"""The native files that the package carries, and the entry points that become its programs."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

BIN = Path(__file__).parent / "bin"
LIB = Path(__file__).parent / "lib"


def become(program: str) -> NoReturn:
    # Python ignores these, and the job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(BIN / program, [program, *sys.argv[1:]])


def hushring() -> NoReturn:
    become("hushring")


def hushring_perf() -> NoReturn:
    become("hushring-perf")
