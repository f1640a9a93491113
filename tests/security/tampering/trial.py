"""Runs one exchange under one manipulation, and checks its data and its ending."""

import json
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from buffers import plaintext_samples
from manipulations import FORGED, Ending, undisturbed
from relay import AGGREGATOR, Relay
from scheduling import DelayMeter, longest_delay
from verdict import (
    Error,
    Expected,
    Observed,
    Violation,
    check_errors,
    check_in_time,
    delay_to_outrun,
    timing_fault,
    wait_after_unread_bytes,
)

from harness.drivers.base import Failed
from harness.protocol.peer import HEADER_BYTES

# In units of HUSHRING_TIMEOUT:
HANG = 8
FOLLOW_UP_PERIOD, SAMPLE_PERIOD = 0.1, 0.125
KEEP_ALIVE_PERIOD = 1 / 8
ENOUGH_FOLLOW_UPS = 2  # for each data socket to be used again
FROZEN_PEER = re.compile("no keep-alive for .* still waiting, since it may be frozen")


class Log:
    """This process's standard error, to which the plugin's logger writes."""

    def __init__(self):
        self.path = Path(os.environ["TRIAL_LOG"])

    def size(self):
        return os.fstat(2).st_size

    def since(self, offset):
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read().decode(errors="replace")


