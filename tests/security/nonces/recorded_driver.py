"""As plugin/driver.py, under the recorder, for the front that FRONT names: net, collnet or api."""

import ctypes
import os
import sys
import time
from ctypes import byref, c_char_p, c_uint64, c_void_p
from pathlib import Path

from harness.drivers.collnet import CollNetDriver
from harness.drivers.base import Failed
from harness.waiting import poll
from harness.drivers.masked_job import GET
from harness.drivers.masked_job import SET
from harness.drivers.masked_job import Config
from harness.drivers.masked_job import Store
from harness.drivers.transport import TransportDriver

UINT32, SUM = 3, 0


class Recorded:
    def hold_workers(self, held):
        ctypes.CDLL(None).recorder_hold_workers(held)

    def fork_without_handlers(self):
        os.fork = ctypes.PyDLL(None)._Fork


class Net(Recorded, TransportDriver):
    def post_many(self, comms, count, size):
        """Posts so many sends on each connection, and gives each one's registration and requests."""
        buffers = [self.buffer(comm, bytes(size)) for comm in comms]
        return [(b[2], [self.isend(comm, *b) for _ in range(count)]) for comm, b in zip(comms, buffers, strict=True)]

    def ping(self, sending, receiving, count, size):
        """Sends itself so many equal messages."""
        source, target = self.buffer(sending, b"\1" * size), self.blank(receiving, size)
        for _ in range(count):
            assert self.wait(self.isend(sending, *source), self.irecv(receiving, *target)) == [size, size]
        assert self.read(target) == b"\1" * size

    def start_afresh(self, comm_id):
        self.init(comm_id)
        self.ping(*self.connect_to_self(), 3, 40_000)


class CollNet(Recorded, CollNetDriver):
    pass


def store_in(folder):
    def put(_, key, value, size):
        draft = folder / f"{key.hex()}.draft"
        draft.write_bytes(ctypes.string_at(value, size))
        draft.rename(folder / key.hex())
        return 0

    def get(_, key, value, size, milliseconds):
        if not (folder / key.hex()).exists():
            time.sleep(0.002)
            return 1
        ctypes.memmove(value, (folder / key.hex()).read_bytes(), size)
        return 0

    return Store(None, SET(put), GET(get))


class Api(Recorded, TransportDriver):
    """One rank, with one communicator at a time."""

    def __init__(self, plugin, *arguments):
        super().__init__(plugin, *arguments)
        self.api = ctypes.CDLL(str(Path(plugin).with_name("libhushring.so")))
        self.api.hushring_last_error.restype = c_char_p
        self.device = 0 if len(arguments) == 3 else -1

    def call(self, name, *arguments):
        if status := getattr(self.api, f"hushring_{name}")(*arguments):
            raise Failed(self.api.hushring_last_error().decode(), status)

    def create(self, rank, size, folder, public_keys=None):
        """The name and the creation number are the same every time."""
        self.comm, self.rank, self.size, store = c_void_p(), rank, size, store_in(folder)
        config = Config(ctypes.sizeof(Config), rank, size, self.device, b"job", 0, host_id=b"node%d" % rank)
        keys = public_keys and (c_char_p * size)(*public_keys)
        config.store, config.public_keys = ctypes.addressof(store), keys and ctypes.addressof(keys)
        self.call("comm_create", byref(config), byref(self.comm))

    def plan(self, size):
        source, self.target = (self.memory.allocate(bytes([value]) * size) for value in (self.rank + 1, 0))
        request = c_void_p()
        buffers = c_void_p(source), c_void_p(self.target)
        self.call("allreduce_init", self.comm, *buffers, c_uint64(size // 4), UINT32, SUM, byref(request))
        return request

    def allreduces(self, size, times):
        """Starts one plan again and again, on the same values."""
        request, done = self.plan(size), ctypes.c_int()
        for _ in range(times):
            self.call("start", request, None)
            poll(lambda: self.call("test", byref(request), byref(done), None) or done.value or None)
            assert self.memory.read(self.target, size) == bytes([self.size * (self.size + 1) // 2]) * size
        self.call("request_free", byref(request))

    def begin_allreduce(self, size):
        self.call("start", self.plan(size), None)

    def end(self, *calls):
        for name in calls:
            self.call(name, self.comm)


if __name__ == "__main__":
    {"net": Net, "collnet": CollNet, "api": Api}[os.environ["FRONT"]](*sys.argv[1:]).serve()
