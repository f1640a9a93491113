"""Starts the tools in a clean environment that reaches only loopback."""

import subprocess

from harness.environment import LOOPBACK, scrubbed
from harness.processes import Processes

BASE = LOOPBACK | {"NCCL_RAS_ENABLE": "0"}


def run_together(*jobs):
    """Runs each (command, variables) at once, and gives their results."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Processes() as processes:
        for command, variables in jobs:
            processes.start(command, scrubbed(BASE | variables), **pipes)
        outputs = [process.communicate(timeout=240) for process in processes]
    for output in outputs:  # pytest shows this after a failure
        print(*output)
    return [subprocess.CompletedProcess(p.args, p.returncode, *out) for p, out in zip(processes, outputs, strict=True)]


def run(*words, **variables):
    return run_together((words, variables))[0]
