"""A derived secret that has served is nowhere in its process's memory, and no secret is where a core dump looks."""

import base64
import re

import numpy as np
import pytest
from test_repeats import HEAR, create

from harness.keys import keygen, pubkey
from harness.node import together

# Lazy binding, in libraries other than ours, saves every register on the stack. Nothing wipes those.
VARIABLES = {"HUSHRING_POOL_BYTES": "2M", "LD_BIND_NOW": 1}
# An IV is its stream's first nonce, which is passed around as any other.
NOT_WIPED = ("hushring fingerprint", "hushring iv")


def words_in_memory(process, wanted, only_dumped=False):
    """Those of the 8-byte words that lie anywhere in writable memory, at any alignment."""
    pages, found, wanted = [], set(), np.unique(np.frombuffer(b"".join(wanted), "u8"))
    with open(f"/proc/{process}/smaps") as maps, open(f"/proc/{process}/mem", "rb", 0) as memory:
        for first, end, flags in re.findall(r"^(\w+)-(\w+) rw.*?^VmFlags:(.*?)$", maps.read(), re.M | re.S):
            if only_dumped and "dd" in flags.split():
                continue
            memory.seek(int(first, 16))
            mapping = np.frombuffer(memory.read(int(end, 16) - int(first, 16)), "u8").reshape(-1, 512)
            pages.append(mapping[mapping.any(axis=1)].tobytes())
    content = b"".join(pages)
    for offset in range(8):
        words = np.frombuffer(content, "u8", len(content) // 8 - 1, offset)
        found |= {word.tobytes() for word in words[wanted.take(np.searchsorted(wanted, words), mode="clip") == words]}
    return found


def survivors(journal, node, only_dumped=False, others=None):
    """The node's secrets of which some quarter is left, and their labels."""
    secrets = {each: label for each, label in journal.secrets[node.process.pid].items() if label not in NOT_WIPED}
    secrets |= others or {}
    quarters = {each[i : i + 8]: each for each in secrets for i in range(0, len(each), 8)}
    return {
        quarters[word]: secrets[quarters[word]] for word in words_in_memory(node.process.pid, quarters, only_dumped)
    }


def current(journal):
    """Each chain's latest key, and the secret for its next."""
    latest = {}
    for label in ("hushring key", "hushring next"):
        for secrets in journal.secrets.values():
            latest |= {(journal.origins[each].chain, label): each for each in secrets if secrets[each] == label}
    return set(latest.values())


@pytest.mark.parametrize("recording", ["fastest", "libgcrypt", "fastest-chacha", "libgcrypt-chacha"], indirect=True)
def test_a_connection_keeps_only_its_current_keys_and_none_once_closed(recording):
    node = recording.node("net", **VARIABLES)
    sending, receiving = node.connect_to_self()
    node.ping(sending, receiving, 3, 100_000)
    journal = recording.journal()
    assert journal.epochs()["payload"] > 9
    left = survivors(journal, node)
    assert [label for secret, label in left.items() if secret not in current(journal)] == []
    assert len(left) == 2 * 4  # the payload, its headers, and control records each way
    node.call("closeSend", sending)
    node.call("closeRecv", receiving)
    assert survivors(journal, node) == {}


def test_a_masked_job_keeps_no_key_once_destroyed(recording):
    nodes = [recording.node("api", **VARIABLES | HEAR) for _ in range(2)]
    together(nodes, "create", [call[1:] for call in create(recording, nodes)])
    together(nodes, "allreduces", [(100_000, 1)] * 2)
    together(nodes, "end", [("comm_destroy",)] * 2)
    assert survivors(recording.journal(), nodes[0]) == {}


def key_file(path):
    """Makes one, and returns the variables that name it and the key in both of its forms."""
    text = keygen(path).read_bytes()
    return {"HUSHRING_KEY": None, "HUSHRING_KEY_FILE": path}, {base64.b64decode(text): "key", text[:40]: "key file"}


@pytest.mark.parametrize("recording", ["fastest", "libgcrypt", "fastest-chacha", "libgcrypt-chacha"], indirect=True)
def test_a_core_dump_of_a_connection_would_hold_no_key(recording, tmp_path):
    variables, key = key_file(tmp_path / "job.key")
    node = recording.node("net", **VARIABLES | variables)
    node.ping(*node.connect_to_self(), 3, 100_000)
    journal = recording.journal()
    assert {"key", "hushring key", "hushring next"} <= set(survivors(journal, node, others=key).values())
    assert survivors(journal, node, only_dumped=True, others=key) == {}


@pytest.mark.parametrize("recording", ["fastest", "libgcrypt"], indirect=True)
def test_a_core_dump_of_a_masked_job_would_hold_no_key(recording, tmp_path):
    variables, key = key_file(tmp_path / "job.key")
    nodes = [recording.node("api", **VARIABLES | HEAR | variables) for _ in range(2)]
    together(nodes, "create", [call[1:] for call in create(recording, nodes)])
    [group_key] = set(re.findall(rf"hmac x(\w+) x\w+ x{b'hushring hear lane 0'.hex()} ", recording.path.read_text()))
    key[bytes.fromhex(group_key)] = "the group's key"
    assert survivors(recording.journal(), nodes[1], only_dumped=True, others=key) == {}
    together(nodes, "allreduces", [(100_000, 1)] * 2)
    for node in nodes:
        assert "hushring hear lane 0" in survivors(recording.journal(), node).values()
        assert survivors(recording.journal(), node, only_dumped=True, others=key) == {}


def test_a_core_dump_of_a_party_would_hold_no_private_key(recording, tmp_path):
    files = [tmp_path / f"{party}.key" for party in range(2)]
    keys = [key_file(file) for file in files]
    public = [pubkey(file) for file in files]
    nodes = [recording.node("api", **VARIABLES | variables) for variables, _ in keys]
    together(nodes, "create", [call[1:] for call in create(recording, nodes, public)])
    for node, (_, key) in zip(nodes, keys, strict=True):
        assert "hushring party key" in recording.journal().secrets[node.process.pid].values()
        assert survivors(recording.journal(), node, only_dumped=True, others=key) == {}
