"""What one rank does through each way of using Hushring: it joins, runs rounds that it checks, and closes."""

import ctypes
import os
import struct
import threading
import time
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

from harness.abi import SUM, UINT32
from harness.c_api import Library, file_store
from harness.drivers.base import DeviceMemory, Failed, HostMemory
from harness.drivers.collnet import CollNetDriver
from harness.drivers.net import Driver

COMM_ID = 7


class GaveUp(Exception):
    """The test has ended a wait, as a framework's own time-out would."""


class Workload:
    """`plan` holds what Job.prepare sends. An error of the product's is raised as a Failed."""

    def __init__(self, plugin, logger, version, cudart=None):
        self.memory = DeviceMemory(cudart) if cudart else HostMemory()
        self.on_gpu = bool(cudart)
        self.step = ctypes.CDLL(None).step_counter_step

    def begin(self, plan):
        self.plan, self.size = plan, plan.words * 4
        if not hasattr(self, "source"):
            self.source, self.target = (self.memory.allocate(bytes(self.size)) for _ in range(2))

    def reach(self, phase):
        time.sleep(self.plan.delays.pop(phase, 0))
        self.step()

    def until(self, attempt):
        """Repeats an attempt until it gives something other than None, ever more slowly."""
        start = time.monotonic()
        while (outcome := attempt()) is None:
            if os.path.exists(self.plan.give_up):
                raise GaveUp
            time.sleep(min((time.monotonic() - start) / 32, 0.01))
        return outcome

    def content(self, number, *ranks):
        return struct.pack("I", sum(1000 * number + rank + 1 for rank in ranks)) * self.plan.words

    def fill(self, number):
        copy = self.memory.copy if self.on_gpu else ctypes.memmove
        copy(c_void_p(self.source), self.content(number, self.plan.rank), self.size)

    def expect(self, number, *ranks):
        assert self.memory.read(self.target, self.size) == self.content(number, *ranks), "wrong data"

    def expect_total(self, number):
        self.expect(number, *range(self.plan.ranks))


class Table(Workload):
    """What the plugin's two tables have in common. It ends as NCCL does in an abort."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tables = self.driver(*arguments)

    def prepare(self):
        self.listener, self.comm, self.regions = None, None, []
        self.reach("creation")
        try:
            self.tables.init(COMM_ID)
        except AssertionError:  # the plugin takes no device memory, and its next call says why
            self.tables.memory = HostMemory()
            self.tables.init(COMM_ID)
        if not self.listens():
            return None
        handle, self.listener = self.tables.listen()
        return handle

    def register(self):
        for address in (self.source, self.target):
            self.regions.append(self.tables.register(self.comm, address, self.size, self.memory.kind))

    def finish(self, request):
        self.step()
        assert self.until(lambda: self.tables.test(request)) == self.size

    def release(self):
        for region in self.regions:
            self.tables.call("deregMr", self.comm, region)
        self.tables.call(self.closer(), self.comm)
        self.tables.call("finalize", self.tables.context)


class Net(Table):
    """Rank 0 sends to rank 1."""

    driver = Driver

    def listens(self):
        return self.plan.rank == 1

    def closer(self):
        return "closeRecv" if self.listens() else "closeSend"

    def join(self, handles):
        def attempt():
            return self.tables.try_accept(self.listener) if self.listens() else self.tables.try_connect(handles[1])

        self.reach("connect")
        self.comm = attempt()
        self.reach("handshake")
        self.comm = self.comm or self.until(attempt)
        self.tables.call("closeListen", self.listener)
        self.register()

    def round(self, number):
        if self.listens():
            self.reach("receive")
            self.finish(self.tables.irecv(self.comm, self.target, self.size, self.regions[1]))
            self.expect(number, 0)
        else:
            self.fill(number)
            self.reach("send")
            self.finish(self.tables.isend(self.comm, self.source, self.size, self.regions[0]))


class CollNet(Table):
    driver = CollNetDriver

    def listens(self):
        return True

    def closer(self):
        return "closeColl"

    def join(self, handles):
        self.reach("connect")
        self.comm = self.tables.join(handles, self.listener)
        self.register()

    def round(self, number):
        self.fill(number)
        self.reach("collective")
        source, target = (self.source, self.size, self.regions[0]), (self.target, self.size, self.regions[1])
        self.finish(self.tables.iallreduce(self.comm, source, target, self.plan.words))
        self.expect_total(number)


class Api(Workload):
    """A round passes a message round the ring, and then is an allreduce."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.library = Library()
        self.call = self.library.call

    def start(self, name, *arguments):
        self.requests.append(self.library.start(name, self.comm, *arguments))

    def finish(self):
        self.step()
        while self.requests:
            self.call("wait", byref(self.requests.pop()), None)

    def prepare(self):
        self.comm, self.requests = c_void_p(), []
        # An emulated engine can take longer than the time-out to start, so start it while no peer waits.
        if self.on_gpu:
            with suppress(Failed):  # joining fails in the same way, and reports it
                self.comm = self.library.create(0, 1, device=0, creation=-1)
            self.call("comm_destroy", self.comm)
            self.comm = c_void_p()

    def join(self, _):
        plan = self.plan
        self.store = plan.store and file_store(Path(plan.store), self.step)
        fields = {"device": 0 if self.on_gpu else -1, "name": "job", "creation": plan.creation, "host_id": plan.node}
        fields |= {"store": self.store} if plan.store else {"address": plan.address}
        self.reach("creation")
        self.comm = self.library.create(plan.rank, plan.ranks, **fields)

    def round(self, number):
        plan, source, target = self.plan, c_void_p(self.source), c_void_p(self.target)
        before, after = (plan.rank - 1) % plan.ranks, (plan.rank + 1) % plan.ranks
        self.fill(number)
        self.reach("receive")
        self.start("irecv", target, c_uint64(self.size), before, 0)
        self.reach("send")
        self.start("isend", source, c_uint64(self.size), after, 0)
        self.finish()
        self.expect(number, before)
        self.reach("collective")
        self.start("iallreduce", source, target, c_uint64(plan.words), UINT32, SUM)
        self.finish()
        self.expect_total(number)

    def release(self):
        if self.comm and self.requests and self.plan.rank % 2:
            self.call("comm_abort", self.comm)
        self.call("comm_destroy", self.comm)
        for request in self.requests:
            self.call("request_free", byref(request))


