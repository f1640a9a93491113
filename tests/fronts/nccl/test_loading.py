"""How the plugin gets into NCCL, and that nothing is sent when it cannot work."""

import base64
import hmac
import re
from pathlib import Path

from harness.keys import keygen
from harness.nccl_job import BY_HAND, NCCL_ERROR, RUN, launch, run
from harness.paths import GUARD, TEST_LIB

WORK = ["create", "allreduce:40000", "destroy"]
SITE = TEST_LIB / "libnccl-env-site1.so"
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


def refused_by_the_plugin(folder, nodes):
    """The guard would refuse these ranks before the plugin saw them."""
    return refused(folder, [node | {"HUSHRING_GUARD": "off"} for node in nodes])


def test_two_variables_and_a_key_are_enough(tmp_path, keyed):
    secret = Path(keyed["HUSHRING_KEY_FILE"]).read_text().strip()
    for rank in by_hand(tmp_path, [keyed, {"HUSHRING_KEY": secret}], WORK * 2):
        assert len(rank.lines("Using network hushring")) == 2 and not rank.lines("NCCL WARN")
        assert secret[:12] not in rank.log
        # The plugin picks the device engine by itself, and says so in one line.
        (summary,) = rank.lines("NCCL INFO", fingerprint(keyed["HUSHRING_KEY_FILE"]))
        assert all(word in summary for word in ("cipher aes128-gcm", "engine device", "transport tcp"))
        assert rank.stats()["opened_bytes_device"] >= 2 * 40_000
        # It closes the bypasses in time: NCCL itself reports the values.
        assert all(rank.lines(f"{name} set by environment to {value}") for name, value in CLOSED.items())


def test_the_plugin_says_what_it_overrides(tmp_path, host):
    node = host | {"NCCL_MNNVL_ENABLE": "1", "NCCL_PROTO": "^LL"}
    for rank in by_hand(tmp_path, [node, node], WORK):
        assert rank.lines("NCCL WARN", "overriding NCCL_MNNVL_ENABLE=1 with 0")
        assert rank.lines("NCCL WARN", "overriding NCCL_PROTO=^LL with ^LL,LL128")
        assert rank.lines("NCCL_PROTO set by environment to ^LL,LL128") and not rank.lines("proto LL")


def test_naming_the_plugin_is_enough_and_a_stray_network_changes_nothing(tmp_path, host):
    (tmp_path / "nccl.conf").write_text("NCCL_NET_PLUGIN=hushring\nNCCL_NET=Socket\n")
    filed = {"NCCL_NET": None, "NCCL_NET_PLUGIN": None, "NCCL_CONF_FILE": tmp_path / "nccl.conf"}
    unnamed, stray = by_hand(tmp_path, [host | {"NCCL_NET": None}, host | filed], WORK)
    assert not unnamed.lines("NCCL WARN") and stray.lines("NCCL WARN", "overriding NCCL_NET=Socket with hushring")
    assert all(rank.stats()["sealed_bytes_host"] >= 40_000 for rank in (unnamed, stray))


def test_a_program_cannot_choose_another_network_under_the_command(tmp_path, host):
    for folder in ("overruled", "stopped"):
        (tmp_path / folder).mkdir()
    steps, launcher = ["set:NCCL_NET_PLUGIN=none", *WORK], (*RUN, "env", "NCCL_NET=Socket")
    for rank in run(tmp_path / "overruled", [host] * 2, steps, launcher=launcher):
        assert rank.stats()["sealed_bytes_host"] >= 40_000 and not rank.lines("NET/Socket")
    before_nccl_starts = *RUN, "env", "NCCL_NET=Socket", "NCCL_NET_PLUGIN=none"
    (rank,) = launch(tmp_path / "stopped", [host], ["create"], launcher=before_nccl_starts)
    assert rank.status == NCCL_ERROR and rank.lines("hushring: ", "NCCL_NET")


def test_a_sites_environment_plugin_is_heard_and_hides_nothing(tmp_path, keyed):
    site = {
        "NCCL_ENV_PLUGIN": SITE,
        "SITE_NCCL_MNNVL_ENABLE": 1,
        "SITE_NCCL_NET": "Socket",
        "SITE_NCCL_BUFFSIZE": 65536,
    }
    for rank in run(tmp_path, [keyed | site] * 2, WORK):
        assert rank.lines("NCCL_BUFFSIZE set by environment to 65536") and rank.lines("site v1 ends")
        assert rank.lines("NCCL_MNNVL_ENABLE set by environment to 0")
        assert rank.stats()["opened_bytes_device"] >= 40_000 and not rank.lines("NCCL WARN")


