"""Parties in different clouds, behind the kernel's own address translation, and a party file of release 0.1.0."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.drivers.base import Failed
from harness.drivers.soak import words
from harness.keys import keygen, pubkey
from harness.namespaces import PATH, Cluster, require_namespaces
from harness.node import together
from harness.processes import side_by_side

DRIVER = Path(__file__).with_name("meeting_driver.py")
PARTIES = 3
PUBLIC = [f"203.0.113.{party + 1}" for party in range(PARTIES)]
PORT = 29601

# A gateway forwards one port, hides its party's address, and counts every other attempt to connect.
GATEWAY = """nft -f - <<END
table ip cloud {{
  counter refused {{}}
  chain inward {{ type nat hook prerouting priority dstnat; iifname wan tcp dport {port} dnat to 10.0.0.2:{inner}; }}
  chain outward {{ type nat hook postrouting priority srcnat; oifname wan masquerade; }}
  chain own {{ type filter hook input priority filter; tcp flags syn counter name refused drop; }}
}}
END"""


@pytest.fixture(scope="module")
def translation():
    require_namespaces()
    probe = ["unshare", "--net", "--map-root-user", "sh", "-c", GATEWAY.format(port=1, inner=1)]
    if (attempt := subprocess.run(probe, env=PATH, capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot translate addresses with nftables: {attempt.stderr.strip()}")


class Clouds:
    """Node p is party p's gateway. The party is on node PARTIES + p, which has the same two private addresses in every
    cloud, or else on the gateway itself."""

    def __init__(self, cluster, exposed, inner_ports):
        self.cluster = cluster
        self.hidden = [party for party in range(PARTIES) if party not in exposed]
        self.keys = [keygen(cluster.folder / f"{party}.key") for party in range(PARTIES)]
        for party in self.hidden:
            cluster.run(
                party,
                f"ip link add lan up type veth peer name eth0 netns {cluster.holders[PARTIES + party].pid}",
                "ip address add 10.0.0.1/24 dev lan",
                "echo 1 > /proc/sys/net/ipv4/ip_forward",
                GATEWAY.format(port=PORT, inner=inner_ports.get(party, PORT)),
            )
            cluster.run(
                PARTIES + party,
                "ip link delete wan",
                "ip link add eth1 up type veth peer name spare",
                "ip link set spare up && ip link set eth0 up",
                "ip address add 10.0.0.2/24 dev eth0 && ip address add 10.0.1.2/24 dev eth1",
                "ip route add default via 10.0.0.1",
            )

    def join(self, addresses, *, meeting=None, own=None, store=None, **variables):
        """Starts every party and its meeting. `own` has the addresses that parties give themselves in their copies."""
        ranks, calls = [], []
        public_keys = [pubkey(key) for key in self.keys]
        for party, key in enumerate(self.keys):
            listed = addresses | ({party: own[party]} if party in (own or {}) else {})
            entries = [
                {"public_key": public_key} | ({"address": listed[each]} if each in listed else {})
                for each, public_key in enumerate(public_keys)
            ]
            content = {"version": 1, "parties": entries} | ({"address": meeting} if meeting else {})
            (file := self.cluster.folder / f"{party}.json").write_text(json.dumps(content))
            node = party + PARTIES * (party in self.hidden)
            self.cluster.name(node, "\n".join(f"127.0.1.1 cloud{n}\n{host} cloud{n}" for n, host in enumerate(PUBLIC)))
            ranks.append(self.cluster.start(node, HUSHRING_KEY=None, HUSHRING_KEY_FILE=key, **variables))
        together(ranks, "heap")
        for party, rank in enumerate(ranks):
            file = self.cluster.folder / f"{party}.json"
            calls.append(rank.begin("meet", party, PARTIES, party_file=file, store=store))
        return ranks, calls

    def refused(self):
        counters = (self.cluster.run(party, "nft list counter cloud refused") for party in self.hidden)
        return sum(int(re.search(r"packets (\d+)", text)[1]) for text in counters)


@contextmanager
def clouds(folder, exposed=(), inner_ports=None):
    with Cluster(folder, 2 * PARTIES, "wan 203.0.113.{n}/24 internet", driver=DRIVER) as cluster:
        yield Clouds(cluster, exposed, inner_ports or {})


def exchange(ranks, calls):
    for call in calls:
        call.result()
    others = [[peer for peer in range(len(ranks)) if peer != rank] for rank in range(len(ranks))]
    together(ranks, "trade", lambda rank: (rank, others[rank], [0, 63]))
    sums = together(ranks, "allreduce", lambda _: (words(1, 250_000),))
    assert sums == [words(len(ranks), 250_000)] * len(ranks)
    together(ranks, "leave")


def numeric(*parties):
    return {party: f"{PUBLIC[party]}:{PORT}" for party in parties}


@pytest.mark.usefixtures("translation")
def test_every_connection_passes_through_one_forwarded_port(tmp_path):
    def job(case):
        shape, addresses, keywords = case
        with clouds(tmp_path, **shape) as world:
            store = world.cluster.folder if keywords.pop("stored", False) else None
            ranks, calls = world.join(addresses, store=store, **keywords)
            exchange(ranks, calls)
            assert world.refused() == 0
            assert not any(rank.lines("not striping") for rank in ranks)

    named = {party: f"cloud{party}:{PORT}" for party in range(PARTIES)}
    cases = [
        ({}, numeric(0, 1, 2), {"NCCL_SOCKET_IFNAME": "eth", "HUSHRING_SOCKETS": 4}),
        ({}, named, {}),
        ({}, named, {"stored": True}),
        ({"exposed": [1]}, numeric(2), {"meeting": numeric(0)[0]}),
        ({"exposed": [0]}, numeric(1, 2), {"meeting": "cloud0:29600"}),
        ({"exposed": [0]}, numeric(1, 2), {"meeting": "unused:1", "stored": True}),
        ({"inner_ports": {2: 5000}}, numeric(0, 1, 2), {"own": {2: f"{PUBLIC[2]}:5000"}}),
    ]
    side_by_side(job, cases, 2)


@pytest.mark.usefixtures("translation")
def test_a_party_that_cannot_be_dialled_is_named_with_the_cure(tmp_path):
    def job(case):
        addresses, cure = case
        with clouds(tmp_path) as world:
            _, calls = world.join(addresses, HUSHRING_TIMEOUT=3)
            assert all(isinstance(call.exception(), Failed) for call in calls)
            assert "rank 2: cannot connect to" in str(calls[0].exception())
            assert cure in str(calls[0].exception())

    cases = [
        (numeric(0, 1), 'give it an "address" in the party file'),
        (numeric(0, 1) | {2: f"{PUBLIC[2]}:29602"}, '"address" must lead to the same port'),
    ]
    side_by_side(job, cases)


# The keys and the public keys are what release 0.1.0 made, and the file is laid out as in its manual.
OLD_KEYS = "bs3jZChUlRR+0vOnBxTTGmv2/GZrkZe0ezOM+EJ1EdA=\n", "dvdEeaR5ZaKAcaVGYz8D8xSDNAcasV66Qw6ToIPjqRE=\n"
OLD_FILE = """{
  "version": 1,
  "address": "alice.example.org:29600",
  "parties": [
    {"name": "alice", "public_key": "x25519:L8ofgR/K/qRUNonAcJ4Oz3CvpxdRtX17cTrBZ16d4hA="},
    {"name": "bob", "public_key": "x25519:FDVAGpw5hs4HS/zVL18vtDD1ZAyKAQTaFB8FsGIgKQ0="}
  ]
}
"""


def test_a_party_file_of_the_first_release_opens_unchanged(tmp_path):
    require_namespaces()
    (file := tmp_path / "parties.json").write_text(OLD_FILE)
    with Cluster(tmp_path, 2, "eth0 10.0.0.{n}/24 lan", driver=DRIVER) as cluster:
        ranks = []
        for node, text in enumerate(OLD_KEYS):
            (key := tmp_path / f"{node}.key").touch(0o600)
            key.write_text(text)
            cluster.name(node, "10.0.0.1 alice.example.org")
            ranks.append(cluster.start(node, HUSHRING_KEY=None, HUSHRING_KEY_FILE=key))
        exchange(ranks, [one.begin("meet", rank, 2, party_file=file) for rank, one in enumerate(ranks)])
    assert file.read_text() == OLD_FILE
