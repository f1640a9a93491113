"""What an exchange sends, and what its receive buffers may hold afterwards."""

import random
import struct
from itertools import accumulate

from verdict import Violation

from harness.drivers.net import FILL
from harness.protocol.peer import SEGMENT_BYTES

GAP = 21  # bytes around each message, so that they lie at every alignment


class Buffers:
    """Messages in one allocation. They hold `contents`, or else FILL."""

    def __init__(self, memory, contents, blank=False, gap=GAP):
        self.memory, self.contents, self.gap = memory, contents, gap
        self.offsets = list(accumulate((len(each) + gap for each in contents), initial=gap))
        self.initial = FILL * gap + b"".join((FILL * len(each) if blank else each) + FILL * gap for each in contents)
        self.address = memory.allocate(self.initial)

    def __getitem__(self, number):
        return self.address + self.offsets[number], len(self.contents[number])

    def read(self):
        return self.memory.read(self.address, len(self.initial))


class Outbox(Buffers):
    def check(self):
        if self.read() != self.initial:
            raise Violation("a send buffer was written")


class Inbox(Buffers):
    """`partial` holds other lists of contents that a receive which has not ended well may leave.

    `grain` is how many bytes are verified, and so stored or withheld, as one.
    """

    def __init__(self, memory, contents, partial=(), gap=GAP, grain=SEGMENT_BYTES):
        super().__init__(memory, contents, True, gap)
        self.partial, self.grain, self.done, self.stored = partial, grain, 0, set()

    def arrived(self, size):
        if size != len(self.contents[self.done]):
            raise Violation(f"message {self.done} arrived with {size} bytes")
        self.done += 1

    def check(self):
        """Also finds which segments have been stored whole."""
        held = self.read()
        for number, (offset, right) in enumerate(zip(self.offsets, self.contents, strict=False)):
            if held[offset - self.gap : offset] + held[offset + len(right) :][: self.gap] != FILL * 2 * self.gap:
                raise Violation(f"bytes around message {number} were written")
            self.stored |= {(number, segment) for segment in range(-(-len(right) // SEGMENT_BYTES))}
            for start in range(0, len(right), self.grain):
                part = slice(start, min(start + self.grain, len(right)))
                segment = held[offset + part.start : offset + part.stop]
                interim = [FILL * len(segment), *(each[number][part] for each in self.partial)]
                if segment == right[part]:
                    continue
                self.stored.discard((number, start // SEGMENT_BYTES))
                if number < self.done:
                    raise Violation(f"message {number} arrived with wrong bytes")
                if segment not in interim:
                    raise Violation(f"unverified bytes reached the buffer of message {number}")


def messages(sizes, sender):
    rng = random.Random(sender)
    return [rng.randbytes(size) for size in sizes]


def words(data):
    return struct.unpack(f"<{len(data) // 4}i", data)


def sums(first, second):
    """Of two lists of vectors of int32."""
    totals = (
        [(a + b) % 2**32 for a, b in zip(*map(words, pair), strict=True)] for pair in zip(first, second, strict=True)
    )
    return [struct.pack(f"<{len(total)}I", *total) for total in totals]


def plaintext_samples(contents):
    """Pieces of plaintext to look for on the wire: as they are, and as the 64-bit codewords that HEAR makes of them."""
    for each in contents:
        for start in {0, max(len(each) - 8, 0), *range(0, len(each) - 8, SEGMENT_BYTES)} if each else ():
            piece = each[start : start + 8]
            yield from (piece, struct.pack("<2q", *words(piece)))