class Trial:
    def __init__(self, front, manipulation, recording=None):
        self.front, self.manipulation, self.recording = front, manipulation, recording
        self.scenario, shared = front.scenario, front.shared
        self.timeout = shared.timeout
        self.crossed = Ending.CROSSED in manipulation.endings
        self.targets = {(chunk.wire, chunk.index) for chunk in manipulation.chunks}
        self.hit = set()
        self.tampered_at = self.warned_at = None
        self.errors = {}  # of the ends that have failed
        self.finished = Counter()  # for each end, its exchange and then each follow-up
        self.exchanged = None  # the bytes on each wire before the first follow-up
        self.afterwards = lambda: None  # what a manipulation does at that moment
        self.log = Log()
        self.log_start = self.log.size()
        self.meter = DelayMeter(os.getpid(), *[shared.aggregator_pid] * (self.scenario.lane == AGGREGATOR))
        self.delays_at_tampering = {}
        self.relay = Relay(
            self.scenario.layout, front.name, self.wants, self.on_chunk, shared.aggregator_port, self.meter
        )

    def now(self):
        """In units of HUSHRING_TIMEOUT."""
        return time.monotonic() / self.timeout

    def delay_since(self, earlier, later):
        return longest_delay(earlier, later) / self.timeout

    # What the relay and the front call

    def wants(self, wire, index):
        if (wire, index) not in self.targets:
            return False
        if (wire, index) not in self.hit or self.manipulation.every_attempt:
            return True
        *earlier, _ = (flow for flow in self.relay.flows if flow.wire == wire)
        return bool(earlier) and all(flow.came_too_early() for flow in earlier)

    def on_chunk(self, flow, data):
        self.hit.add((flow.wire, len(flow.chunks) - 1))
        self.note_tampering()
        self.manipulation.act(self, flow, data)

    def deliver(self, reader, entries, number):
        """One of the handles or rows, as that end gets to see it."""
        if not self.manipulation.forge:
            return entries[number]
        self.note_tampering()
        return self.manipulation.forge(self, reader, entries)[number]

    def note_tampering(self):
        if self.tampered_at is None:
            self.tampered_at = self.now()
            self.delays_at_tampering = self.meter.sample()

    def await_follow_up(self, end):
        """No follow-up is sent while any end is still in the exchange, since its bytes could free that end."""
        self.finished[end] += 1
        while not self.errors and self.hit != self.targets:
            yield
        while any(not self.finished[other] for other in self.ends.keys() - self.errors.keys()):
            yield
        if not self.exchanged:
            self.exchanged = {flow.wire: len(flow.received) for flow in self.relay.flows}
            self.afterwards()
        while not self.errors and self.relay.injecting():
            yield
        due = self.now() + FOLLOW_UP_PERIOD * (self.finished[end] > ENOUGH_FOLLOW_UPS)
        while self.now() < due:
            yield

    # Running

    def run(self):
        """Gives the ending, and the time-outs from the manipulation to the last end's error or to the warning."""
        counters, self.delays_at_start = self.counters(), self.meter.sample()
        self.run_ends()
        delays = self.meter.sample()
        self.front.close()
        self.relay.close()
        self.growth = self.counters() - counters
        self.check_data()
        observed = Observed(
            errors=list(self.errors.values()),
            tampered_at=self.tampered_at if self.hit == self.targets else None,
            auth_failures=self.growth["auth_failures"],
            delay=self.delay_since(self.delays_at_start, delays),
            delay_since_tampering=self.delay_since(self.delays_at_tampering, delays),
        )
        if self.errors:
            return Ending.ERROR, check_errors(self.expected(), observed)
        return self.check_success(observed)

    def run_ends(self):
        self.ends = self.front.ends(self)
        began = sampled = self.now()
        pause, limit, extended = 0, HANG + self.scenario.duration, False
        while not self.over():
            for name in self.ends:
                if name not in self.errors:
                    self.advance(name)
            if Ending.WAITED in self.manipulation.endings:
                self.watch_for_warning()
            pause = 0.001 if self.relay.step(pause) else min(2 * pause + 0.001, self.timeout / 40)
            if self.now() > sampled + SAMPLE_PERIOD:  # since threads that end take their counts with them
                sampled = self.now()
                self.meter.sample()
            if self.now() > began + limit and not extended:
                delay, extended = self.delay_since(self.delays_at_start, self.meter.sample()), True
                limit += wait_after_unread_bytes(delay, self.timeout)
            if self.now() > began + limit:
                waiting = sorted(self.ends.keys() - self.errors.keys())
                raise Violation(f"{waiting} still wait after {limit:.1f} time-outs")

    def advance(self, name):
        logged = self.log.size()
        try:
            if next(self.ends[name], True):
                tampered, attempts = self.hit == self.targets, self.relay.attempts[self.scenario.target]
                raise Violation(f"{name} ran out of follow-ups without an error ({tampered=}, {attempts=})")
        except Failed as failure:
            self.errors[name] = Error(self.now(), *self.front.explain(failure, self.log.since(logged)))

    def watch_for_warning(self):
        """Once the plugin has said that it waits, the relay delivers what it held back, and the job must go on."""
        if self.tampered_at and not self.warned_at and FROZEN_PEER.search(self.log.since(self.log_start)):
            self.warned_at, self.finished_at_warning = self.now(), self.finished.copy()
            for flow in self.relay.flows:
                flow.release()

    def over(self):
        if self.errors:
            return self.errors.keys() | self.front.unreached(self.relay) >= self.ends.keys()
        if Ending.WAITED in self.manipulation.endings:
            return self.warned_at and self.all_followed_up(self.finished - self.finished_at_warning)
        may_pass = self.manipulation.endings - {Ending.ERROR} - (set() if self.retried() else {Ending.RETRIED})
        return may_pass and self.all_followed_up(self.finished)

    def all_followed_up(self, finished):
        return all(finished[end] > ENOUGH_FOLLOW_UPS for end in self.ends)

    def retried(self):
        return self.relay.attempts[self.scenario.target] > 1

    def counters(self):
        self.front.write_counters()
        counted = json.loads(Path(os.environ["HUSHRING_STATS_FILE"]).read_text())
        return Counter({name: value for name, value in counted.items() if isinstance(value, int)})

    # Checking

    def check_data(self):
        front, how = self.front, self.manipulation
        boxes = [*front.inboxes.values(), *front.outboxes.values()]
        for box in boxes:
            box.check()
        wire = b"".join(flow.received for flow in self.relay.flows)
        used = len(self.scenario.sizes) + ENOUGH_FOLLOW_UPS
        for box in boxes:
            sent = box.contents[:2] + box.contents[max(used - 8, 2) : used]
            if any(piece in wire for piece in plaintext_samples(sent)):
                raise Violation("plaintext was on the wire")
        if how.withheld and self.hit == self.targets and how.chunks and (chunk := how.chunks[0]).carries:
            sender, lane = chunk.wire.connection
            receivers = front.inboxes.values() if lane == AGGREGATOR else [front.inboxes[sender]]
            if all(chunk.carries in inbox.stored for inbox in receivers):
                raise Violation("a segment that could not be verified was stored")

    def expected(self):
        how, front = self.manipulation, self.front
        # On a connection that is up, the end that finds a forgery tells the other.
        forged = how.cause == FORGED and how.chunks[0]
        return Expected(
            may_fail=Ending.ERROR in how.endings,
            statuses={*front.NETWORK_ERRORS, *[front.USAGE_ERROR] * bool(how.forge)},
            cause=how.cause,
            everyone_names_it=bool(forged and forged.carries and forged.wire.connection.lane != AGGREGATOR),
            counted=how.counted,
            latest=how.latest,
        )

    def check_success(self, observed):
        how = self.manipulation
        if how.kind == "nothing":
            self.check_scenario(observed.delay)
        if Ending.WAITED in how.endings:
            return Ending.WAITED, check_in_time("the warning", self.warned_at, how.latest, observed)
        if Ending.RETRIED in how.endings and self.retried():
            return Ending.RETRIED, 0
        (ending,) = how.endings - {Ending.ERROR, Ending.RETRIED}
        return ending, 0

    def check_scenario(self, delay):
        """An undisturbed run must be as its scenario says, or the manipulations would miss what they are meant for."""
        scenario = self.scenario
        engine, idle = ("device", "host") if scenario.on_device else ("host", "device")
        opened = self.growth["masked_bytes" if scenario.hear else f"opened_bytes_{engine}"]
        if opened < sum(scenario.sizes) or (not scenario.hear and self.growth[f"opened_bytes_{idle}"]):
            raise Violation(f"the data took another way: {self.growth}")
        if self.growth["rekeys"] < scenario.rekeys:
            raise Violation(f"there were only {self.growth['rekeys']} rekeys")
        for chunks in scenario.target_wires():
            wire, size = chunks[0].wire, sum(chunk.size for chunk in chunks)
            if scenario.exact and chunks[-1].carries and (extra := self.exchanged[wire] - size):
                what = f"{wire} carried {size + extra} bytes, and its layout has {size}"
                # An aggregator's timer adds keep-alives for a client that waits for another.
                keep_alives = scenario.lane == AGGREGATOR and wire.back and extra > 0 and extra % HEADER_BYTES == 0
                needed = delay_to_outrun(KEEP_ALIVE_PERIOD)
                raise timing_fault(what, delay, needed) if keep_alives else Violation(what)
        if scenario.late and not self.retried():
            raise timing_fault("no rank came too early", delay, delay_to_outrun(scenario.late))


class Recording(NamedTuple):
    """What an undisturbed run sent and published, for a later one to replay."""

    wires: dict
    published: dict


def record(front):
    trial = Trial(front, undisturbed(front.scenario))
    trial.run()
    return Recording(trial.relay.recording(), front.published)
