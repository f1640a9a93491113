"""Runs one exchange under one manipulation, and judges what came of it."""

import json
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from buffers import Violation, telltales
from driver import Failed
from manipulations import FORGED, Ending, undisturbed
from relay import AGGREGATOR, Relay

HANG, BEAT = 8, 0.1  # in time-outs
ENOUGH_BEATS = 2  # for each data socket to be used again


class Doubt(Exception):
    """A wrong outcome that a busy machine can cause as well, by a time-out. It counts unless a repeat clears it."""


class Error(NamedTuple):
    moment: float
    status: int
    words: str


class Trial:
    def __init__(self, front, manipulation, recording=None):
        self.front, self.manipulation, self.recording = front, manipulation, recording
        self.timeout = float(os.environ["HUSHRING_TIMEOUT"])
        self.crossed = Ending.CROSSED in manipulation.endings
        self.targets = {(chunk.wire, chunk.index) for chunk in manipulation.chunks}
        self.hit, self.struck_at = set(), None
        self.errors = {}  # of the ends that have failed
        self.rested = Counter()  # how often each end has finished what it had to do
        self.exchanged = None  # the bytes on each wire before the first beat
        self.warnings = self.waits_announced()
        self.afterwards = lambda: None  # what a manipulation leaves until then
        self.relay = Relay(front.scene.layout, front.name, self.wants, self.on_chunk, front.setting.aggregator)

    def strike(self):
        self.struck_at = self.struck_at or time.monotonic()

    def wants(self, wire, index):
        if (wire, index) not in self.targets:
            return False
        if (wire, index) not in self.hit or self.manipulation.every_attempt:
            return True
        *earlier, _ = (flow for flow in self.relay.flows if flow.wire == wire)
        return bool(earlier) and all(flow.came_too_early() for flow in earlier)

    def on_chunk(self, flow, data):
        self.hit.add((flow.wire, len(flow.chunks) - 1))
        self.strike()
        self.manipulation.act(self, flow, data)

    def deliver(self, reader, entries, number):
        """One of the handles or rows, as that end gets to see it."""
        if not self.manipulation.forge:
            return entries[number]
        self.strike()
        return self.manipulation.forge(self, reader, entries)[number]

    def rest(self, end):
        """Waits for the next beat. There is none while an end is still in the exchange: more data could free it."""
        self.rested[end] += 1
        while not self.errors and self.hit != self.targets:
            yield
        while any(not self.rested[other] for other in self.ends.keys() - self.errors.keys()):
            yield
        if not self.exchanged:
            self.exchanged = {flow.wire: len(flow.heard) for flow in self.relay.flows}
            self.afterwards()
        while not self.errors and self.relay.intruding():
            yield
        due = time.monotonic() + BEAT * self.timeout * (self.rested[end] > ENOUGH_BEATS)
        while time.monotonic() < due:
            yield

    def waits_announced(self):
        return len(re.findall("still waiting.* frozen", Path(os.environ["TRIAL_LOG"]).read_text(errors="replace")))

    def over(self):
        if self.errors:
            return self.errors.keys() | self.front.unheard(self.relay) >= self.ends.keys()
        if Ending.WAITED in self.manipulation.endings:
            return self.waits_announced() > self.warnings
        may_pass = self.manipulation.endings - {Ending.ERROR} - (set() if self.retried() else {Ending.RETRIED})
        return may_pass and all(self.rested[end] > ENOUGH_BEATS for end in self.ends)

    def retried(self):
        return self.relay.attempts[self.front.scene.target] > 1

    def play(self):
        self.ends = self.front.ends(self)
        began, nap = time.monotonic(), 0
        while not self.over():
            for name, end in self.ends.items():
                try:
                    if name not in self.errors and next(end, True):
                        struck, attempts = self.hit == self.targets, self.relay.attempts[self.front.scene.target]
                        raise Violation(f"{name} went on and on without an error ({struck=}, {attempts=})")
                except Failed as failure:
                    self.errors[name] = Error(time.monotonic(), *self.front.explain(failure))
            nap = 0.001 if self.relay.step(nap) else min(2 * nap + 0.001, self.timeout / 40)
            patience = (HANG + self.front.scene.duration) * self.timeout
            if time.monotonic() > began + patience:
                raise Violation(f"{sorted(self.ends.keys() - self.errors.keys())} still wait after {patience} s")

    def run(self):
        """Gives the ending, and the time-outs from the manipulation to the last end's error."""
        before = self.counters()
        self.play()
        self.front.close()
        self.relay.close()
        self.growth = self.counters() - before
        self.check_data()
        return self.judge_errors() if self.errors else self.judge_success()

    def counters(self):
        self.front.write_counters()
        counted = json.loads(Path(os.environ["HUSHRING_STATS_FILE"]).read_text())
        return Counter({name: value for name, value in counted.items() if isinstance(value, int)})

    def check_data(self):
        front, how = self.front, self.manipulation
        boxes = [*front.inboxes.values(), *front.outboxes.values()]
        for box in boxes:
            box.check()
        wire = b"".join(flow.heard for flow in self.relay.flows)
        used = len(front.scene.sizes) + ENOUGH_BEATS
        for box in boxes:
            if any(piece in wire for piece in telltales(box.contents[:2] + box.contents[max(used - 8, 2) : used])):
                raise Violation("plaintext was on the wire")
        if how.spoils and self.hit == self.targets and how.chunks and (chunk := how.chunks[0]).carries:
            sender, lane = chunk.wire.connection
            victims = front.inboxes.values() if lane == AGGREGATOR else [front.inboxes[sender]]
            if all(chunk.carries in inbox.stored for inbox in victims):
                raise Violation("a segment that could not be verified was stored")

    def judge_errors(self):
        how, (moments, statuses, words) = self.manipulation, zip(*self.errors.values(), strict=True)
        if self.struck_at is None or min(moments) < self.struck_at or self.hit != self.targets:
            raise Doubt("it failed before the manipulation")
        if Ending.ERROR not in how.endings:
            raise Doubt("it failed")
        if not set(statuses) <= {*self.front.NETWORKS_FAULT, *[self.front.USAGE] * bool(how.forge)}:
            raise Doubt("an error blames something else than the network")
        # On a connection that is up, the end that finds a forgery tells the other.
        forged = how.cause == FORGED and how.chunks[0]
        told = forged and forged.carries and forged.wire.connection.lane != AGGREGATOR
        if not (all if told else any)(re.search(how.cause, each) for each in words):
            raise Doubt(f"an error should say {how.cause!r}")
        if how.counted and self.growth["auth_failures"] != 1:
            raise Doubt(f"auth_failures grew by {self.growth['auth_failures']}")
        if (delay := (max(moments) - self.struck_at) / self.timeout) > how.latest:
            raise Doubt(f"the last error came after {delay:.1f} time-outs")
        return Ending.ERROR, delay

    def judge_success(self):
        how, scene = self.manipulation, self.front.scene
        if how.kind == "nothing":
            self.check_scene(scene)
        if Ending.RETRIED in how.endings and self.retried():
            return Ending.RETRIED, 0
        (ending,) = how.endings - {Ending.ERROR, Ending.RETRIED}
        return ending, 0

    def check_scene(self, scene):
        """That the manipulations meet what they are meant for."""
        engine, idle = ("device", "host") if scene.on_device else ("host", "device")
        opened = self.growth["masked_bytes" if scene.hear else f"opened_bytes_{engine}"]
        if opened < sum(scene.sizes) or (not scene.hear and self.growth[f"opened_bytes_{idle}"]):
            raise Violation(f"the data took another way: {self.growth}")
        for chunks in scene.target_wires():
            wire, size = chunks[0].wire, sum(chunk.size for chunk in chunks)
            if scene.exact and chunks[-1].carries and self.exchanged[wire] != size:
                raise Doubt(f"{wire} carried {self.exchanged[wire]} bytes, and its layout has {size}")
        if scene.late and not self.retried():
            raise Doubt("no rank came too early")
        if self.growth["rekeys"] < scene.rekeys:
            raise Violation(f"there were only {self.growth['rekeys']} rekeys")


class Recording(NamedTuple):
    """Of an undisturbed run."""

    wires: dict
    published: dict


def record(front):
    trial = Trial(front, undisturbed(front.scene))
    trial.run()
    return Recording(trial.relay.recording(), front.published)