class Nccl(Workload):
    """Real NCCL, which loads the plugin itself. A round is an allreduce."""

    blocking = True
    IN_PROGRESS, NOT_READY = 7, 600

    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_uint8 * 128),)

    class Config(ctypes.Structure):
        """As of NCCL 2.14. Later releases fill in the rest."""

        _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.library, self.stream = ctypes.CDLL(os.environ["LIBNCCL"]), c_void_p()
        self.spare = self.memory.allocate(b"")
        assert self.memory.cuda.cudaStreamCreate(byref(self.stream)) == 0

    def call(self, name, *arguments):
        if (result := getattr(self.library, "nccl" + name)(*arguments)) not in (0, self.IN_PROGRESS):
            raise Failed(name, result)

    def settled(self):
        state = c_int()
        self.call("CommGetAsyncError", self.comm, byref(state))
        if state.value not in (0, self.IN_PROGRESS):
            raise Failed("the communicator", state.value)
        return state.value == 0 or None

    def done(self):
        if (state := self.memory.cuda.cudaStreamQuery(self.stream)) not in (0, self.NOT_READY):
            raise Failed("the stream", state)
        return (self.settled() and state == 0) or None

    def prepare(self):
        self.comm, unique = c_void_p(), self.Id()
        if self.plan.rank == 0:
            self.call("GetUniqueId", byref(unique))
        return bytes(unique)

    def join(self, handles):
        config = self.Config(ctypes.sizeof(self.Config), 0xCAFEBEEF, 21400, self.blocking)
        unique = self.Id.from_buffer_copy(handles[0])
        time.sleep(self.plan.delays.pop("creation", 0))  # no step: all that waits here is NCCL's own bootstrap
        self.call("CommInitRankConfig", byref(self.comm), self.plan.ranks, unique, self.plan.rank, byref(config))
        self.until(self.settled)

    def round(self, number):
        self.fill(number)
        self.reach("collective" if number else "connect")
        buffers = c_void_p(self.source), c_void_p(self.target)
        self.call("AllReduce", *buffers, c_size_t(self.plan.words), UINT32, SUM, self.comm, self.stream)
        self.until(self.settled)
        self.step()
        self.until(self.done)
        self.expect_total(number)

    def release(self):
        # NCCL's kernel looks for an abort once in 10,000 spins, and an idle softgpu sleeps between spins.
        cuda, stream, aborted, non_blocking = self.memory.cuda, c_void_p(), threading.Event(), 1
        cuda.cudaStreamCreateWithFlags(byref(stream), non_blocking)

        def keep_awake():
            while not aborted.wait(0.001):
                cuda.cudaMemsetAsync(c_void_p(self.spare), 0, c_size_t(1), stream)

        (waker := threading.Thread(target=keep_awake)).start()
        try:
            self.call("CommAbort", self.comm)
        finally:
            aborted.set()
            waker.join()


class NonBlockingNccl(Nccl):
    """The only kind that may be aborted while it connects."""

    blocking = False


WORKLOADS = {"net": Net, "collnet": CollNet, "api": Api, "nccl": Nccl, "non-blocking nccl": NonBlockingNccl}
