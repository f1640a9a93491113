"""What recorder.cc wrote in all the processes of a test, and the rules that it must keep."""

from collections import Counter, defaultdict, namedtuple
from itertools import accumulate

Use = namedtuple("Use", "process on_device key start size")  # `start` is a nonce or a counter block
Origin = namedtuple("Origin", "stream chain epoch")

PAYLOAD, MASK = "payload", "hear mask"
HANDSHAKE = Origin("handshake", None, 0)


def depth(ranges):
    """The most ranges that share a point."""
    edges = sorted(edge for first, end in ranges for edge in ((first, 1), (end, -1)))
    return max(accumulate(step for _, step in edges))


class Journal:
    def __init__(self, path):
        self.seals, self.opens, self.keystreams = [], [], []
        self.origins = {}  # of keys, and of the secrets of their chains
        self.secrets = defaultdict(dict)  # of each process, with their labels
        uses = {"seal": self.seals, "open": self.opens, "keystream": self.keystreams}
        handles, connecting = {}, set()
        for line in path.read_text().split("\n")[:-1]:
            process, event, *fields, size = line.split()
            process, (first, second, third) = int(process), (bytes.fromhex(field[1:]) for field in fields)
            if event == "handle":
                handles[process, first] = second
            elif event == "hmac":
                self.derive(first, third.decode().removeprefix("hushring "), second)
                self.secrets[process][second] = third.decode() or "Noise"
                if not third:
                    connecting.add(process)
            else:
                key = handles[process, first] if len(first) < 16 else first
                # Before its first handshake, the device engine tests itself with public keys on public data.
                assert key in self.origins or process not in connecting, "a key was not derived from any secret"
                if key in self.origins:
                    source, _, kind = event.rpartition("_")
                    use = Use(process, bool(source), key, second, int(size))
                    uses[kind].remove(use) if source == "recalled" else uses[kind].append(use)

    def derive(self, secret, label, output):
        if label == "next":
            self.origins[output] = self.origins[secret]._replace(epoch=self.origins[secret].epoch + 1)
        elif label == "key":
            self.origins[output] = self.origins[output[:16]] = self.origins[secret]
        elif label != "iv":
            self.origins[output] = Origin(label.rstrip(" 0123456789"), output, 0) if label else HANDSHAKE

    def under(self, stream, uses):
        return [use for use in uses if self.origins[use.key].stream == stream]

    def epochs(self):
        """For each kind of stream, the most epochs that one of them went through."""
        most = Counter()
        for use in self.seals + self.keystreams:
            stream, _, epoch = self.origins[use.key]
            most[stream] = max(most[stream], epoch + 1)
        return most

    def check(self, rekey_bytes):
        """Requires that nothing was used twice and no key for too long, and gives a summary."""
        sealed = Counter((use.key, use.start) for use in self.seals)
        assert [self.origins[key].stream for (key, _), times in sealed.items() if times > 1] == [], "a nonce repeats"
        assert not {use.key for use in self.seals} & {use.key for use in self.keystreams}, "a key has two uses"
        totals = Counter()
        for use in self.seals:
            totals[use.key] += use.size
        assert all(size <= rekey_bytes or self.origins[key].stream == "frames" for key, size in totals.items())
        self.check_masks(rekey_bytes)
        keys = len(totals) + len({use.key for use in self.keystreams})
        sizes = [sum(use.size for use in uses) for uses in (self.seals, self.keystreams)]
        return "{} nonces and {} counter ranges under {} keys; {} bytes sealed, {} of keystream".format(
            len(sealed), len(self.keystreams), keys, *sizes
        )

    def check_masks(self, rekey_bytes):
        """Each rank is a process. Stream i is made once by rank i and once by rank i - 1. Every rank unmasks with
        stream 0, so rank 0 alone makes it twice."""
        ranges, totals = defaultdict(lambda: defaultdict(list)), Counter()
        for use in self.under(MASK, self.keystreams):
            stream, first = int.from_bytes(use.start[8:10], "big"), int.from_bytes(use.start[10:], "big")
            ranges[use.key, use.start[:8], stream][use.process].append((first, first + (use.size + 15) // 16))
            totals[use.key, use.process, stream] += use.size * (stream > 0)
        for (_, _, stream), by_process in ranges.items():
            depths = sorted(map(depth, by_process.values()), reverse=True)
            assert depths in ([1], [1, 1]) if stream else depths[0] <= 2 and set(depths[1:]) <= {1}, "a mask repeats"
        assert max(totals.values(), default=0) <= rekey_bytes

    def check_all_opened_was_seen_sealed(self):
        """So the recorder has the nonces that were really used, even those of a kernel."""
        assert {use[2:] for use in self.opens if use.size} <= {use[2:] for use in self.seals}

    def unreported(self, process, counters):
        """By how many bytes the journal exceeds a process's counters, which it must reach. Codewords must be twice as
        wide as the elements, as those of a verified sum of integers are."""
        seen = Counter()
        for use in self.under(PAYLOAD, self.seals):
            seen["sealed_bytes_device" if use.on_device else "sealed_bytes_host"] += use.size * (use.process == process)
        masks = [use for use in self.under(MASK, self.keystreams) if use.process == process and any(use.start[8:10])]
        own = min((use.start[8:10] for use in masks), default=None)
        seen["masked_bytes"] = sum(use.size for use in masks if use.start[8:10] == own) // 2
        excess = {
            name: seen[name] - counters[name] for name in ("sealed_bytes_host", "sealed_bytes_device", "masked_bytes")
        }
        assert min(excess.values()) >= 0, f"the recorder missed bytes: {excess}"
        return excess
