"""Starting processes, running cases at the same time, and reading and limiting what a process holds."""

import os
import re
import resource
import socket
import subprocess
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}  # options for Processes.start


_reserved = deque(maxlen=64)


def free_port():
    """A port of loopback that a listener with SO_REUSEADDR can take, and that refuses connections until then.

    A socket stays bound to it, or the kernel could give the same port to the next socket that asks for any.
    """
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def free_address():
    return f"127.0.0.1:{free_port()}"


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


class Processes(list):
    """The processes that were started through it. Leaving its `with` block kills those that still run."""

    def start(self, command, environment, **options):
        self.append(subprocess.Popen(list(map(str, command)), env=environment, **options))
        return self[-1]

    def start_logged(self, command, environment, log_file):
        with open(log_file, "wb") as log:
            return self.start(command, environment, stdout=log, stderr=log)

    def kill(self):
        for process in self:
            process.kill()
        for process in self:
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def side_by_side(function, cases, at_once=16):
    """Calls the function on threads, for cases that mostly wait. Every failure is printed, and the first is raised."""

    def run(case):
        try:
            return function(case)
        except Exception as error:
            print("FAILED:", error, error.__cause__ or "")
            raise

    with ThreadPoolExecutor(at_once) as threads:
        futures = [threads.submit(run, case) for case in cases]
    return [future.result() for future in futures]


def lines_with(log, *words):
    return [line for line in log.splitlines() if all(word in line for word in words)]


def state(pid):
    """The kernel's letter: S for sleeping, T for stopped, Z for ended and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def status(process, field):
    """A field of /proc/PID/status, in bytes if it is a size."""
    number, unit = re.search(rf"{field}:\s*(\d+)( kB)?", Path(f"/proc/{process.pid}/status").read_text()).groups()
    return int(number) * (KIB if unit else 1)


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def limit_descriptors(process, most):
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (most, most))


def cap_memory(process, room):
    """From now on an allocation fails unless it fits in `room` bytes beyond what the process has, touched or not."""
    most = status(process, "VmData") + room
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (most, most))