def test_an_unguarded_nccl_stops_and_runs_with_the_line_that_it_gives(tmp_path, host):
    for folder in ("stopped", "mended"):
        (tmp_path / folder).mkdir()
    node = host | {"NCCL_ENV_PLUGIN": "none"}
    for rank in refused(tmp_path / "stopped", [node] * 2):
        name, value = re.search(r"hushring: error: .* not guarded.*`export (\w+)=(.*?)`", rank.log).groups()
    for rank in by_hand(tmp_path / "mended", [node | {name: value}, host], WORK):
        assert not rank.lines("NCCL WARN") and rank.lines("NCCL_MNNVL_ENABLE set by environment to 0")


def test_a_sites_plugin_in_place_of_ours_may_not_hide_our_variables(tmp_path, host):
    for rank in refused(tmp_path, [host | {"NCCL_ENV_PLUGIN": SITE, "LD_PRELOAD": GUARD}] * 2):
        assert rank.lines("NCCL WARN", "environment plugin hides NCCL_MNNVL_ENABLE=0", "hushring run")


def test_a_trusted_rack_leaves_nvlink_to_nccl(tmp_path, host):
    node = host | {"HUSHRING_NVLINK": "trusted", "NCCL_MNNVL_ENABLE": 2}
    for rank in run(tmp_path, [node] * 2, ["create", "destroy"]):
        assert rank.lines("NCCL_MNNVL_ENABLE set by environment to 2") and not rank.lines("overriding")


def test_the_guard_stops_nccl_before_the_plugin_for_want_of_a_key(tmp_path):
    (rank,) = launch(tmp_path, [BY_HAND], ["create"], launcher=())
    assert rank.status == NCCL_ERROR and rank.lines("hushring: ", "no key: set HUSHRING_KEY_FILE or HUSHRING_KEY")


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
    for rank in refused_by_the_plugin(tmp_path, [{}, {}]):
        assert rank.lines("NCCL WARN", "no key: set HUSHRING_KEY_FILE or HUSHRING_KEY")


def test_no_key_fails_closed_even_without_nccl_net(tmp_path):
    for rank in refused_by_the_plugin(tmp_path, [{"NCCL_NET": None}] * 2):
        assert rank.lines("NCCL WARN", "no key") and not rank.lines("Using network Socket")


def test_the_peer_of_a_rank_without_a_key_fails_too(tmp_path, host):
    peer, broken = refused_by_the_plugin(tmp_path, [host, {}])
    assert broken.lines("NCCL WARN", "no key") and peer.lines("NCCL WARN", "cannot use Hushring", "no key")


def test_a_bad_key_fails_closed(tmp_path):
    (tmp_path / "empty.key").touch(0o600)
    empty, short = refused_by_the_plugin(
        tmp_path, [{"HUSHRING_KEY_FILE": str(tmp_path / "empty.key")}, {"HUSHRING_KEY": "c2hvcnQ="}]
    )
    assert empty.lines("NCCL WARN", "empty.key is empty")
    assert short.lines("NCCL WARN", "HUSHRING_KEY is too short")


def test_a_bad_setting_fails_closed(tmp_path, keyed):
    cipher, engine = refused_by_the_plugin(
        tmp_path, [keyed | {"HUSHRING_CIPHER": "none"}, keyed | {"HUSHRING_ENGINE": "off"}]
    )
    assert cipher.lines("NCCL WARN", 'HUSHRING_CIPHER is "none", but must be aes128-gcm, aes256-gcm or')
    assert engine.lines("NCCL WARN", 'HUSHRING_ENGINE is "off", but must be auto, device or host')


def test_two_keys_fail_closed(tmp_path, host):
    keys = [host["HUSHRING_KEY_FILE"], str(keygen(tmp_path / "other.key"))]
    for rank in refused_by_the_plugin(tmp_path, [host | {"HUSHRING_KEY_FILE": key} for key in keys]):
        assert rank.lines("NCCL WARN", *map(fingerprint, keys))


def test_two_ciphers_fail_closed(tmp_path, host):
    for rank in refused_by_the_plugin(tmp_path, [host, host | {"HUSHRING_CIPHER": "aes256-gcm"}]):
        assert rank.lines("NCCL WARN", "aes128-gcm", "aes256-gcm")


def test_a_peer_on_nccls_sockets_fails_closed(tmp_path, host):
    ours, _ = refused_by_the_plugin(tmp_path, [host, {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}])
    assert ours.lines("NCCL WARN", "the peer's handle is not Hushring's")


def test_a_missing_plugin_fails_closed(tmp_path, keyed):
    for rank in refused_by_the_plugin(tmp_path, [keyed | {"LD_LIBRARY_PATH": None}] * 2):
        assert rank.lines("Could not find", "libnccl-net-hushring.so")
        assert rank.lines("NCCL WARN", "Failed to initialize any NET plugin")


def test_a_hook_that_nccl_drops_leaves_the_results_right(tmp_path, device):
    steps = ["create", "set:NCCL_GRAPH_FILE=/nonexistent", "misfire", "allreduce:4000", "destroy"]
    for rank in run(tmp_path, [device] * 2, steps):
        assert rank.stats()["escort_launches"] == 0 < rank.stats()["sweeper_launches"]
