"""How the plugin gets into NCCL, and that nothing is sent when it cannot work."""

import base64
import hmac
from pathlib import Path

from harness.keys import keygen
from harness.nccl_job import BY_HAND, NCCL_ERROR, launch, run

WORK = ["create", "allreduce:40000", "destroy"]
CLOSED = {"NCCL_MNNVL_ENABLE": "0", "NCCL_GIN_PLUGIN": "none", "NCCL_RMA_PLUGIN": "none"}


def fingerprint(key_file):
    return hmac.digest(base64.b64decode(Path(key_file).read_text()), b"hushring fingerprint\1", "sha256")[:8].hex()


def by_hand(folder, nodes, steps):
    return run(folder, [BY_HAND | node for node in nodes], steps, launcher=())


def refused(folder, nodes):
    """Runs a job that every rank must give up by itself, with an error from NCCL and no payload sent."""
    ranks = launch(folder, [BY_HAND | {"HUSHRING_TIMEOUT": "3"} | node for node in nodes], WORK, launcher=())
    for rank, node in zip(ranks, nodes, strict=True):
        assert rank.status == NCCL_ERROR and not rank.lines("passed allreduce")
        assert "NCCL_NET" in node or not rank.lines("Using network Socket") + rank.lines("via NET/Socket")
        assert not rank.stats_file.exists() or rank.stats()["messages_sent"] == rank.stats()["messages_received"] == 0
    return ranks


def test_two_variables_and_a_key_are_enough(tmp_path, keyed):
    secret = Path(keyed["HUSHRING_KEY_FILE"]).read_text().strip()
    for rank in by_hand(tmp_path, [keyed, {"HUSHRING_KEY": secret}], WORK * 2):
        assert len(rank.lines("Using network hushring")) == 2 and not rank.lines("NCCL WARN")
        assert secret[:12] not in rank.log
        # The plugin picks the device engine by itself, and says so in one line.
        (summary,) = rank.lines(fingerprint(keyed["HUSHRING_KEY_FILE"]))
        assert all(word in summary for word in ("NCCL INFO", "cipher aes128-gcm", "engine device", "transport tcp"))
        assert rank.stats()["opened_bytes_device"] >= 2 * 40_000
        # It closes the bypasses in time: NCCL itself reports the values.
        assert all(rank.lines(f"{name} set by environment to {value}") for name, value in CLOSED.items())


def test_the_plugin_says_what_it_overrides(tmp_path, host):
    node = host | {"NCCL_MNNVL_ENABLE": "1", "NCCL_PROTO": "^LL"}
    for rank in by_hand(tmp_path, [node, node], WORK):
        assert rank.lines("NCCL WARN", "overriding NCCL_MNNVL_ENABLE=1 with 0")
        assert rank.lines("NCCL WARN", "overriding NCCL_PROTO=^LL with ^LL,LL128")
        assert rank.lines("NCCL_PROTO set by environment to ^LL,LL128") and not rank.lines("proto LL")


def test_the_plugin_warns_of_what_it_cannot_close(tmp_path, host):
    unnamed, hidden = by_hand(tmp_path, [host | {"NCCL_NET": None}, host | {"NCCL_ENV_PLUGIN": "site"}], WORK)
    assert len(unnamed.lines("NCCL WARN", "NCCL_NET is not set")) == len(unnamed.lines("NCCL WARN")) == 1
    assert len(hidden.lines("NCCL WARN", "NCCL_ENV_PLUGIN=none")) == len(hidden.lines("NCCL WARN")) == 1
    assert unnamed.stats()["sealed_bytes_host"] >= 40_000


def test_the_stack_limit_is_only_ever_raised(tmp_path, device):
    steps = ["stack", "alone", "stack", "stack:8192", "alone", "stack"]
    for folder, before, expected in (("default", [], [1024, 2048, 8192]), ("own", ["stack:4096"], [4096, 4096, 8192])):
        (tmp_path / folder).mkdir()
        (rank,) = run(tmp_path / folder, [device], before + steps)
        assert [int(line.split()[-1]) for line in rank.lines("the stack limit is")] == expected


