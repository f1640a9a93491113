"""net.py PLUGIN LOGGER VERSION [CUDART]: calls the plugin as NCCL would.

With CUDART, buffers are device memory. Pointers travel as integers.
"""

import ctypes
import os
import pickle
import sys
import time
from ctypes import byref, c_int, c_void_p

from harness import abi
from harness.drivers.base import DeviceMemory, Failed, HostMemory, Server
from harness.waiting import poll

JUNK = 0x5A5A5A5A  # in every output on entry, since NCCL does not clear them
FILL = b"\xa5"  # in every receive buffer on entry
GUARD = 64  # bytes of FILL behind it


# The plugin's objects that are still open. LeakSanitizer must find pointers to them, or it reports them as leaks.
HELD = {}
CLOSERS = ("closeListen", "closeSend", "closeRecv", "closeColl", "deregMr", "finalize")


class Tables:
    """One method for each entry, the same in every version."""

    def __init__(self, plugin, logger, version):
        self.version = version
        self.library = ctypes.CDLL(plugin, os.RTLD_NOW | os.RTLD_LOCAL)
        self.table = abi.table_type(version).in_dll(self.library, f"ncclNetPlugin_v{version}")
        self.logger = ctypes.cast(ctypes.CDLL(logger).logLikeNccl, c_void_p)
        self.config = byref(c_int(-1))
        self.context = None
        self.handles = {}

    def since(self, version, *arguments):
        return arguments if self.version >= version else ()

    def call(self, entry, *arguments):
        if entry in CLOSERS:
            HELD.pop(arguments[-1], None)
        if result := getattr(self.table, entry)(*arguments):
            raise Failed(entry, result)

    def create(self, entry, before, after=(), initial=JUNK):
        """Calls an entry that gives a pointer, which it must always write, and must leave null after an error."""
        pointer = c_void_p(initial)
        try:
            self.call(entry, *before, byref(pointer), *after)
        except Failed:
            assert pointer.value is None, f"{entry} gave an error and a pointer"
            raise
        assert pointer.value not in (JUNK, abi.OPTIONAL_COMPLETION), f"{entry} did not write its result"
        if entry in ("init", "listen", "connect", "accept", "regMr"):
            HELD[pointer.value] = pointer
        return pointer.value

    def name(self):
        return self.table.name

    def null_entries(self):
        return {name for name, _ in self.table._fields_ if not getattr(self.table, name)}

    def init(self, comm_id):
        """Makes a communicator the current one, and gives its context."""
        if self.version >= 11:
            self.context = self.create("init", [], [comm_id, self.config, self.logger, None])
        else:
            self.call("init", self.logger, *self.since(10, None))
        return self.context

    def devices(self):
        count = c_int(JUNK)
        self.call("devices", byref(count))
        return count.value

    def properties(self, device=0):
        kind = abi.properties_type(self.version)
        space = ctypes.create_string_buffer(FILL * (ctypes.sizeof(kind) + GUARD))
        self.call("getProperties", device, space)
        assert space.raw[ctypes.sizeof(kind) : -1] == FILL * GUARD, "getProperties wrote past the struct"
        fields = {name: getattr(kind.from_buffer(space), name) for name, _ in kind._fields_}
        return {name: list(value) if name == "devs" else value for name, value in fields.items()}

    def listen(self, device=0):
        handle = ctypes.create_string_buffer(FILL * (abi.HANDLE_BYTES + GUARD))
        listener = self.create("listen", [*self.since(11, self.context), device, handle])
        assert handle.raw[abi.HANDLE_BYTES : -1] == FILL * GUARD, "listen wrote past the handle"
        assert handle.raw.startswith(abi.HANDLE_PREFIX)
        return handle.raw[len(abi.HANDLE_PREFIX) : abi.HANDLE_BYTES], listener

    def try_connect(self, handle, device=0):
        # Every retry gets the same copy.
        copy = self.handles.setdefault(handle, ctypes.create_string_buffer(abi.HANDLE_PREFIX + handle))
        config = [self.config] * (self.version == 10)
        return self.create("connect", [*self.since(11, self.context), device, *config, copy], self.since(7, None))

    def try_accept(self, listener):
        return self.create("accept", [listener], self.since(7, None))

    def register(self, comm, address, size, kind):
        return self.create("regMr", [comm, address, size, kind])

    def isend(self, comm, address, size, region, tag=0):
        return self.create("isend", [comm, address, size, tag, region, *self.since(10, None)])

    def irecv(self, comm, address, size, region, tag=0, initial=JUNK, count=1):
        kinds = (c_void_p, abi.size_type(self.version), c_int, c_void_p)
        values = (address, size, tag, region)
        arrays = [(kind * count)(*[value] * count) for kind, value in zip(kinds, values, strict=True)]
        request = self.create("irecv", [comm, count, *arrays, *self.since(10, (c_void_p * count)())], initial=initial)
        for array in arrays:  # they are on NCCL's stack
            ctypes.memset(array, 0xFF, ctypes.sizeof(array))
        return request

    def iflush(self, comm, address, size, region):
        return self.create("iflush", [comm, 1, byref(c_void_p(address)), byref(c_int(size)), byref(c_void_p(region))])

    def test(self, request, with_size=True):
        """Gives the size, or None if the request is not done."""
        done, sizes = c_int(JUNK), (c_int * 2)(JUNK, JUNK)
        self.call("test", request, byref(done), sizes if with_size else None)
        assert done.value in (0, 1) and sizes[1] == JUNK
        return sizes[0] if done.value else None


