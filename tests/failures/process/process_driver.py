"""As harness/drivers/rank.py, with what a program or its machine may do to a process."""

import ctypes
import itertools
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

from harness.drivers.rank import Rank, serve
from harness.processes import state

LIBC = ctypes.CDLL(None)


def is_open(descriptor):
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


class ProcessDriver(Rank):
    def __init__(self, *arguments):
        if os.environ.get("CALL_AT_EXIT"):  # registered before CUDA's exit handlers, and so run after them
            self.handler = ctypes.CFUNCTYPE(None)(self.call_at_exit)
            LIBC.on_exit(self.handler, None)
        super().__init__(*arguments)

    def call_at_exit(self):
        self.workload.fill = lambda _: None
        print("at exit:", self.work(None, None)[0], file=sys.stderr)

    def after_a_round(self, action):
        """Calls a method from another thread, once the coming communicator is at work."""

        def wait_and_act():
            while self.rounds == 0:
                time.sleep(0.005)
            getattr(self, action)()

        self.helper = threading.Thread(target=wait_and_act)
        self.helper.start()

    def limit(self, kind, value):
        """None lifts the limit."""
        most = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if value is None else value, most))

    def spare_descriptors(self, count):
        unused = (number for number in itertools.count() if not is_open(number))
        self.limit(resource.RLIMIT_NOFILE, next(itertools.islice(unused, count, None)))

    def spare_pinnings(self, count):
        """Makes pinning fail after so many more calls. Gives False on a real GPU, which cannot be made to."""
        if told := hasattr(LIBC, "softgpu_spare_pinnings"):
            LIBC.softgpu_spare_pinnings(count)
        return told

    def free_buffers(self, once_posted):
        """The C API looks at a buffer when it is posted, so there the target goes just before the send."""
        workload = self.workload

        def free(address):
            assert workload.memory.cuda.cudaFree(ctypes.c_void_p(address)) == 0
            print("freed", file=sys.stderr)

        if once_posted:
            workload.reach = lambda phase: phase == "send" and free(workload.target)
        else:
            free(workload.source)
            workload.fill = lambda _: None

    def exit_now(self, status=0):
        LIBC.exit(status)

    def join(self, handles):
        self.workload.join(handles)

    def send_to(self, peer):
        """One message, outside any round."""
        workload = self.workload
        if os.environ["WORKLOAD"] == "net":
            return workload.round(0)
        workload.fill(0)
        workload.start("isend", ctypes.c_void_p(workload.source), ctypes.c_uint64(workload.size), peer, 0)
        workload.finish()

    def receive_from(self, peer):
        workload = self.workload
        if os.environ["WORKLOAD"] == "net":
            return workload.round(0)
        workload.start("irecv", ctypes.c_void_p(workload.target), ctypes.c_uint64(workload.size), peer, 0)
        workload.finish()
        workload.expect(0, peer)

    def abandon_a_transfer(self):
        """As NCCL does in an abort, on a connection of its own."""
        tables = self.workload.tables
        _, receiving = tables.connect_to_self()
        buffer = tables.blank(receiving, 1)
        tables.irecv(receiving, *buffer)
        tables.call("deregMr", receiving, buffer[2])

    def reset_connections(self):
        """Resets every TCP connection, as a firewall might."""
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if LIBC.getpeername(descriptor, ctypes.create_string_buffer(128), ctypes.byref(ctypes.c_int(128))) == 0:
                LIBC.connect(descriptor, bytes(16), 16)  # to AF_UNSPEC

    def fork(self, fate):
        """Gives the pid of a child that exits, lingers, or becomes a program that lingers, until a signal comes."""
        if child := os.fork():
            return child
        LIBC.alarm(120)  # should the test not end it
        os.close(sys.stdout.fileno())
        if fate == "exit":
            LIBC.exit(0)
        elif fate == "exec":
            os.execvpe("sleep", ["sleep", "120"], {"PATH": os.environ["PATH"]})
        signal.pause()

    def fork_many(self):
        self.children = []
        for fate in ("exit", "linger", "exec") * (8 if os.environ.get("SOAK") else 2):
            self.children.append((fate, self.fork(fate)))

    def reap(self):
        """Ends the children of fork_many. Gives each one's fate, its status and what it held open."""
        self.helper.join()
        found = []
        for fate, child in self.children:
            held = []
            if fate != "exit":
                while state(child) not in "SZ" or (
                    fate == "exec" and Path(f"/proc/{child}/comm").read_text() != "sleep\n"
                ):
                    time.sleep(0.005)
                held = [os.readlink(link) for link in Path(f"/proc/{child}/fd").iterdir()]
                os.kill(child, signal.SIGTERM)
            found.append((fate, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), held))
        return found

    def storm(self, period):
        """Raises SIGALRM at this period, and gives how many came so far. Python's handlers lack SA_RESTART."""

        def note(*_):
            self.signals += 1

        self.signals = getattr(self, "signals", 0)
        signal.signal(signal.SIGALRM, note)
        signal.setitimer(signal.ITIMER_REAL, period, period)
        return self.signals

    def limit_files(self, size):
        """Limits the size of files. The log is exempt, since it goes through a pipe from now on."""
        reader, writer = os.pipe()
        os.posix_spawnp("cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)])
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        self.limit(resource.RLIMIT_FSIZE, size)

    def break_pipe_at(self, descriptor):
        reader, writer = os.pipe()
        os.dup2(writer, descriptor)
        os.close(reader)


if __name__ == "__main__":
    serve(ProcessDriver)
