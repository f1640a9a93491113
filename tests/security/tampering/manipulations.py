"""What the network does in a trial, and what must come of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from layout import DATA, GREETING, JOIN, KEEP_ALIVE, MASKED, PREAMBLE, VERDICT, Chunk
from relay import AGGREGATOR, LISTENER_ID, NET

from harness.protocol.group import RENDEZVOUS_LANE, TREE_LANE
from harness.protocol.peer import HEADER_BYTES, TAG_BYTES, Handle

FORGED = "failed authentication|failed verification|refused the handshake|keys differ|holds another member table"
# The last error must come within so many time-outs. The limits on silence are 1.25, and an Abort has to travel, but no
# end may wait for two limits in a row. A client's wait for its whole team may end at 2.375 and a second.
LATEST, LATEST_FOR_A_TEAM = 1.5, 3
# A rank tries to reach rank 0 for 1.25 time-outs, and rank 0 keeps the last handshake that it answered for one more.
LATEST_AFTER_LAST_ATTEMPT = LATEST + 1


class Ending(Enum):
    ERROR = "error"  # at every end
    HARMLESS = "harmless"  # all the right data and no error: the change touched nothing that is used
    RETRIED = "retried"  # the same, since a handshake that got no answer was begun afresh
    WAITED = "waited"  # under NCCL a silent peer whose machine answers, as the relay's does, is named and waited for
    CROSSED = "crossed"  # each receiver gets all of the other channel's data


@dataclass(frozen=True)
class Manipulation:
    kind: str
    detail: str = ""
    chunks: tuple[Chunk, ...] = ()
    act: Callable | None = None  # on each of those chunks: (trial, flow, bytes)
    forge: Callable | None = None  # on the handles or rows on their way to an end: (trial, end, list of them)
    endings: frozenset[Ending] = frozenset([Ending.ERROR])
    cause: str = ""  # a pattern that some error must match
    latest: float = LATEST  # the time-outs within which every error must come
    counted: bool = False  # in this process's auth_failures
    withheld: bool = True  # what the first chunk carries must not reach its buffer
    every_attempt: bool = False
    needs_recording: bool = False
    differing: str = ""  # what the plugin's two connections do not share: "communicator" or "tag"

    def __str__(self):
        return " ".join(filter(None, [self.kind, self.detail, self.chunks and f"at {self.chunks[0]}"]))

    def ending_in(self, *endings):
        return replace(self, endings=frozenset(endings))


def flipped(data, offset, bit):
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


def forward(trial, flow, data):
    flow.send(data)


def flip(offset, bit, trial, flow, data):
    flow.send(flipped(data, offset, bit))


def cut(length, trial, flow, data):
    flow.send(data[:length])
    flow.hang_up()


def stall(length, trial, flow, data):
    """Holds back the rest of the stream, and its end."""
    flow.send(data[:length])
    flow.into = bytearray(data[length:])


def trickle(length, trial, flow, data):
    flow.send(data[:length])
    flow.write()
    flow.pace = trial.timeout / 2
    flow.send(data[length:])


def cut_late(trial, flow, data, after=0.6):
    """Cuts, but only when most of a time-out has passed."""
    flow.send(data[:1])
    flow.due, flow.ended = time.monotonic() + trial.timeout * after, True


def lose_join(trial, flow, data):
    """Loses a Join, and hangs up on its initiator just before that would miss the keep-alives."""
    stall(0, trial, flow, data)
    *_, control = (each for each in flow.relay.flows if each.wire == flow.wire._replace(socket=0, back=True))
    cut_late(trial, control, data, after=0.8)


def drop(trial, flow, data):
    pass


def repeat(trial, flow, data):
    flow.send(data * 2)


def swap(trial, flow, data):
    flow.behind_next = data


def reflect(trial, flow, data):
    flow.opposite.send(data)


def reuse(index, keep, trial, flow, data):
    """All but `keep` bytes come from an earlier chunk."""
    flow.send(data[:keep] + flow.chunks[index][keep:])


def replay(keep, trial, flow, data):
    """All but `keep` bytes come from the same place in an earlier run, which had the same key, name and number."""
    flow.send(data[:keep] + trial.recording.wires[flow.wire][len(flow.chunks) - 1][keep:])


def splice(wires, trial, flow, data):
    """From here on each of two wires delivers what was sent on the other."""
    (other,) = set(wires) - {flow.wire}
    flow.into, flow.spliced = flow.relay.splices[other], flow.relay.splices[flow.wire]
    flow.send(data)


def shift(short, length, trial, flow, data):
    """One socket loses the last bytes that the other gains, so the number that arrives is right."""
    if flow.wire == short:
        stall(len(data) - length, trial, flow, data)
    else:
        flow.send(data + bytes(length))


def replay_connection(recording, flow, listener):
    for wire, chunks in recording.items():
        if wire and wire.connection == flow.wire.connection and not wire.back:
            replayed = bytearray().join(chunks)
            replayed[LISTENER_ID] = listener
            flow.relay.inject(flow.port, replayed)


def impersonate_initiator(trial, flow, data):
    flow.into, flow.opposite.into = bytearray(), bytearray()
    replay_connection(trial.recording.wires, flow, data[LISTENER_ID])


def impersonate_responder(trial, flow, data):
    flow.send(b"".join(trial.recording.wires[flow.wire]))
    flow.into = bytearray()


def replay_afterwards(trial, flow, data):
    """Once the exchange is over, replays this connection on new sockets. The listener must close them."""
    flow.send(data)
    trial.afterwards = lambda: replay_connection(flow.relay.recording(), flow, flow.chunks[0][LISTENER_ID])


def places(chunk, exhaustive, rng):
    if chunk.size <= 256 and exhaustive:
        return range(chunk.size)
    edges = [0, HEADER_BYTES - 1, HEADER_BYTES, HEADER_BYTES + TAG_BYTES, chunk.size - 1, rng.randrange(chunk.size)]
    return sorted({place for place in edges if place < chunk.size})


def is_forgery(chunk, offset):
    """The rest of a handshake is in clear, and only says where a socket belongs."""
    in_clear = chunk.kind in (PREAMBLE, VERDICT) or (chunk.kind == JOIN and offset < chunk.size - HEADER_BYTES)
    return not in_clear


def on_chunk(scenario, chunk, rng):
    def make(kind, act, detail="", **fields):
        latest = LATEST_FOR_A_TEAM if to_aggregator and chunk.kind == JOIN else LATEST
        return Manipulation(kind, detail, **{"chunks": (chunk,), "act": act, "latest": latest} | fields)

    wire, neighbours = chunk.wire, scenario.layout[chunk.wire]
    to_aggregator = wire.connection.lane == AGGREGATOR
    unanswered = wire.socket == 0 and chunk.kind in (PREAMBLE, GREETING, VERDICT)
    # An initiator tries again if the listener hangs up on it there, and the trial checks that it did.
    retries = unanswered or (to_aggregator and chunk.kind == JOIN and not wire.back)
    lost = [Ending.ERROR, Ending.RETRIED] if retries else [Ending.ERROR]
    has_body = chunk.kind in (DATA, MASKED) and chunk.size > HEADER_BYTES

    for place in places(chunk, scenario.exhaustive, rng):
        bit = rng.randrange(8)
        flipping = make("flip", partial(flip, place, bit), f"bit {bit} of byte {place}")
        if is_forgery(chunk, place):
            # A group's listeners wait on after a bad Join, which anybody can send, so the error is a time-out.
            ignored = chunk.kind == JOIN and not to_aggregator and scenario.lane != NET
            yield replace(flipping, cause="" if ignored else FORGED, counted=wire.back or not to_aggregator)
        elif unanswered and chunk.kind == PREAMBLE and place < len(b"hushring"):
            yield flipping.ending_in(Ending.RETRIED)
        else:
            yield flipping.ending_in(*lost)
        yield make("cut", partial(cut, place), f"after {place} bytes").ending_in(lost[-1])
    if unanswered:
        answered_by_rank_0 = wire.back and wire.connection == (1, RENDEZVOUS_LANE)
        latest = LATEST_AFTER_LAST_ATTEMPT if answered_by_rank_0 else LATEST
        yield make("cut every attempt", partial(cut, chunk.size // 2), every_attempt=True, latest=latest)
    if unanswered and not wire.back:
        # An aggregator's clients wait for each other, and the time-out of one that is spared would end the trial.
        also = [scenario.layout[wire._replace(connection=scenario.twin)][chunk.index]] if to_aggregator else []
        yield make("cut every attempt late", cut_late, chunks=(chunk, *also), every_attempt=True)
    if chunk.kind == JOIN and not to_aggregator:
        yield make("lose a Join and hang up", lose_join)
    # Once the table is confirmed, only a collective waits on the tree.
    held = [*lost, Ending.HARMLESS] if chunk.kind == KEEP_ALIVE and wire.connection.lane == TREE_LANE else lost
    for length in sorted({0, rng.randrange(chunk.size), chunk.size - 1}):
        like_a_freeze = scenario.lane == NET and chunk.kind == KEEP_ALIVE and length == 0
        stalling = make("stall", partial(stall, length), f"after {length} bytes")
        yield stalling.ending_in(Ending.WAITED) if like_a_freeze else stalling.ending_in(*held)
    yield make("trickle", partial(trickle, 0), withheld=False).ending_in(*held)
    if has_body:
        yield make("trickle a body", partial(trickle, HEADER_BYTES))
    for act in (drop, reflect, swap)[: 2 if chunk is neighbours[-1] else 3]:
        yield make(act.__name__, act).ending_in(*lost)
    # Bytes behind the last that a short_lived connection needs may never be looked at.
    unread = scenario.short_lived and (chunk is neighbours[-1] or wire.socket == 0)
    yield make("repeat", repeat, withheld=False).ending_in(*lost, *[Ending.HARMLESS] * unread)

    earlier = [each.index for each in neighbours[: chunk.index] if (each.kind, each.size) == (chunk.kind, chunk.size)]
    for keep in (0, HEADER_BYTES)[: 1 + has_body]:
        part = " a body" if keep else ""
        for index in sorted({*earlier[:1], *earlier[-1:]}):
            yield make("reuse" + part, partial(reuse, index, keep), f"of chunk {index}", cause=FORGED)
        if chunk.kind not in (PREAMBLE, VERDICT):
            yield make("replay" + part, partial(replay, keep), needs_recording=True)

    if chunk.kind not in (PREAMBLE, VERDICT):
        others = {
            "splice two connections": scenario.twin and wire._replace(connection=scenario.twin),
            "splice two sockets": wire.socket == 1 and wire._replace(socket=2),
            "splice both directions": chunk.kind == KEEP_ALIVE and not wire.back and wire._replace(back=True),
        }
        for kind, other in others.items():
            if chunk.index < len(scenario.layout.get(other, ())):
                yield make(kind, partial(splice, (wire, other)), chunks=(chunk, scenario.layout[other][chunk.index]))


def undisturbed(scenario):
    last = tuple(chunks[-1] for chunks in scenario.target_wires())
    return Manipulation("nothing", "", last, forward, withheld=False).ending_in(Ending.HARMLESS)


def on_connection(scenario):
    wires = scenario.target_wires()
    (preamble, *_), (verdict, *_) = wires[:2]
    yield undisturbed(scenario)
    if not scenario.exact or not scenario.chunks():
        return
    replaying = Manipulation("replay an initiator", "", (preamble,), impersonate_initiator, needs_recording=True)
    yield replaying.ending_in(Ending.ERROR, Ending.RETRIED)
    yield Manipulation("replay a responder", "", (verdict,), impersonate_responder, needs_recording=True, cause=FORGED)
    for last in (chunks[-1] for chunks in wires if chunks[-1].carries and not chunks[-1].wire.back):
        yield Manipulation("replay alongside", "", (last,), replay_afterwards, withheld=False).ending_in(
            Ending.HARMLESS
        )
    if len(wires) == 4:
        before, last = sorted((chunks[-1] for chunks in wires[2:]), key=lambda chunk: chunk.carries)
        for length in (1, last.size):
            yield Manipulation("shift", f"{length} bytes", (last, before), partial(shift, last.wire, length))


def on_wire(scenario, rng):
    yield from on_connection(scenario)
    for chunk in scenario.chunks():
        if scenario.exact:
            yield from on_chunk(scenario, chunk, rng)
            continue
        # The sender may put in more headers than the layout has, so these keep clear of a segment's start.
        for place in (2 * HEADER_BYTES, rng.randrange(2 * HEADER_BYTES, chunk.size), chunk.size - 1):
            act = partial(flip, place, rng.randrange(8))
            yield Manipulation("flip", f"in byte {place}", (chunk,), act, cause=FORGED, counted=True)


# A handle, alone or at the start of a row, has a checksum that anybody can compute.
HANDLE_BYTES, CHECKSUM, UNUSED = 64, 56, [*range(15, 27), *range(53, 56)]
ROW_BYTES, HOST = 128, slice(70, 86)


def with_checksum(row):
    return Handle.finish(row[:CHECKSUM]) + row[HANDLE_BYTES:]


def changing(number, readers, change):
    """Changes entry `number` for the ends in `readers`. The others get the true one."""

    def forge(trial, reader, entries):
        return [
            change(trial, entries) if (n, True) == (number, reader in readers) else e for n, e in enumerate(entries)
        ]

    return forge


def flipping(number, offset, bit, repair):
    return lambda trial, entries: (with_checksum if repair else bytes)(flipped(entries[number], offset, bit))


def exchanging(a, b, readers):
    order = {a: b, b: a}
    return lambda trial, reader, entries: [
        entries[order.get(n, n) if reader in readers else n] for n in range(len(entries))
    ]


def on_handles(scenario, rng):
    for offset in range(HANDLE_BYTES):
        for repair in (False, True)[: 1 + (offset < CHECKSUM)]:
            bit = rng.randrange(8)
            yield Manipulation(
                "forge a handle" if repair else "garble a handle",
                f"in bit {bit} of byte {offset}",
                forge=changing(0, [0], flipping(0, offset, bit, repair)),
                cause="cannot connect|handle" if repair else "garbled|protocol version",
            ).ending_in(Ending.HARMLESS if repair and offset in UNUSED else Ending.ERROR)
    swapping = partial(Manipulation, forge=exchanging(0, 1, [0, 1]))
    yield swapping("swap the handles of two communicators", differing="communicator", cause="refused the handshake")
    yield swapping("swap the handles of two senders", differing="tag", cause="comes from another rank")
    # These handles travel in clear, as under HUSHRING_GUARD=off. security/whole_job shows the guard stop this swap.
    yield swapping("swap the unguarded handles of one sender").ending_in(Ending.CROSSED)


def on_table(scenario, rng):
    """Manipulations of the member table of three ranks, mostly of row 1."""
    reader_sets = {"every rank": [0, 1, 2], "its owner": [1], "all but its owner": [0, 2], "rank 0": [0], "rank 2": [2]}
    for offset in range(ROW_BYTES):
        for whom in ["all but its owner", rng.choice([*reader_sets])][: 1 + scenario.exhaustive]:
            bit, repair = rng.randrange(8), offset < CHECKSUM and whom == "all but its owner"
            yield Manipulation(
                "forge a row" if repair else "flip a row",
                f"in bit {bit} of byte {offset}, for {whom}",
                forge=changing(1, reader_sets[whom], flipping(1, offset, bit, repair)),
                cause="member table|disagree on|garbled|protocol version",
            )

    def on_one_node(trial, rows):
        """Within a node nothing is sealed."""
        return rows[1][: HOST.start] + rows[0][HOST.start :]

    for whom, readers in reader_sets.items():
        make = partial(Manipulation, detail=f"for {whom}", cause="own row" if 1 in readers else "member table")
        yield make("swap two rows", forge=exchanging(1, 2, readers))
        yield make("repeat a row", forge=changing(1, readers, lambda trial, rows: rows[2]))
        yield make("put two ranks on one node", forge=changing(1, readers, on_one_node))
        stale = changing(1, readers, lambda trial, rows: trial.recording.published[1])
        yield make("replay a row", forge=stale, needs_recording=True)