def test_nccl_bootstraps_through_the_interface_that_is_named(tmp_path, host):
    forms = ["=absent0,lo", "^=l"]
    nodes = [host | {"NCCL_OOB_NET_ENABLE": "1", "NCCL_DEBUG_SUBSYS": "BOOTSTRAP"}] * 2
    for rank in run(tmp_path, nodes, WORK, overrides={rank: {"NCCL_OOB_NET_IFNAME": forms[rank]} for rank in range(2)}):
        assert rank.lines("Bootstrap: Using hushring-lo:0")
    (tmp_path / "excluded").mkdir()
    (rank,) = launch(tmp_path / "excluded", [nodes[0] | {"NCCL_OOB_NET_IFNAME": "^l"}], ["create"])
    assert rank.status == NCCL_ERROR and rank.lines("no device found after excluding")


def test_a_key_from_a_pipe_outlasts_a_communicator(tmp_path, host):
    script = 'HUSHRING_KEY_FILE=<(cat "$HUSHRING_KEY_FILE") exec "$@"'
    for rank in run(tmp_path, [BY_HAND | host] * 2, WORK * 2, launcher=("bash", "-c", script, "bash")):
        assert rank.stats()["sealed_bytes_host"] >= 2 * 40_000


def test_no_key_fails_closed(tmp_path):
    for rank in refused(tmp_path, [{}, {}]):
        assert rank.lines("NCCL WARN", "no key: set HUSHRING_KEY_FILE or HUSHRING_KEY")


def test_no_key_fails_closed_even_without_nccl_net(tmp_path):
    for rank in refused(tmp_path, [{"NCCL_NET": None}] * 2):
        assert rank.lines("NCCL WARN", "no key") and not rank.lines("Using network Socket")


def test_the_peer_of_a_rank_without_a_key_fails_too(tmp_path, host):
    peer, broken = refused(tmp_path, [host, {}])
    assert broken.lines("NCCL WARN", "no key") and peer.lines("NCCL WARN", "cannot use Hushring", "no key")


def test_a_bad_key_fails_closed(tmp_path):
    (tmp_path / "empty.key").touch(0o600)
    empty, short = refused(tmp_path, [{"HUSHRING_KEY_FILE": str(tmp_path / "empty.key")}, {"HUSHRING_KEY": "c2hvcnQ="}])
    assert empty.lines("NCCL WARN", "empty.key is empty")
    assert short.lines("NCCL WARN", "HUSHRING_KEY is too short")


def test_a_bad_setting_fails_closed(tmp_path, keyed):
    cipher, engine = refused(tmp_path, [keyed | {"HUSHRING_CIPHER": "none"}, keyed | {"HUSHRING_ENGINE": "off"}])
    assert cipher.lines("NCCL WARN", 'HUSHRING_CIPHER is "none", but must be aes128-gcm or aes256-gcm')
    assert engine.lines("NCCL WARN", 'HUSHRING_ENGINE is "off", but must be auto, device or host')


def test_two_keys_fail_closed(tmp_path, host):
    keys = [host["HUSHRING_KEY_FILE"], str(keygen(tmp_path / "other.key"))]
    for rank in refused(tmp_path, [host | {"HUSHRING_KEY_FILE": key} for key in keys]):
        assert rank.lines("NCCL WARN", *map(fingerprint, keys))


def test_two_ciphers_fail_closed(tmp_path, host):
    for rank in refused(tmp_path, [host, host | {"HUSHRING_CIPHER": "aes256-gcm"}]):
        assert rank.lines("NCCL WARN", "aes128-gcm", "aes256-gcm")


def test_a_peer_on_nccls_sockets_fails_closed(tmp_path, host):
    ours, _ = refused(tmp_path, [host, {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}])
    assert ours.lines("NCCL WARN", "the peer's handle is not Hushring's")


def test_a_missing_plugin_fails_closed(tmp_path, keyed):
    for rank in refused(tmp_path, [keyed | {"LD_LIBRARY_PATH": None}] * 2):
        assert rank.lines("Could not find", "libnccl-net-hushring.so")
        assert rank.lines("NCCL WARN", "Failed to initialize any NET plugin")


def test_a_hook_that_nccl_drops_is_reported_and_results_stay_right(tmp_path, device):
    steps = ["create", "set:NCCL_GRAPH_FILE=/nonexistent", "misfire", "allreduce:4000", "destroy"]
    for rank in run(tmp_path, [device] * 2, steps):
        assert len(rank.lines("NCCL WARN", "can drop the hook", "NCCL 2.32")) == 1
        assert rank.stats()["escort_launches"] == 0 < rank.stats()["sweeper_launches"]
