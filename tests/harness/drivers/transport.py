"""As net.py, with the loops that the transports' tests need."""

import ctypes
import os
import random
import resource
import sys
import time
from collections import deque

from harness.drivers.base import divert_stdout
from harness.drivers.net import Driver
from harness.waiting import poll

DEPTH = 8  # requests in flight on a connection, as under NCCL


def content(seed, size):
    return random.Random(seed).randbytes(size)


class TransportDriver(Driver):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def listen_many(self, count):
        return [self.listen(index % self.devices()) for index in range(count)]

    def all_of(self, attempt, items):
        """Repeats an attempt on each item, in turn, until all have given something."""
        results = [None] * len(items)

        def advance():
            results[:] = [result or attempt(item) for result, item in zip(results, items, strict=True)]
            return results if all(results) else None

        return poll(advance)

    def connect_many(self, handles):
        return self.all_of(lambda each: self.try_connect(each[1], each[0] % self.devices()), list(enumerate(handles)))

    def accept_many(self, listeners):
        comms = self.all_of(self.try_accept, listeners)
        for listener in listeners:
            self.call("closeListen", listener)
        return comms

    def stream(self, sending, comms, sizes):
        """Sends or receives seeded messages of these sizes on every connection at once, and checks what arrives."""
        spare = 0 if sending else 50
        waiting = {comm: deque(enumerate(sizes, 1000 * index)) for index, comm in enumerate(comms)}
        buffers, posted = {}, {comm: deque() for comm in comms}

        def step(comm):
            if waiting[comm] and len(posted[comm]) < DEPTH:
                seed, size = waiting[comm][0]
                if seed not in buffers:
                    buffers[seed] = (
                        self.buffer(comm, content(seed, size)) if sending else self.blank(comm, size + spare)
                    )
                if request := (self.isend if sending else self.irecv)(comm, *buffers[seed]):
                    posted[comm].append((request, *waiting[comm].popleft()))
                    return True
            if not posted[comm] or (moved := self.test(posted[comm][0][0])) is None:
                return False
            _, seed, size = posted[comm].popleft()
            assert moved == size and self.read(buffers[seed]) == content(seed, size) + b"\xa5" * spare
            return True

        def advance():
            while sum(map(step, comms)):
                continue
            return None if any(waiting.values()) or any(posted.values()) else True

        poll(advance)

    def post_zeros(self, comm, sending, size):
        """Gives the buffer and the request."""
        buffer = self.buffer(comm, bytes(size)) if sending else self.blank(comm, size)
        return buffer, (self.isend if sending else self.irecv)(comm, *buffer)

    def send_until_stuck(self, comm, size):
        """Gives how many sends were done before one stayed undone for 0.3 seconds, and that one."""
        buffer = self.buffer(comm, bytes(size))
        for done in range((1 << 30) // size):
            request, deadline = self.isend(comm, *buffer), time.monotonic() + 0.3
            while self.test(request) is None:
                if time.monotonic() > deadline:
                    return done, request
                time.sleep(0.002)
        raise AssertionError("nothing pushes back")

    def first_byte(self, buffer):
        return self.memory.read(buffer[0], 1)

    def footprint(self):
        """What a library might change in its process: signal handlers, patched system calls and variables."""
        libc = ctypes.CDLL(None)
        with open("/proc/self/status") as status:
            caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt")) & 0x7FFFFFFF
        code = [ctypes.string_at(libc[name], 32) for name in ("mmap", "munmap", "madvise", "brk", "sbrk", "malloc")]
        libc.getenv.restype = ctypes.c_char_p
        return caught, code, [libc.getenv(name) for name in (b"UCX_MEM_EVENTS", b"UCX_ERROR_SIGNALS")]

    def threads_that_take_signals(self):
        def takes(task):
            with open(f"/proc/self/task/{task}/status") as status:
                return not next(int(line.split()[1], 16) for line in status if line.startswith("SigBlk")) & 1 << 14

        return sum(map(takes, os.listdir("/proc/self/task")))

    def variable(self, name):
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        return getenv(name.encode())

    def libraries(self):
        with open("/proc/self/maps") as maps:
            return {os.path.basename(line.split()[-1]) for line in maps}

    def serve(self):
        divert_stdout()
        super().serve()


if __name__ == "__main__":
    TransportDriver(*sys.argv[1:]).serve()
