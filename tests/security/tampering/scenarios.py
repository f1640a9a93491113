"""The scenarios: each is an exchange through one front, and the connection of it that is tampered with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ends import LANE, Api, Plugin
from layout import DATA, FILLER, GREETING, KEEP_ALIVE, MASKED, REPLY, channel, filler, frames, masked, sealed
from manipulations import on_handles, on_table, on_wire
from relay import AGGREGATOR, NET, Connection

from harness.protocol.group import RENDEZVOUS_LANE, TREE_LANE
from harness.protocol.peer import HEADER_BYTES, SEGMENT_BYTES, TAG_BYTES

EVERY_KIND = None


@dataclass
class Scenario:
    name: str
    front: type
    sizes: list[int]  # of its messages, or of its allreduces of int32
    lane: int | str
    wires: Callable  # gives a connection's layout
    catalogue: Callable = on_wire
    variables: dict = field(default_factory=dict)
    sender: int = 0  # whose connection is tampered with
    only: Callable = lambda chunk: True  # and which of its chunks
    exhaustive: bool = False  # at every byte of chunks of up to 256, or else at their edges
    sample: int | None = 3  # how many manipulations the quick form takes, each of another kind
    exact: bool = True  # the protocol leaves the sender no choice of layout
    short_lived: bool = False  # the connection is closed after its one message
    twin: bool = True  # another connection is laid out alike, and can be spliced with it
    rekeys: int = 0
    duration: int = 0  # of the exchange, in time-outs
    ranks: int = 2
    allreduce: bool = False
    by_address: bool = False
    parties: bool = False
    late: float = 0  # the time-outs for which rank 0's table is held back, until its port has turned a rank away

    def __post_init__(self):
        self.target = Connection(self.sender, self.lane)
        self.on_device = self.variables.get("HUSHRING_ENGINE") == "device"
        self.hear = self.variables.get("HUSHRING_ALLREDUCE") == "hear"
        self.twin = self.twin and not self.on_device and Connection(1 - self.sender, self.lane)
        self.layout = self.wires(self.target) | (self.wires(self.twin) if self.twin else {})

    def target_wires(self):
        return [chunks for wire, chunks in self.layout.items() if wire.connection == self.target]

    def chunks(self):
        return [
            chunk for chunks in self.target_wires() for chunk in chunks if chunk.kind != FILLER and self.only(chunk)
        ]


def of_kind(*kinds):
    return lambda chunk: chunk.kind in kinds


def over_channel(records, **options):
    return partial(channel, records=records, **options)


REKEY = {"HUSHRING_REKEY_BYTES": "32K"}
HEAR = {"HUSHRING_ALLREDUCE": "hear"}
DEVICE = {"HUSHRING_ENGINE": "device"}
AGGREGATED = HEAR | {"HUSHRING_AGGREGATOR": None}  # run_trials.py fills in its address

SHORT = [16, 16, 0, 16, 16]
# The payload's key and the headers' key both end with message 2047.
EPOCH = [16] * 2050
EPOCH_RECORDS = sealed(16) + filler(sealed(*EPOCH[1:2047])) + sealed(16, 16, 16, first=2047)
ACROSS_EPOCHS = {
    "sizes": EPOCH,
    "wires": over_channel(EPOCH_RECORDS, keep_alives=0),
    "variables": REKEY,
    "only": lambda chunk: chunk.carries in [(2047, 0), (2048, 0)],
    "rekeys": 2,
}
# The payload's key changes before the third message, and again in the middle of it.
STRADDLING = [SEGMENT_BYTES - 16, 16, SEGMENT_BYTES + 16, 16]
IN_MID_MESSAGE = {
    "sizes": STRADDLING,
    "wires": over_channel(sealed(*STRADDLING), keep_alives=0),
    "only": of_kind(DATA),
    "rekeys": 4,
}
LONG_MESSAGE = 2 * SEGMENT_BYTES + 1001
SEGMENTS = [
    (DATA, size + TAG_BYTES, (0, n)) for n, size in enumerate([HEADER_BYTES + SEGMENT_BYTES, SEGMENT_BYTES, 1001])
]
IN_ONE_RECORD = {
    "sizes": [LONG_MESSAGE],
    "wires": over_channel(SEGMENTS, keep_alives=0),
    "only": of_kind(DATA),
    "exact": False,
}
AES_256 = {"HUSHRING_CIPHER": "aes256-gcm"}

# A verified sum widens int32 to codewords of 64 bits. The masks' key ends with the second of MASK_EPOCH.
SUMS, MASK_EPOCH = [16, 16], [SEGMENT_BYTES // 2 - 16, 16, 16]
SUM_RECORDS, MASK_EPOCH_RECORDS = (masked(*(2 * size for size in sizes)) for sizes in (SUMS, MASK_EPOCH))
COLLECTIVE_LANE, TAG_LANE = 64, 68


def anonymous(records):
    """The library's own messages, which reach no buffer of the test's."""
    return [record[:2] for record in records]


def plugin_scenarios():
    scenario = partial(Scenario, front=Plugin, lane=NET)
    wires = over_channel(sealed(*SHORT), sockets=2)
    two = {"HUSHRING_SOCKETS": 2}
    yield scenario("plugin.short", sizes=SHORT, wires=wires, variables=two, exhaustive=True, sample=EVERY_KIND)
    yield scenario("plugin.rekey", **ACROSS_EPOCHS, exhaustive=True)
    yield scenario("plugin.mid_message_rekey", **IN_MID_MESSAGE, variables=REKEY | AES_256)
    # The control streams' keys end with record 135, and about eight are sent in a time-out.
    wires = over_channel(sealed(16), keep_alives=3, earlier_keep_alives=135)
    around = {"only": lambda chunk: chunk.kind == KEEP_ALIVE and chunk.index < 5, "duration": 24}
    yield scenario("plugin.control_rekey", sizes=[16], wires=wires, variables=REKEY, sample=0, **around)
    yield scenario("plugin.segments", **IN_ONE_RECORD, variables={"HUSHRING_THREADS": 3})
    striped = {"sizes": [48 * SEGMENT_BYTES + 5], "wires": over_channel([(DATA, SEGMENT_BYTES)] * 3, sockets=3)}
    yield scenario(
        "plugin.striped", **IN_ONE_RECORD | striped, variables={"HUSHRING_THREADS": 3, "HUSHRING_SOCKETS": 3}
    )
    yield scenario("plugin.handles", sizes=SHORT, wires=lambda _: {}, catalogue=on_handles, sample=EVERY_KIND)
    yield scenario("device.rekey", **IN_MID_MESSAGE, variables=DEVICE | REKEY, sample=8)
    yield scenario("device.segments", **IN_ONE_RECORD, variables=DEVICE | AES_256, sample=5)


def api_scenarios():
    for name, parties in (("api", False), ("parties", True)):
        scenario = partial(Scenario, front=Api, parties=parties, sizes=SHORT[1:4], lane=LANE)
        wires = over_channel(sealed(*SHORT[1:4]))
        yield scenario(f"{name}.short", wires=wires, exhaustive=True, sample=6 if parties else EVERY_KIND)
        yield scenario(f"{name}.mid_message_rekey", **IN_MID_MESSAGE, variables=REKEY)
        wires = over_channel(anonymous(sealed(0, 0)))
        tree = partial(scenario, wires=wires, lane=TREE_LANE, sender=1, twin=False)
        yield tree(f"{name}.tree", sample=3 if parties else EVERY_KIND)
        yield tree(f"{name}.tree_too_early", late=1 / 8, only=of_kind(GREETING, REPLY))
        for what, sender, size in (("row", 1, 128), ("table", 0, 256)):
            wires = over_channel(anonymous(sealed(size)), keep_alives=0)
            yield scenario(
                f"{name}.sent_{what}",
                wires=wires,
                lane=RENDEZVOUS_LANE,
                sender=sender,
                by_address=True,
                short_lived=True,
                twin=False,
            )
        table = {"ranks": 3, "catalogue": on_table, "exhaustive": not parties, "sample": 2 if parties else EVERY_KIND}
        yield scenario(f"{name}.stored_table", wires=lambda _: {}, **table)
    yield Scenario("api.rekey", Api, lane=LANE, **ACROSS_EPOCHS)

    scenario = partial(Scenario, front=Api, allreduce=True, sizes=SUMS, lane=COLLECTIVE_LANE)
    yield scenario("api.allreduce", wires=over_channel(sealed(*SUMS)))
    records = {"only": of_kind(MASKED), "exhaustive": True}
    yield scenario("api.masked", wires=over_channel(SUM_RECORDS), variables=HEAR, **records, sample=8)
    across = {"sizes": MASK_EPOCH, "rekeys": 2} | records
    yield scenario("api.masked_rekey", wires=over_channel(MASK_EPOCH_RECORDS), variables=HEAR | REKEY, **across)
    yield scenario("api.masked_tags", wires=over_channel(sealed(16, 16)), lane=TAG_LANE, variables=HEAR)
    wires = over_channel(MASK_EPOCH_RECORDS, keep_alives=0)
    yield scenario(
        "device.masked", wires=wires, variables=DEVICE | HEAR | REKEY, **across | {"exhaustive": False}, sample=2
    )

    scenario = partial(scenario, lane=AGGREGATOR, exhaustive=True)
    yield scenario(
        "aggregator.short", wires=partial(frames, records=SUM_RECORDS), variables=AGGREGATED, sample=EVERY_KIND
    )
    yield scenario(
        "aggregator.rekey", wires=partial(frames, records=MASK_EPOCH_RECORDS), variables=AGGREGATED | REKEY, **across
    )


SCENARIOS = [*plugin_scenarios(), *api_scenarios()]
