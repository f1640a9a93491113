"""The ends of a trial: generators that yield while they wait and may raise Failed, so one thread runs them all."""

import os
from collections import deque
from contextlib import suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from threading import Condition, Thread

from buffers import Inbox, Outbox, messages, sums
from relay import AGGREGATOR, NET, Connection
from verdict import Violation

from harness import c_api
from harness.abi import INT32, INVALID_USAGE, REMOTE_ERROR, SUM
from harness.drivers.base import DeviceMemory, Failed, HostMemory
from harness.drivers.net import Driver, Tables
from harness.node import COMM_ID
from harness.paths import LOGGER, PLUGIN
from harness.processes import free_address
from harness.protocol.peer import NOISE_BYTES, PREAMBLE_BYTES, Handle

FOLLOW_UPS = [8] * 40  # small messages after the exchange, since an end hears of a failure only when it is used
WINDOW = 16
LONGEST_TURN = 128  # messages, before the relay must have its turn
LANE = 5
TAGGED_BYTES = 1024 * 4  # of int32, under one of HEAR's tags


def wait_for_result(attempt):
    """Yields until the attempt gives something other than None."""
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
    """The ends of one connection of the net plugin, or of two side by side."""

    NETWORK_ERRORS, USAGE_ERROR = (REMOTE_ERROR,), INVALID_USAGE

    def __init__(self, scenario, shared):
        super().__init__(scenario, shared)
        self.driver = Driver(str(PLUGIN), str(LOGGER), 12, self.cudart)
        self.last_error = None
        self.contexts = [self.driver.init(COMM_ID + number) for number in range(1 if self.cudart else 2)]

    def ends(self, trial):
        self.begin()
        how, self.closing = trial.manipulation, []
        pair = how.kind.startswith(("splice two connections", "swap the"))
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

        comm = yield from wait_for_result(try_connect)
        region = self.adopt(comm, "closeSend", outbox)

        def post(message):
            return driver.isend(comm, *outbox[message], region, tag)

        yield from in_order(self.exchange, post, driver.test)
        for follow_up in self.follow_ups:
            yield from trial.await_follow_up(f"sender {number}")
            yield from in_order([follow_up], post, driver.test)

    def receive(self, trial, number, listener, tag):
        driver, inbox = self.driver, self.inboxes[number]
        comm = yield from wait_for_result(lambda: driver.try_accept(listener))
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
        # The plugin does not log the same error twice within a second.
        self.last_error = "\n".join(warnings) or self.last_error
        if not self.last_error:
            raise Violation(f"{failure.args[0]} failed without a warning")
        return failure.args[1], self.last_error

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
        """The plugin writes its stats file when a communicator ends."""
        self.driver.call("finalize", Tables.init(self.driver, COMM_ID + 2))


class Api(Front):
    """Ranks that are each a node. They send each other messages, or else run allreduces, which an aggregator may do."""

    NETWORK_ERRORS, USAGE_ERROR = (c_api.PEER, c_api.AUTHENTICATION), c_api.USAGE

    def __init__(self, scenario, shared):
        super().__init__(scenario, shared)
        self.library = c_api.Library()
        self.totals = sums(self.contents(0), self.contents(1)) if scenario.allreduce else None

    def ends(self, trial):
        self.begin()
        self.comms, self.requests, self.threads, self.arrivals, self.changed = [], [], [], 0, Condition()
        self.address, self.greetings = free_address() if self.scenario.by_address else None, {}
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
        def is_row(key):
            return key.rsplit(b"/", 1)[1].isdigit()

        def put(key, value):
            with self.changed:
                if is_row(key):
                    self.published[rank] = value
                else:
                    self.greetings[key] = value
                self.changed.notify_all()

        def get(key, seconds):
            with self.changed:
                if not is_row(key):
                    return self.changed.wait_for(lambda: self.greetings.get(key), seconds)
                if not self.changed.wait_for(lambda: len(self.published) == self.scenario.ranks, seconds):
                    return None
            if self.scenario.late and rank == 0:
                trial.relay.answered.wait(trial.timeout * self.scenario.late)
            rows = [row for _, row in sorted(self.published.items())]
            return trial.deliver(rank, rows, int(key.rsplit(b"/", 1)[1]))

        return c_api.new_store(put, get)

    def create(self, trial, rank):
        """Gives the communicator or the failure, since it runs on a thread of its own."""
        # The same name and creation number every time, so that a replay has its best chance.
        options = {"name": "job", "device": 0 if self.cudart else -1, "host_id": f"node{rank}"}
        options |= {"address": self.address} if self.scenario.by_address else {"store": self.store(trial, rank)}
        if self.scenario.parties:
            options |= {"key_file": self.shared.key_files[rank], "public_keys": self.shared.public_keys}
        try:
            comm = self.library.create(rank, self.scenario.ranks, **options)
        except Failed as failure:
            return failure
        self.comms.append(comm)
        return comm

    def start(self, name, *arguments):
        self.requests.append(request := self.library.start(name, *arguments))
        return request

    def test(self, request):
        done, size = c_int(), c_uint64()
        self.library.call("test", byref(request), byref(done), byref(size))
        return size.value if done else None

    def run_rank(self, trial, rank):
        created = []
        self.threads.append(Thread(target=lambda: created.append(self.create(trial, rank)), daemon=True))
        self.threads[-1].start()
        comm = yield from wait_for_result(lambda: created[0] if created else None)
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
            self.library.call("comm_destroy", comm)
        for request in self.requests:
            with suppress(Failed):
                self.test(request)

    def write_counters(self):
        """The library writes its stats file when a communicator ends."""
        self.library.call("comm_destroy", self.library.create(0, 1))
