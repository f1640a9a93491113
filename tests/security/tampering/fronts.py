"""The ends of a trial: generators that yield while they wait and may raise Failed, so one thread runs them all."""

import ctypes
import os
import socket
from collections import deque
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from threading import Condition, Thread

from abi import INVALID_USAGE, REMOTE_ERROR
from buffers import Inbox, Outbox, messages, sums
from driver import DeviceMemory, Driver, Failed, HostMemory, Tables
from masked_job import GET, SET, Config, Store
from node import BUILD, COMM_ID, LOGGER, PLUGIN
from peer import NOISE_BYTES, PREAMBLE_BYTES, Handle
from relay import AGGREGATOR, LOOPBACK, NET, Connection
from verdict import Violation

FOLLOW_UPS = [8] * 40  # small messages after the exchange, since an end hears of a failure only when it is used
WINDOW = 16
LONGEST_TURN = 128  # messages, before the relay must have its turn
INT32, SUM = 2, 0
LANE = 5
TAGGED_BYTES = 1024 * 4  # of int32, under one of HEAR's tags


def until(attempt):
    while (outcome := attempt()) is None:
        yield
    return outcome


def in_order(numbers, post, test, arrived=lambda size: None):
    """Keeps a window of requests going."""
    waiting, posted = deque(numbers), deque()
    while waiting or posted:
        try:
            while waiting and len(posted) < WINDOW and (request := post(waiting[0])):
                posted.append(request)
                waiting.popleft()
        except Failed:
            waiting.clear()
            while posted and (size := test(posted.popleft())) is not None:  # these may have ended before the failure
                arrived(size)
            raise
        if (size := test(posted[0])) is None:
            yield
        else:
            posted.popleft()
            arrived(size)
            if len(waiting) % LONGEST_TURN == LONGEST_TURN - 1:
                yield


class Front:
    """A trial calls a subclass's `ends`, `name`, `explain`, `unreached`, `close` and `write_counters`."""

    def __init__(self, scenario, shared):
        self.scenario, self.shared = scenario, shared
        self.cudart = os.environ["CUDART"] if scenario.on_device else None
        self.sizes = [*scenario.sizes, *FOLLOW_UPS]
        self.exchange, self.follow_ups = range(len(scenario.sizes)), range(len(scenario.sizes), len(self.sizes))
        self.contents = cache(lambda sender: messages(self.sizes, sender))

    def begin(self):
        self.memory = DeviceMemory(self.cudart) if self.cudart else HostMemory()
        self.outboxes, self.inboxes = {}, {}  # by sender
        self.published = {}  # handles or rows


