"""The plugin's handshake through an outage in each of its steps, and with either side frozen."""

import signal
import time

from harness.drivers.base import Failed
from harness.namespaces import Cluster
from harness.node import COMM_ID, connect, payload
from harness.processes import side_by_side
from harness.protocol.peer import NOISE_BYTES, PREAMBLE_BYTES
from harness.waiting import poll

LAN = "eth0 10.0.0.{n}/24 lan"
SENDER, RECEIVER = 0, 1


class Pair:
    def __init__(self, cluster, timeout):
        self.cluster = cluster
        self.sender, self.receiver = (cluster.start(node, COMM_ID, HUSHRING_TIMEOUT=timeout) for node in range(2))
        connect(self.sender, self.receiver)  # which also fills the ARP caches, so that TCP sees an outage as mere loss
        self.handle, self.listener = self.receiver.listen()

    def step(self):
        assert self.sender.try_connect(self.handle) is None

    def await_socket(self, node, phrase, state="established"):
        poll(lambda: phrase in self.cluster.run(node, f"ss -Htn state {state}") or None)

    def greet(self):
        """Leaves message 1 unread at a stopped receiver."""
        self.receiver.kill_or_stop(signal.SIGSTOP)
        poll(lambda: self.step() or f"{PREAMBLE_BYTES + NOISE_BYTES} " in self.cluster.run(RECEIVER, "ss -Htn") or None)

    def get_reply(self):
        """Leaves message 2 unread at a stopped sender."""
        self.greet()
        self.sender.kill_or_stop(signal.SIGSTOP)
        self.thaw(self.receiver)
        self.await_socket(SENDER, f"{1 + NOISE_BYTES} ")

    def open_without_writing(self):
        """Leaves the sender stopped, with a socket that has connected since it last looked."""
        self.cluster.cut(SENDER)
        self.thaw(self.sender)
        self.step()
        self.sender.kill_or_stop(signal.SIGSTOP)
        self.cluster.mend(SENDER)
        poll(lambda: not self.cluster.run(SENDER, "ss -Htn state syn-sent") or None)

    def thaw(self, *nodes):
        for node in nodes:
            node.process.send_signal(signal.SIGCONT)

    def begin(self):
        return self.sender.begin("connect", self.handle), self.receiver.begin("accept", self.listener)

    def finish(self, calls):
        sending, receiving = (call.result() for call in calls)
        self.sender.send(sending, payload(1000))
        assert self.receiver.receive(receiving, 1000) == [payload(1000)]
        assert self.receiver.stats()["strangers"] == 0


def test_an_outage_shorter_than_the_timeout_is_survived_in_every_step(tmp_path):
    """TCP alone would next send a SYN after 7 s, and data after 6.2 s."""
    timeout, outage = 4, 3.3

    def outlast(steps):
        with Cluster(tmp_path, 2, LAN, script="sysctl -qew net.ipv4.tcp_syn_linear_timeouts=0") as cluster:
            pair = Pair(cluster, timeout)
            for step in steps:
                step(pair)
            cluster.cut(SENDER, RECEIVER)
            pair.thaw(pair.sender, pair.receiver)
            calls = pair.begin()
            time.sleep(outage)
            cluster.mend(SENDER, RECEIVER)
            pair.finish(calls)

    lost = {
        "the first SYN": [],
        "message 1": [Pair.open_without_writing],
        "message 2": [Pair.greet],
        "a data socket's SYN": [Pair.get_reply],
        "a Join": [Pair.get_reply, Pair.open_without_writing],
    }
    side_by_side(outlast, lost.values())


def test_a_frozen_peer_is_named_and_waited_for_while_its_machine_answers(tmp_path):
    timeout = 1

    def freeze(case):
        frozen, lost = case
        with Cluster(tmp_path, 2, LAN) as cluster:
            pair = Pair(cluster, timeout)
            if frozen == RECEIVER:
                pair.greet()
                waiter, call = pair.sender, pair.sender.begin("connect", pair.handle)
            else:
                pair.get_reply()
                waiter, call = pair.receiver, pair.receiver.begin("accept", pair.listener)
            poll(lambda: waiter.lines(f"10.0.0.{frozen + 1}", "still waiting while its machine answers") or None)
            if lost:
                cluster.cut(SENDER, RECEIVER)
                assert isinstance(call.exception(), Failed) and not waiter.lines("dead") + waiter.lines("died")
                return
            time.sleep(4 * timeout)
            pair.thaw(pair.sender, pair.receiver)
            if frozen == RECEIVER:
                pair.finish([call, pair.receiver.begin("accept", pair.listener)])
            else:
                pair.finish([pair.sender.begin("connect", pair.handle), call])

    side_by_side(freeze, [(frozen, lost) for frozen in (SENDER, RECEIVER) for lost in (False, True)])


def test_abandoned_connects_are_no_strangers(tmp_path):
    """With SYN cookies the kernel hands over even a socket that has sent nothing."""
    with Cluster(tmp_path, 2, LAN, script="sysctl -qw net.ipv4.tcp_syncookies=2") as cluster:
        pair = Pair(cluster, 60)
        spare, _ = pair.receiver.listen()
        pair.open_without_writing()
        pair.thaw(pair.sender)
        pair.sender.call("finalize", pair.sender.context)
        pair.sender.init(COMM_ID)
        pair.receiver.call("closeListen", pair.listener)
        assert isinstance(pair.sender.begin("connect", pair.handle).exception(), Failed)
        assert pair.sender.connect(spare) and pair.receiver.stats()["strangers"] == 0
