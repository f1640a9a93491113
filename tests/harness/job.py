"""A job whose ranks are processes (see drivers/rank.py), and which can make one communicator after another."""

import itertools
import mmap
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness import transports
from harness.environment import REAL_NCCL, environment
from harness.namespaces import Cluster
from harness.node import Node
from harness.paths import HUSHRING, TEST_LIB
from harness.processes import Processes
from harness.waiting import PATIENCE, wait_for

AGGREGATOR = -1  # in place of a rank
MARGIN = 15  # seconds on any bound, for a busy machine
HEAR = {"HUSHRING_ALLREDUCE": "hear"}
NCCL = REAL_NCCL | {"NCCL_DEBUG": "WARN", "NCCL_MAX_NCHANNELS": 1}

_jobs = itertools.count(1)


@dataclass
class Setup:
    workload: str  # of drivers/workloads.py
    nodes: str  # a letter for each rank
    variables: dict = field(default_factory=dict)
    engine: str = "host"
    transport: str = "tcp"
    aggregated: bool = False
    stored: bool = False  # the C API's ranks meet in a store, and not at an address

    def under_nccl(self):
        return self.workload != "api"

    def __str__(self):
        hear = "HEAR" * (self.variables.items() >= HEAR.items())
        traits = hear, "aggregated" * self.aggregated, "stored" * self.stored
        return " ".join(filter(None, [self.workload, self.nodes, self.engine, self.transport, *traits]))


class Outcome(NamedTuple):
    error: str | None
    rounds: int
    time: float


class StepCounter:
    """The test's side of native/step_counter.c."""

    def __init__(self, path):
        path.write_bytes(bytes(16))
        with open(path, "r+b") as file:
            self.words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.variables = {"LD_PRELOAD": TEST_LIB / "libstep_counter.so", "STEP_COUNTER_FILE": path}

    def steps(self):
        return self.words[0]

    def stop_after(self, further_steps):
        self.words[1] = self.steps() + further_steps