class Plugin(Front):
    """One connection, or two side by side."""

    NETWORK_ERRORS, USAGE_ERROR = (REMOTE_ERROR,), INVALID_USAGE

    def __init__(self, scenario, shared):
        super().__init__(scenario, shared)
        self.driver = Driver(str(PLUGIN), str(LOGGER), 12, self.cudart)
        self.contexts = [self.driver.init(COMM_ID + number) for number in range(1 if self.cudart else 2)]

    def ends(self, trial):
        self.begin()
        how, self.closing = trial.manipulation, []
        pair = how.kind.startswith(("splice two connections", "swap the handles"))
        numbers, ends = range(1 + (pair and not self.cudart)), {}
        contexts = [self.contexts[number * (how.differing == "communicator")] for number in numbers]
        for number in numbers:
            self.driver.context = contexts[number]
            self.published[number], listener = self.driver.listen()
            self.closing.append(("closeListen", listener))
            sender = 1 - number if trial.crossed else number
            self.outboxes[number] = Outbox(self.memory, self.contents(number))
            self.inboxes[number] = Inbox(self.memory, self.contents(sender))
            tag = number * (how.differing == "tag")
            ends[f"sender {number}"] = self.send(trial, number, contexts[number], tag)
            ends[f"receiver {number}"] = self.receive(trial, number, listener, tag)
        return ends

    def adopt(self, comm, close, buffers):
        region = self.driver.register(comm, buffers.address, len(buffers.initial), self.memory.kind)
        self.closing += (close, comm), ("deregMr", comm, region)
        return region

    def send(self, trial, number, context, tag):
        driver, outbox = self.driver, self.outboxes[number]
        handle = trial.deliver(number, list(self.published.values()), number)

        def try_connect():
            driver.context = context
            return driver.try_connect(handle)

        comm = yield from until(try_connect)
        region = self.adopt(comm, "closeSend", outbox)

        def post(message):
            return driver.isend(comm, *outbox[message], region, tag)

        yield from in_order(self.exchange, post, driver.test)
        for follow_up in self.follow_ups:
            yield from trial.await_follow_up(f"sender {number}")
            yield from in_order([follow_up], post, driver.test)

    def receive(self, trial, number, listener, tag):
        driver, inbox = self.driver, self.inboxes[number]
        comm = yield from until(lambda: driver.try_accept(listener))
        region = self.adopt(comm, "closeRecv", inbox)

        def post(message):
            return driver.irecv(comm, *inbox[message], region, tag)

        yield from in_order(self.exchange, post, driver.test, inbox.arrived)
        for follow_up in self.follow_ups:
            trial.finished[f"receiver {number}"] += 1
            yield from in_order([follow_up], post, driver.test, inbox.arrived)

    def explain(self, failure, log):
        """Gives the status and the text. `log` is from the failing step, in which other threads may have warned too."""
        warnings = [line for line in log.splitlines() if "NCCL WARN" in line and "still waiting" not in line]
        if not warnings:
            raise Violation(f"{failure.args[0]} failed without a warning")
        return failure.args[1], "\n".join(warnings)

    def unreached(self, relay):
        """The listeners at which no handshake has arrived. They cannot tell that from a late peer, and wait."""
        openings = [flow.delivered for flow in relay.flows if len(flow.delivered) >= PREAMBLE_BYTES + NOISE_BYTES]
        return {
            f"receiver {number}"
            for number, handle in self.published.items()
            if not any(opening.startswith(Handle.parse(handle).preamble(0)) for opening in openings)
        }

    def name(self, port, listener):
        ids = [Handle.parse(handle).listener for handle in self.published.values()]
        return Connection(ids.index(listener) if listener in ids else -1, NET)

    def close(self):
        for call in reversed(self.closing):
            self.driver.call(*call)
        self.driver.handles.clear()

    def write_counters(self):
        self.driver.call("finalize", Tables.init(self.driver, COMM_ID + 2))