class Driver(Tables, Server):
    """Adds buffers, and the loops that NCCL's proxy runs."""

    def __init__(self, plugin, logger, version, cudart=None):
        super().__init__(plugin, logger, int(version))
        self.memory = DeviceMemory(cudart) if cudart else HostMemory()

    def init(self, comm_id):
        context = super().init(comm_id)
        if self.memory.kind == abi.CUDA:
            assert self.properties()["ptrSupport"] & abi.CUDA
            self.profiler = (c_void_p(), c_int())  # the plugin may keep the address of the mask
            table = abi.ProfilerV5.in_dll(self.library, "ncclProfiler_v5")
            assert table.init(byref(self.profiler[0]), comm_id, byref(self.profiler[1]), b"", 2, 2, 0, self.logger) == 0
        return context

    def connect(self, handle):
        try:
            return poll(lambda: self.try_connect(handle))
        finally:
            del self.handles[handle]

    def accept(self, listener):
        comm = poll(lambda: self.try_accept(listener))
        self.call("closeListen", listener)
        return comm

    def connect_to_self(self):
        handle, listener = self.listen()
        ends = [None, None]

        def advance():
            ends[:] = ends[0] or self.try_connect(handle), ends[1] or self.try_accept(listener)
            return ends if all(ends) else None

        poll(advance)
        self.call("closeListen", listener)
        return ends

    def buffer(self, comm, content, offset=0):
        """Gives the address, size and registration of a new buffer."""
        address = self.memory.allocate(FILL * offset + content + FILL * GUARD) + offset
        return address, len(content), self.register(comm, address, len(content), self.memory.kind)

    def blank(self, comm, size, offset=0):
        return self.buffer(comm, FILL * size, offset)

    def read(self, buffer):
        address, size, _ = buffer
        content = self.memory.read(address, size + GUARD)
        assert content[size:] == FILL * GUARD, "the plugin wrote past a buffer"
        return content[:size]

    def wait(self, *requests):
        """Tests the requests in turn until all are done, and gives their sizes."""
        sizes = [None] * len(requests)

        def advance():
            sizes[:] = [self.test(one) if size is None else size for one, size in zip(requests, sizes, strict=True)]
            return None if None in sizes else sizes

        return poll(advance)

    def send(self, comm, *messages, tag=0):
        for message in messages:
            buffer = self.buffer(comm, message)
            assert self.wait(self.isend(comm, *buffer, tag)) == [len(message)]
            assert self.read(buffer) == message, "the plugin wrote to a send buffer"

    def send_until_failure(self, comm):
        """A send is done once its buffer is free, so the news of a failure may reach only a later one."""
        buffer = self.buffer(comm, b"")

        def attempt():
            self.wait(self.isend(comm, *buffer))
            time.sleep(0.01)

        poll(attempt)

    def receive(self, comm, *capacities, tag=0):
        messages = []
        for capacity in capacities:
            buffer = self.blank(comm, capacity)
            (size,) = self.wait(self.irecv(comm, *buffer, tag))
            content = self.read(buffer)
            assert content[size:] == FILL * (capacity - size), "the plugin wrote past a message"
            messages.append(content[:size])
        return messages

    def overwrite(self, buffer, content):
        ctypes.memmove(buffer[0], content, buffer[1])

    def in_forked_child(self, calls):
        """Gives the outcomes of calls in a child, which then exits normally."""
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.write(writer, pickle.dumps([self.outcome(method, arguments, {}) for method, *arguments in calls]))
            ctypes.CDLL(None).exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            outcomes = pickle.load(pipe)
        assert os.waitpid(child, 0)[1] == 0
        return outcomes


if __name__ == "__main__":
    Driver(*sys.argv[1:]).serve()
