"""Starts the tools in a clean environment that reaches only loopback."""

import base64
import os
import socket
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
ON_GPU = [BUILD / "tests/bin/on-gpu", "--"]
LAUNCHERS = ("NCCL_", "HUSHRING_", "SLURM_", "OMPI_", "PMI_", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE")
BASE = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS)} | {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_CONF_FILE": os.devnull,
}


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def together(*jobs):
    """Runs each (command, variables) at once, and gives their results."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(list(map(str, words)), env=BASE | variables, **pipes) for words, variables in jobs]
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:  # pytest shows this after a failure
        print(*output)
    return [subprocess.CompletedProcess(p.args, p.returncode, *out) for p, out in zip(processes, outputs, strict=True)]


def run(*words, **variables):
    return together((words, variables))[0]