class Api(Front):
    """Ranks that are each a node. They send each other messages, or else run allreduces, which an aggregator may do."""

    NETWORK_ERRORS, USAGE_ERROR = (3, 4), 1

    def __init__(self, scenario, shared):
        super().__init__(scenario, shared)
        self.library = ctypes.CDLL(str(BUILD / "lib/libhushring.so"))
        self.library.hushring_last_error.restype = c_char_p
        self.totals = sums(self.contents(0), self.contents(1)) if scenario.allreduce else None

    def call(self, name, *arguments):
        if status := getattr(self.library, f"hushring_{name}")(*arguments):
            raise Failed(name, status, self.library.hushring_last_error().decode(errors="replace"))

    def ends(self, trial):
        self.begin()
        self.comms, self.requests, self.threads, self.arrivals, self.changed = [], [], [], 0, Condition()
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.address = b"%s:%d" % (LOOPBACK.encode(), probe.getsockname()[1])
        for rank in range(self.scenario.ranks):
            if self.scenario.hear:
                self.inboxes[rank] = Inbox(self.memory, self.totals, gap=16, grain=TAGGED_BYTES)
            elif self.scenario.allreduce:  # it may use its output as scratch
                self.inboxes[rank] = Inbox(self.memory, self.totals, [self.contents(0), self.contents(1)], gap=16)
            else:
                self.inboxes[rank] = Inbox(self.memory, self.contents(rank))
            self.outboxes[rank] = Outbox(self.memory, self.contents(rank), gap=16)
        return {f"rank {rank}": self.run_rank(trial, rank) for rank in range(self.scenario.ranks)}

    def store(self, trial, rank):
        def put(_, key, value, size):
            with self.changed:
                self.published[rank] = ctypes.string_at(value, size)
                self.changed.notify_all()
            return 0

        def get(_, key, value, size, milliseconds):
            with self.changed:
                if not self.changed.wait_for(lambda: len(self.published) == self.scenario.ranks, milliseconds / 1000):
                    return 1
            if self.scenario.late and rank == 0:
                trial.relay.answered.wait(trial.timeout * self.scenario.late)
            rows = [row for _, row in sorted(self.published.items())]
            ctypes.memmove(value, trial.deliver(rank, rows, int(key.rsplit(b"/", 1)[1])), size)
            return 0

        return Store(None, SET(put), GET(get))

    def create(self, trial, rank):
        # The same name and creation number every time, so that a replay has its best chance.
        device = 0 if self.cudart else -1
        config = Config(ctypes.sizeof(Config), rank, self.scenario.ranks, device, b"job", 0, host_id=b"node%d" % rank)
        store, address = self.store(trial, rank), c_char_p(self.address)
        if self.scenario.by_address:
            config.address = ctypes.cast(address, c_void_p)
        else:
            config.store = ctypes.addressof(store)
        if self.scenario.parties:
            key_file, public_keys = c_char_p(self.shared.key_files[rank]), (c_char_p * 3)(*self.shared.public_keys)
            config.key_file, config.public_keys = ctypes.cast(key_file, c_void_p), ctypes.addressof(public_keys)
        comm = c_void_p()
        try:
            self.call("comm_create", byref(config), byref(comm))
        except Failed as failure:
            return failure
        self.comms.append(comm)
        return comm

    def start(self, name, *arguments):
        self.call(name, *arguments, None, byref(request := c_void_p()))
        self.requests.append(request)
        return request

    def test(self, request):
        done, size = c_int(), c_uint64()
        self.call("test", byref(request), byref(done), byref(size))
        return size.value if done else None

    def run_rank(self, trial, rank):
        created = []
        self.threads.append(Thread(target=lambda: created.append(self.create(trial, rank)), daemon=True))
        self.threads[-1].start()
        comm = yield from until(lambda: created[0] if created else None)
        if isinstance(comm, Failed):
            raise comm
        after, before = ((rank + step) % self.scenario.ranks for step in (1, -1))
        outbox, inbox = self.outboxes[rank], self.inboxes[before]

        def transfer(name, buffers, peer):
            return lambda n: self.start(name, comm, c_void_p(buffers[n][0]), c_uint64(buffers[n][1]), peer, LANE)

        def allreduce(n):
            buffers = c_void_p(outbox[n][0]), c_void_p(inbox[n][0])
            return self.start("iallreduce", comm, *buffers, c_uint64(self.sizes[n] // 4), INT32, SUM)

        def run(numbers):
            if self.scenario.allreduce:
                return (
                    yield from in_order(numbers, allreduce, self.test, lambda _: inbox.arrived(self.sizes[inbox.done]))
                )
            yield from in_order(numbers, transfer("isend", outbox, after), self.test)
            yield from in_order(numbers, transfer("irecv", inbox, before), self.test, inbox.arrived)

        yield from run(self.exchange)
        for follow_up in self.follow_ups:
            yield from trial.await_follow_up(f"rank {rank}")
            yield from run([follow_up])

    def explain(self, failure, log):
        return failure.args[1:]

    def unreached(self, relay):
        return set()

    def name(self, port, listener):
        if port != self.shared.aggregator_port:
            return Connection(int.from_bytes(listener[10:14], "big"), int.from_bytes(listener[14:], "big"))
        # Nothing in clear tells clients apart, so every further attempt counts as the first client's.
        self.arrivals += 1
        return Connection(int(self.arrivals == 2), AGGREGATOR)

    def close(self):
        for thread in self.threads:
            thread.join()
        for comm in self.comms:
            self.call("comm_destroy", comm)
        for request in self.requests:
            with suppress(Failed):
                self.test(request)

    def write_counters(self):
        config, comm = Config(ctypes.sizeof(Config), 0, 1, -1), c_void_p()
        self.call("comm_create", byref(config), byref(comm))
        self.call("comm_destroy", comm)
