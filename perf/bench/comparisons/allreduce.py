"""The encrypted allreduce beside Open MPI's unencrypted one, and beside the time that the link needs for its bytes."""

from collections.abc import Iterator

from bench.harness import MIB, Bench
from bench.results import Row, Target
from bench.two_nodes import Nodes

ORDER = 42
MPI = "Open MPI, in clear"


def run(bench: Bench) -> Iterator[Row]:
    for gigabits in (1, 10):
        nodes = Nodes(bench, gigabits, ranks_per_node=2)
        measured = nodes.allreduce(["hushring", "mpi"], [MIB, 16 * MIB], min(bench.rounds, 11), bench.seconds)
        for size in (MIB, 16 * MIB):
            what = f"Allreduce of {size // MIB} MiB, {nodes}"
            if samples := measured.samples.get(str(size)):
                # Two nodes send each other one vector. Packets' headers count against the allreduce.
                samples["link"] = [8 * size / (1e3 * gigabits)] * len(samples["hushring"])
            for peer, name, bound in (("mpi", MPI, 1), ("link", "the link's own rate", 1.15)):
                target = Target("at most", bound) if gigabits == 1 else None
                yield measured.at(size).fill(Row(what, name, target, "us"), peer)

    nodes = Nodes(bench, gigabits=0, ranks_per_node=1)
    measured = nodes.allreduce(["hushring", "mpi"], [16, 16 * MIB], bench.rounds, bench.seconds / 2)
    for size, label, limit in ((16 * MIB, "16 MiB", 1.0), (16, "16 B", 1.25)):
        yield measured.at(size).fill(Row(f"Allreduce of {label}, {nodes}", MPI, Target("at most", limit), "us"), "mpi")