class Job:
    """`isolated` is a rank, or the aggregator, whose link the test can cut. It then runs on node 1 of a cluster, and
    all others on node 0. A `timeout` of None is the default one. `overrides` maps ranks to further variables."""

    def __init__(self, folder, setup, *, timeout, isolated=None, buffers=None, driver="rank", overrides=None):
        number = next(_jobs)
        self.folder, self.setup, self.timeout = folder / f"job{number}", setup, timeout
        self.folder.mkdir()
        self.isolated, self.buffers, self.driver, self.overrides = isolated, buffers or {}, driver, overrides or {}
        # An address of its own keeps a fixed port free of other jobs' and of outgoing connections.
        self.loopback = f"127.{1 + os.getpid() % 254}.{os.getpid() // 254 % 64 * 4 + number // 250}.{1 + number % 250}"
        self.ranks = range(len(setup.nodes))
        self.give_up = self.folder / "give up"
        self.nodes, self.counters, self.read, self.server, self.cluster = {}, {}, {}, None, None
        self.starts, self.creations = itertools.count(), itertools.count()

    def __enter__(self):
        with ExitStack() as stack:
            if self.isolated is not None:
                self.cluster = stack.enter_context(Cluster(self.folder, 2, "wire 192.0.2.{n}/30 link"))
                self.cluster.size_buffers(**self.buffers)
            self.servers = stack.enter_context(Processes())
            stack.callback(self.kill_ranks)
            for rank in [AGGREGATOR] * self.setup.aggregated + list(self.ranks):
                self.start(rank)
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        self.cleanup.close()
        for node in self.nodes.values() if kind else ():  # pytest shows this after a failure
            print(f"{self.setup}, {node.log_file}:", *node.lines("WARN")[-2:], sep="\n  ")

    def kill_ranks(self):
        for node in self.nodes.values():
            node.kill()

    def cut(self):
        self.cluster.cut(0, 1)

    def mend(self):
        self.cluster.mend(0, 1)
        for node in range(2):  # an ARP request that failed during the cut would delay the next packet
            self.cluster.run(node, "ip neighbour flush dev wire")

    def host(self, rank):
        return f"192.0.2.{1 + (rank == self.isolated)}" if self.cluster else self.loopback

    def process(self, rank):
        return self.server if rank == AGGREGATOR else self.nodes[rank].process

    def start(self, rank):
        """Starts a rank's process, or another in place of one that has ended."""
        setup, home = self.setup, self.folder / f"rank{rank}.{next(self.starts)}"
        self.counters[rank] = StepCounter(Path(f"{home}.steps"))
        interface, aggregator = "wire" if self.cluster else "lo", f"{self.host(AGGREGATOR)}:29700"
        within = self.cluster.within(int(rank == self.isolated)) if self.cluster else []
        variables = self.counters[rank].variables | {"HUSHRING_TIMEOUT": self.timeout, "NCCL_SOCKET_IFNAME": interface}
        if rank == AGGREGATOR:
            command = [*within, HUSHRING, "aggregate", "--listen", aggregator]
            self.server = self.servers.start_logged(command, environment(**variables, HUSHRING_KEY=None), home)
            assert wait_for(lambda: "aggregating on" in home.read_text()), home.read_text()
            return
        if rank in self.nodes:
            self.nodes[rank].kill()
        variables |= transports.variables(setup.transport) | {"UCX_NET_DEVICES": interface, "WORKLOAD": setup.workload}
        variables |= {"HUSHRING_POOL_BYTES": "16M", "NCCL_HOSTID": setup.nodes[rank]}
        variables |= NCCL if "nccl" in setup.workload else {"NCCL_COLLNET_ENABLE": int(setup.workload == "collnet")}
        variables |= {"HUSHRING_AGGREGATOR": aggregator if setup.aggregated else None}
        variables |= setup.variables | self.overrides.get(rank, {})
        self.nodes[rank] = Node(home, comm_id=None, engine=setup.engine, driver=self.driver, within=within, **variables)
        self.read[rank] = 0

    def everywhere(self, method, arguments=lambda rank: (), ranks=None):
        futures = [self.nodes[rank].begin(method, *arguments(rank)) for rank in self.ranks if rank in (ranks or [rank])]
        return [future.result(4 * PATIENCE) for future in futures]

    def prepare(self, delays=None, words=None):
        """Begins a communicator. `delays` gives, for a rank, the seconds that it waits on first reaching a phase."""
        self.give_up.unlink(missing_ok=True)
        self.read = {rank: len(node.log()) for rank, node in self.nodes.items()}
        plan = {"ranks": len(self.ranks), "creation": next(self.creations), "address": f"{self.host(0)}:29400"}
        plan["store"] = self.setup.stored and str(self.folder)
        # On the host, more than a ring in shared memory holds.
        plan |= {"words": words or (300_000 if self.setup.engine == "host" else 10_000), "give_up": str(self.give_up)}

        def own(rank):
            return [plan | {"rank": rank, "node": self.setup.nodes[rank], "delays": (delays or {}).get(rank, {})}]

        self.handles = self.everywhere("prepare", own)

    def work(self, rounds=None):
        """Sets the ranks going, by default until they fail."""
        self.futures = [self.nodes[rank].begin("work", self.handles, rounds) for rank in self.ranks]

    def carry_on(self, ranks, rounds=None):
        """Sets ranks that have joined going again, until they have run so many rounds in all, or fail."""
        for rank in ranks:
            self.futures[rank] = self.nodes[rank].begin("work", None, rounds)

    def outcome(self, rank, seconds=PATIENCE):
        assert wait_for(self.futures[rank].done, seconds), f"{self.setup}: rank {rank} hangs"
        return Outcome(*self.futures[rank].result())

    def report(self, rank):
        """A rank's error, and its log since the communicator was begun."""
        return f"{self.outcome(rank).error}\n{self.new_log(rank)}"

    def new_log(self, rank):
        return self.nodes[rank].log()[self.read[rank] :]

    def waits_for_connection(self, rank):
        """Whether it has warned that it listens for a peer from which nothing has come."""
        return self.setup.workload == "net" and "no peer has connected to" in self.new_log(rank)

    def waits_for_frozen(self, rank, lost):
        """Whether it has warned that it goes on waiting for that rank."""
        name = f"aggregator {self.host(lost)}" if lost == AGGREGATOR else f"pid {self.process(lost).pid} "
        warnings = [line for line in self.new_log(rank).splitlines() if "still waiting" in line and "frozen" in line]
        # In a handshake that is not answered, only the address is known.
        return any(name in line or "pid " not in line for line in warnings)

    def names(self, rank, lost):
        """Whether a rank has said who is lost, in the terms that its workload knows."""
        if lost == AGGREGATOR:
            return f"aggregator {self.host(lost)}" in self.report(rank)
        if self.setup.workload in ("api", "collnet"):
            # An aggregator knows only nodes, which in our jobs with one are numbered as the ranks are.
            words = ["rank", "ranks"] + ["node"] * self.setup.aggregated
            return any(f"{word} {lost}" in self.report(rank).replace("found by rank", "") for word in words)
        return any(words in self.report(rank) for words in (f"pid {self.process(lost).pid} ", "cannot connect to "))

    def expect_failures(self, lost, seconds):
        """All other ranks name the lost one, and close their communicator."""
        others = [rank for rank in self.ranks if rank != lost]
        for rank in others:
            assert self.outcome(rank, seconds).error and self.names(rank, lost), self.report(rank)
        self.release(others)

    def release(self, ranks=None):
        """Has the ranks close everything, and gives the longest time that one took."""
        seconds, statuses = zip(*self.everywhere("release", ranks=ranks), strict=True)
        limit = 4 * PATIENCE if "nccl" in self.setup.workload else MARGIN  # an emulated kernel is slow to see an abort
        assert not any(statuses) and max(seconds) < limit, (str(self.setup), seconds, statuses)
        return max(seconds)

    def complete(self, rounds, seconds=4 * PATIENCE):
        """The ranks join and run these rounds, which must go well."""
        self.work(rounds)
        self.expect_success(rounds, seconds)

    def expect_success(self, rounds, seconds=4 * PATIENCE):
        outcomes = [self.outcome(rank, seconds)[:2] for rank in self.ranks]
        assert outcomes == [(None, rounds)] * len(self.ranks), (str(self.setup), outcomes)

    def succeed(self, rounds=2, delays=None, seconds=4 * PATIENCE):
        """Makes a communicator, runs so many rounds on it, and closes it."""
        self.prepare(delays)
        self.complete(rounds, seconds)
        self.release()
