"""libnccl-env.so by itself. test_loading.py has it under NCCL."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.environment import scrubbed
from harness.namespaces import AS_ROOT, PATH, require_namespaces
from harness.paths import BUILD, ENV_PLUGIN, HUSHRING, PLUGIN, TEST_LIB

DRIVER = Path(__file__).with_name("environment_driver.py")
LIB = BUILD / "lib"
NAMED = {"NCCL_NET_PLUGIN": "hushring"}


def ask(*names, version=2, path=(LIB,), under=(), **variables):
    """Gives the driver's report, with its standard error as "log". A NAME=VALUE is assigned after init."""
    variables = scrubbed({"LD_LIBRARY_PATH": ":".join(map(str, path))} | variables)
    command = [*under, sys.executable, "-S", DRIVER, str(version), *names]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"log": done.stderr}


@pytest.fixture
def site_folder(tmp_path):
    (tmp_path / "site").mkdir()
    shutil.copy(TEST_LIB / "libnccl-env-site2.so", tmp_path / "site/libnccl-env.so")
    return tmp_path / "site"


def test_it_links_only_libc():
    dynamic = subprocess.check_output(["readelf", "-d", ENV_PLUGIN], text=True)
    assert re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic) == ["libc.so.6"]


@pytest.mark.parametrize("plugin", [None, "none", "ofi", "/opt/hushring/lib/libnccl-net-ofi.so", "hushring2"])
def test_it_does_nothing_unless_the_plugin_is_named(plugin):
    given = {"NCCL_NET": "IB", "NCCL_NET_PLUGIN": plugin, "NCCL_PROTO": "^LL", "NCCL_MNNVL_ENABLE": None}
    assert ask(*given, HUSHRING_KEY="any", **given) == given | {"status": 0, "guarded": False, "log": ""}


@pytest.mark.parametrize("version", [1, 2])
def test_it_answers_with_what_the_command_would_set(version):
    exports = subprocess.check_output([HUSHRING, "env"], env=scrubbed({}), text=True, stderr=subprocess.DEVNULL)
    expected = dict(re.findall(r"export (NCCL_\w+)='(.*)'", exports))
    del expected["NCCL_ENV_PLUGIN"]
    report = ask(*(f"{name}=7" for name in expected), "NCCL_PROTO=^LL", "NCCL_ALGO=Ring", version=version, **NAMED)
    assert len(expected) > 10 and report.items() >= expected.items()
    assert (report["NCCL_PROTO"], report["NCCL_ALGO"], report["guarded"]) == ("^LL,LL128", "Ring", True)


@pytest.mark.parametrize("plugin", ["hushring", PLUGIN.name, str(PLUGIN), "ofi,hushring"])
def test_every_way_to_name_the_plugin_counts_and_is_kept(plugin):
    report = ask("NCCL_NET", "NCCL_NET_PLUGIN", NCCL_NET_PLUGIN=plugin, NCCL_NET="Socket")
    assert (report["NCCL_NET"], report["NCCL_NET_PLUGIN"], report["guarded"]) == ("hushring", plugin, True)


def test_the_network_alone_counts_too():
    report = ask("NCCL_NET_PLUGIN", NCCL_NET="Hushring")
    assert report["guarded"] and report["NCCL_NET_PLUGIN"] is None


def test_the_settings_that_leave_something_out():
    report = ask("NCCL_NET", "NCCL_MNNVL_ENABLE", HUSHRING_GUARD=" OFF", HUSHRING_NVLINK="Trusted\n", **NAMED)
    assert (report["NCCL_NET"], report["NCCL_MNNVL_ENABLE"], report["guarded"]) == ("hushring", None, False)
    report = ask("NCCL_MNNVL_ENABLE", HUSHRING_GUARD="offish", HUSHRING_NVLINK="trust", **NAMED)
    assert (report["NCCL_MNNVL_ENABLE"], report["guarded"]) == ("0", True)


def test_without_the_guard_beside_it_nccl_does_not_start(tmp_path):
    shutil.copy(ENV_PLUGIN, tmp_path)
    report = ask(path=[tmp_path], **NAMED)
    assert report["status"] != 0 and "cannot guard NCCL's sockets" in report["log"]


@pytest.mark.parametrize("named", [NAMED, {}], ids=["named", "not named"])
def test_it_passes_on_to_the_next_on_the_path(site_folder, tmp_path, named):
    shutil.copy(ENV_PLUGIN, tmp_path)  # another installation of Hushring
    site = {"SITE_NCCL_ALGO": "Tree", "SITE_NCCL_NET": "IB"}
    report = ask("NCCL_ALGO", "NCCL_NET", path=[LIB, tmp_path, site_folder], **site, **named)
    assert (report["NCCL_ALGO"], report["NCCL_NET"]) == ("Tree", "hushring" if named else "IB")
    assert report["log"] == "site v2 starts for 2.30.7rc\nsite v2 ends\n"


def test_it_passes_on_to_one_in_the_loaders_cache(site_folder, tmp_path):
    require_namespaces()
    cache = tmp_path / "ld.so.cache"
    script = f'ldconfig -X -i -C {cache} {LIB} {site_folder} && mount --bind {cache} /etc/ld.so.cache && exec "$@"'
    script = f"mount -t tmpfs none /var/cache && {script}"  # where ldconfig leaves a cache of its own
    under = ["unshare", "--mount", *AS_ROOT, "sh", "-c", script, "sh"]
    assert ask("NCCL_ALGO", under=under, path=[], SITE_NCCL_ALGO="Tree", **PATH)["NCCL_ALGO"] == "Tree"


@pytest.mark.parametrize("variable", ["HUSHRING_ENV_PLUGIN", "NCCL_ENV_PLUGIN"])
@pytest.mark.parametrize(
    ("name", "version", "started"),
    [
        ("site1", 2, "v1"),
        ("libnccl-env-site1.so", 1, "v1"),
        (TEST_LIB / "libnccl-env-site1.so", 2, "v1"),
        ("site2", 1, None),
        (ENV_PLUGIN, 2, "v2"),
        ("None", 2, None),
        ("absent", 2, None),
    ],
)
def test_it_passes_on_to_the_one_that_is_named(site_folder, variable, name, version, started):
    report = ask(version=version, path=[LIB, site_folder, TEST_LIB], **{variable: name}, **NAMED)
    assert re.findall(r"site (v\d) starts", report["log"]) == [started] * bool(started) and report["guarded"]


def test_the_sites_plugin_may_name_ours_or_fail(site_folder):
    report = ask("NCCL_NET", "NCCL_NET_PLUGIN", path=[LIB, site_folder], SITE_NCCL_NET_PLUGIN="hushring")
    assert report["NCCL_NET"] == report["NCCL_NET_PLUGIN"] == "hushring" and report["guarded"]
    assert ask(path=[LIB, site_folder], SITE_FAILS=1, **NAMED)["status"] == 5
