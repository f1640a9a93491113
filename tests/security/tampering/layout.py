"""The chunks that docs/reference/protocol.md puts on each wire."""

from dataclasses import dataclass

from relay import Wire

from harness.protocol.peer import (
    CONTROL_BYTES,
    HASH_BYTES,
    HEADER_BYTES,
    NOISE_BYTES,
    PREAMBLE_BYTES,
    SEGMENT_BYTES,
    TAG_BYTES,
)

PREAMBLE, GREETING, VERDICT, REPLY, JOIN = "preamble", "message 1", "verdict", "message 2", "Join"
KEEP_ALIVE, DATA, MASKED, FILLER = "KeepAlive", "Data", "Masked", "filler"


@dataclass(frozen=True)
class Chunk:
    wire: Wire
    index: int
    kind: str
    size: int
    carries: tuple[int, int] | None = None  # a message's number, and a segment's

    def __str__(self):
        return f"{self.wire}, chunk {self.index} ({self.kind})"


def laid_out(wires):
    return {wire: [Chunk(wire, index, *part) for index, part in enumerate(parts)] for wire, parts in wires.items()}


def sealed(*sizes, first=0):
    """Messages that have a record for each segment."""
    return [
        (DATA, HEADER_BYTES + (size and TAG_BYTES + min(size - start, SEGMENT_BYTES)), (message, segment))
        for message, size in enumerate(sizes, first)
        for segment, start in enumerate(range(0, size or 1, SEGMENT_BYTES))
    ]


def masked(*sizes):
    return [(MASKED, HEADER_BYTES + size, (message, 0)) for message, size in enumerate(sizes)]


def filler(parts):
    """As one chunk, which nothing is done to."""
    return [(FILLER, sum(part[1] for part in parts))] if parts else []


def channel(connection, records, sockets=1, keep_alives=2, earlier_keep_alives=0):
    keep_alive = [(KEEP_ALIVE, CONTROL_BYTES)]
    control = filler(keep_alive * earlier_keep_alives) + keep_alive * keep_alives
    wires = {
        Wire(connection, 0): [(PREAMBLE, PREAMBLE_BYTES), (GREETING, NOISE_BYTES), *control],
        Wire(connection, 0, True): [(VERDICT, 1), (REPLY, NOISE_BYTES), *control],
    }
    for number in range(sockets):
        opening = [(PREAMBLE, PREAMBLE_BYTES), (JOIN, HASH_BYTES + HEADER_BYTES)]
        wires[Wire(connection, number + 1)] = opening + records[number::sockets]
    return laid_out(wires)


def frames(connection, records):
    """A client's socket to an aggregator."""
    there = [(PREAMBLE, PREAMBLE_BYTES), (GREETING, NOISE_BYTES), (JOIN, HEADER_BYTES), *records]
    back = [(VERDICT, 1), (REPLY, 48), (JOIN, HEADER_BYTES), *records]
    return laid_out({Wire(connection, 0): there, Wire(connection, 0, True): back})
